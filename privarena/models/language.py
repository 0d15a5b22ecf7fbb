"""The shipped language models."""

from pathlib import Path
from typing import Any

from privacy.errors import require_count
from privarena.errors import UsageError


def tinymem(shape: tuple[int, ...], classes: int, layers: int, width: int, heads: int) -> Any:
    """A small GPT-2 with random weights and no dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    if require_count("model.width", width) % require_count("model.heads", heads):
        raise UsageError(f"model.width={width} must be a multiple of model.heads={heads}.")
    config = GPT2Config(
        vocab_size=classes,
        n_positions=shape[0] + 1,
        n_embd=width,
        n_layer=require_count("model.layers", layers),
        n_head=heads,
        activation_function="gelu",
        initializer_range=0.5 * width**-0.5,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
    )
    return GPT2LMHeadModel(config)


def pretrained(id: str, offline: bool) -> Any:
    """From the Hugging Face hub, or from a folder."""
    from transformers import AutoModelForCausalLM

    return loaded(AutoModelForCausalLM, id, offline, dtype="float32", use_safetensors=True)


def loaded(kind: Any, name: str, offline: bool, **options: Any) -> Any:
    """It runs none of the publisher's code."""
    quieten()
    try:
        return kind.from_pretrained(name, trust_remote_code=False, local_files_only=offline, **options)
    except (OSError, ValueError) as error:
        is_missing = name.startswith((".", "/")) and not Path(name).is_dir()
        cause = "there is no such folder." if is_missing else " ".join(str(error).split())[:300]
        raise UsageError(f"{name} can't be loaded as a causal language model: {cause}") from error


def quieten() -> None:
    from transformers import logging

    logging.disable_progress_bar()
