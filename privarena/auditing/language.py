"""Auditing a fine-tuned causal language model against the one that it started from."""

import copy
import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from attacks.membership.language import language_attacks, reading, token_quantile_attack, written_back
from privacy.errors import install, require_count
from privacy.sequences import require_causal, tokens_of
from privarena.auditing import columns
from privarena.auditing.findings import Candidates, Findings
from privarena.data import documents
from privarena.data.tables import read_text
from privarena.errors import UsageError
from privarena.models.language import loaded

_VERBATIM = "writing a text's second half"
_ADAPTER, _PICKLES = "adapter_config.json", (".pkl", ".pickle", ".joblib", ".pt", ".pth", ".bin", ".ckpt")


def audited(
    model: Any,
    members: Any,
    non_members: Any,
    base: Any = None,
    tokenizer: Any = None,
    text: str = "text",
    length: int = 256,
    device: str | None = None,
    file_encoding: str | None = None,
) -> Findings:
    folder = Path(model).expanduser() if isinstance(model, str | os.PathLike) else None
    if folder:
        base = _checked(folder, base)
    sides = [
        _texts(one, name, text, file_encoding) for name, one in (("members", members), ("non_members", non_members))
    ]
    texts, notes = [one for own in sides for one in own.values()], list[str]()
    tokenizer, length = tokenizer or _tokenizer(folder or model, base), require_count("length", length, least=4)
    first = _model((folder or model) if base is None else base, device)
    length = min(length, getattr(first.config, "max_position_embeddings", None) or length)
    tokens = tokenizer(texts, verbose=False)["input_ids"]
    if cut := sum(len(one) > length for one in tokens):
        notes.append(f"{cut:,} texts were cut to their first {length} tokens. length= reads more.")
    is_member, places = np.arange(len(texts)) < len(sides[0]), np.array([place for own in sides for place in own])
    tokens, is_long = [tuple(one[:length]) for one in tokens], np.array([len(one) > 1 for one in tokens])
    keys = pd.factorize(pd.Series(tokens))[0]
    is_kept = is_long & ~pd.DataFrame({"key": keys, "side": is_member}).duplicated().to_numpy()
    if not is_kept.all():
        notes.append(f"{(~is_kept).sum():,} texts repeat another or have one token, and are left out.")
    candidates = Candidates(is_member, columns.text_features(texts), [], places).take(is_kept)
    is_usable = candidates.usable(keys[is_kept], notes)
    candidates, rows = candidates.take(is_usable), np.flatnonzero(is_kept)[is_usable]
    ids = tokens_of([tokens[row] for row in rows], first, name="the texts")
    require_causal(first)
    if base is None and not hasattr(first, "disable_adapter"):
        notes.append("With no base=, the attacks quantile, reference and ez_mia are left out.")
        after = reading(first, ids)
        scores = {name: one for name, one in language_attacks(after, after).items() if name in ("loss", "min_k")}
        return Findings(candidates, scores, {_VERBATIM: candidates.compared(written_back(after))}, notes=notes)
    with first.disable_adapter() if base is None else nullcontext():
        before = reading(first, ids)
    is_adapter = folder and (folder / _ADAPTER).exists()
    require_causal(target := _with_adapter(first, folder) if folder and is_adapter else _model(folder or model, device))
    after = reading(target, ids)
    if after.log_probability.equal(before.log_probability):
        raise UsageError(
            "The model and its base give the same outputs. Give the fine-tuned one, and its base from before."
        )
    candidates.features = np.column_stack([candidates.features, before.mean(before.log_probability)])
    rates = {_VERBATIM: candidates.compared(written_back(after))}
    losses = {
        f"{name}loss": -float(one.mean(one.log_probability)[~candidates.is_member].mean())
        for name, one in (("", after), ("base_", before))
    }
    scores = language_attacks(after, before)
    scores["quantile"] = token_quantile_attack(after, before, ids, ~candidates.is_member)
    return Findings(candidates, scores, rates, losses, notes=notes)


def _checked(folder: Path, base: Any) -> Any:
    """Returns the base, which an adapter may name."""
    pickles = [one for one in (folder.iterdir() if folder.is_dir() else [folder]) if one.suffix.lower() in _PICKLES]
    if pickles and not (folder.is_dir() and any(folder.glob("*.safetensors"))):
        raise UsageError(
            f"{pickles[0]} is a pickle, and loading one runs its code. Save a language model as safetensors. For any "
            "other model, give its outputs as predictions=FILE, or load it yourself and call privarena.audit."
        )
    if base is None and (folder / _ADAPTER).exists():
        base = json.loads(read_text(folder / _ADAPTER)).get("base_model_name_or_path")
        if not base:
            raise UsageError("base= is needed: the name or the folder of the model that this adapter was trained on.")
    if (folder / "config.json").exists() and "ForSequenceClassification" in read_text(folder / "config.json"):
        raise UsageError(
            f"{folder} holds a classifier. Load it yourself, and give it to privarena.audit with its tokenizer."
        )
    return base


def _texts(given: Any, name: str, column: str, encoding: str | None) -> dict[int, str]:
    """By their line in the file, or their place in the list."""
    if isinstance(given, str | os.PathLike):
        if (path := Path(given).expanduser()).suffix.lower() == ".txt":
            found = dict(enumerate(read_text(path, encoding).split("\n"), 1))
        else:
            document = documents.read(path, column, encoding)
            found = dict(zip(document.lines, document.texts, strict=True))
    elif isinstance(given, pd.DataFrame):
        found = dict(enumerate(columns.table(given, name, [column], None).column(column)))
    else:
        found = dict(enumerate(given))
    if not all(isinstance(one, str) for one in found.values()):
        raise UsageError(f"{name} must be texts: a list, a .txt file with one on each line, or a table or JSON Lines.")
    if not (found := {place: one.rstrip() for place, one in found.items() if one.strip()}):
        raise UsageError(f"{name} holds no text.")
    return found


def _tokenizer(model: Any, base: Any) -> Any:
    """The model's own if it has one, which must read as the base's does."""
    from transformers import AutoTokenizer

    names = (getattr(one, "name_or_path", one) for one in (model, base))
    sources = [str(one) for one in names if isinstance(one, str | os.PathLike) and str(one)]
    sources = [one for one in sources if not Path(one).is_dir() or any(Path(one).glob("tokenizer*"))]
    if not (found := [loaded(AutoTokenizer, one, False) for one in sources]):
        raise UsageError(
            "Neither the model nor its base has a tokenizer. Save it into the model's folder, or give tokenizer=."
        )
    if not found[-1].get_vocab().items() <= found[0].get_vocab().items():
        raise UsageError("The model and its base have different tokenizers, so their tokens can't be compared.")
    return found[0]


def _model(given: Any, device: str | None) -> Any:
    from transformers import AutoModelForCausalLM

    if not isinstance(given, str | os.PathLike):
        return given
    model = loaded(AutoModelForCausalLM, str(given), False, dtype="float32", use_safetensors=True)
    return model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def _with_adapter(base: Any, folder: Path) -> Any:
    if not (folder / "adapter_model.safetensors").exists():
        raise UsageError(f"{folder} has no adapter_model.safetensors, and a pickle is never loaded.")
    try:
        from peft import PeftModel
    except ImportError as error:
        raise UsageError(f"A LoRA adapter needs peft. {install('trainer')}") from error
    try:
        return PeftModel.from_pretrained(copy.deepcopy(base), str(folder))
    except (RuntimeError, ValueError) as error:
        raise UsageError(
            f"The adapter in {folder} doesn't fit its base: {' '.join(str(error).split())[:300]}"
        ) from error
