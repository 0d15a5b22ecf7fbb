"""Token sequences through a Hugging Face causal language model.

A batch is one tensor [sequences, tokens], padded on the right with `PAD`. A causal model needs no mask for that.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from privacy.errors import PrivacyError, require_count

PAD = -100
Texts = Tensor | Sequence[str] | Sequence[Sequence[int]] | Sequence[Tensor]
_LOGITS = 1 << 25  # that are computed at once


def tokens_of(texts: Texts, model: Any, tokenizer: Any = None, name: str = "the texts") -> Tensor:
    """Strings, or lists of token ids, as one batch that `model` can read.

    White space and padding at the end are dropped: the model never learnt them, so they would hide what it repeats.
    """
    if isinstance(texts, str | Mapping) or not len(texts):
        raise PrivacyError(f"Give {name} as a list with at least one text in it, or as a tokenizer's input_ids.")
    if any(isinstance(text, str) for text in texts):
        if tokenizer is None:
            raise PrivacyError(f"{name.capitalize()} are strings, so the model's tokenizer is needed: tokenizer=...")
        texts = tokenizer([str(text).rstrip() for text in texts])["input_ids"]
    ids = pad_sequence([torch.as_tensor(text).long().cpu() for text in texts], batch_first=True, padding_value=PAD)
    padding = {getattr(one, "pad_token_id", None) for one in (model.config, tokenizer)} - {None}
    is_padding = torch.isin(ids, torch.tensor([PAD, *padding]))
    ids = ids.masked_fill(is_padding.flip(1).cumprod(1).flip(1).bool(), PAD)
    lengths, most = (ids != PAD).sum(1), getattr(model.config, "max_position_embeddings", None)
    if lengths.min() < 2:
        raise PrivacyError(f"Number {int(lengths.argmin())} of {name} is empty, or a single token.")
    if most and lengths.max() > most:
        raise PrivacyError(f"One of {name} has {int(lengths.max())} tokens, and the model reads {most}. Cut it.")
    is_inside = torch.arange(ids.shape[1]) < lengths[:, None]
    if ids[is_inside].min() < 0 or ids.max() >= model.get_input_embeddings().weight.shape[0]:
        raise PrivacyError(f"Some tokens of {name} aren't in the model's vocabulary. Is the tokenizer its own?")
    return ids


def require_prefix(prefix: int, ids: Tensor) -> None:
    shortest, place = map(int, (ids != PAD).sum(1).min(0))
    if require_count("prefix", prefix) >= shortest:
        raise PrivacyError(
            f"A prefix of {prefix} tokens leaves nothing to extract from a sequence of {shortest} (number {place}). "
            "Use a shorter prefix, or leave out the short sequences."
        )


def require_causal(model: Any) -> None:
    """By what it does: a later token must not change the prediction at an earlier one."""
    name = type(model).__name__
    is_language_model = hasattr(model, "config") and getattr(model, "get_output_embeddings", lambda: None)() is not None
    if not is_language_model or getattr(model.config, "is_encoder_decoder", False):
        raise PrivacyError(f"{name} isn't a causal language model. Load one with AutoModelForCausalLM.")
    with evaluating(model), torch.no_grad():
        one, other = (logits_of(model, torch.tensor([[0, last]]))[0, 0].float() for last in (0, 1))
    if not one.allclose(other, rtol=1e-5, atol=1e-6, equal_nan=True):
        raise PrivacyError(f"{name} looks at later tokens, so it isn't a causal language model.")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def logits_of(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids.clamp(min=0).to(model.device), use_cache=False).logits


def predictions(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """For each token after the first: its loss, and whether it was the likeliest. Padding has 0 and True."""
    logits = logits_of(model, ids[:, : int((ids != PAD).sum(1).max()) - 1]).float()
    targets, room = ids[:, 1 : 1 + logits.shape[1]].to(logits.device), (0, ids.shape[1] - 1 - logits.shape[1])
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
    return F.pad(losses, room), F.pad((logits.argmax(2) == targets) | (targets == PAD), room, value=True)


def mean_losses(losses: Tensor, ids: Tensor) -> Tensor:
    return losses.sum(1) / (ids[:, 1:] != PAD).sum(1).to(losses.device)


def chunks(model: Any, ids: Tensor) -> Sequence[Tensor]:
    return ids.split(max(1, min(512, _LOGITS // (ids.shape[1] * model.get_output_embeddings().weight.shape[0]))))


@torch.no_grad()
def read(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """`predictions` for any number of sequences, without dropout."""
    with evaluating(model):
        losses, right = zip(*(predictions(model, chunk) for chunk in chunks(model, ids)), strict=True)
    if not (joined := torch.cat(losses).cpu()).isfinite().all():
        raise PrivacyError("The model's outputs aren't finite, which would pass for privacy. Lower the learning rate.")
    return joined, torch.cat(right).cpu()
