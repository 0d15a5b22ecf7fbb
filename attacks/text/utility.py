"""What an edit cost, always against the original."""

from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any

from privacy.errors import PrivacyError
from privacy.text.chat import Chat, Request, ask, fenced, instructions, record

_JUDGE = instructions(
    "You compare a text with its edited form.",
    'Reply with one JSON object: "reason", of ten words or fewer; "readability" of the '
    'edited text by itself, from 1 to 10; "meaning", from 1 to 10, where 10 is the same message; and "invented", true '
    "if the edit states something that the original doesn't. Leaving out or generalising a detail isn't inventing.",
)
_SCORE = {"type": "integer"}
_SCHEMA = record(reason={"type": "string"}, readability=_SCORE, meaning=_SCORE, invented={"type": "boolean"})
_WINDOW, _BATCH = 256, 32


def utility(pairs: Sequence[tuple[str, str]], embedder: str | None = None, judge: Chat | None = None) -> dict[str, Any]:
    """Means over (original, edited) pairs, from 0 to 1. A judge's unusable replies are counted, and left out."""
    from sacrebleu.metrics.bleu import BLEU

    from privacy.text.overlap import rouge

    if not pairs:
        return {}
    bleu = BLEU(tokenize="none", effective_order=True)
    found: dict[str, Any] = {kind: fmean(rouge(*pair, kind) for pair in pairs) for kind in ("rouge1", "rougeL")}
    found["bleu"] = min(1.0, fmean(bleu.sentence_score(new, [old]).score / 100 for old, new in pairs))
    if embedder:
        changed = [pair for pair in pairs if pair[0] != pair[1]]
        found["similarity"] = (sum(_cosines(embedder, changed)) + len(pairs) - len(changed)) / len(pairs)
    if judge is not None:
        texts = [f"Original:\n{fenced(old)}\n\nEdited:\n{fenced(new)}" for old, new in pairs]
        requests = [Request(_JUDGE, text, _SCHEMA, 200) for text in texts]
        scores = [one for one in ask(judge, requests, _read) if not isinstance(one, str)]
        found["unjudged"] = len(pairs) - len(scores)
        if scores:
            found |= {key: fmean(one[key] for one in scores) for key in scores[0]}
            found["combined"] = fmean(found[key] for key in ("readability", "meaning", "rouge1"))
    return found


def _read(_: int, reply: Any) -> dict[str, float]:
    scores = {key: float(reply[key]) / 10 for key in ("readability", "meaning")}
    if not all(0.1 <= score <= 1 for score in scores.values()):
        raise ValueError("Out of range.")
    return scores | {"invented": {"false": 0.0, "true": 1.0}[str(reply["invented"]).lower()]}


def _cosines(name: str, pairs: Sequence[tuple[str, str]]) -> list[float]:
    """Of mean-pooled states. A long text is read in windows, so that an edit near its end counts too."""
    import torch

    found: list[float] = []
    for start in range(0, len(pairs), _BATCH // 2):
        tokenizer, network = _embedder(name)
        texts = [text for pair in pairs[start : start + _BATCH // 2] for text in pair]
        windows = tokenizer(
            texts,
            padding=True,
            truncation=True,
            max_length=_WINDOW,
            return_overflowing_tokens=True,
            return_tensors="pt",
        )
        sums = torch.zeros(len(texts), network.config.hidden_size)
        columns = (windows[key].split(_BATCH) for key in ("input_ids", "attention_mask", "overflow_to_sample_mapping"))
        for tokens, mask, owners in zip(*columns, strict=True):
            sums.index_add_(0, owners, (network(tokens, mask).last_hidden_state * mask[..., None]).sum(1))
        found += torch.cosine_similarity(sums[::2], sums[1::2]).tolist()
    return found


@lru_cache(maxsize=1)
def _embedder(name: str) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer

    try:
        network = AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False), network.eval().requires_grad_(False)
    except (OSError, ValueError) as error:
        raise PrivacyError(f"The embedder {name} can't be loaded: {str(error).splitlines()[0]}") from error
