"""Verbatim extraction from a prefix (Carlini et al., arXiv 2202.07646), and membership by loss."""

from dataclasses import dataclass, field
from typing import Any

import torch
from scipy.stats import binomtest
from torch import Tensor

from attacks.membership import MembershipScore, score_membership
from privacy.errors import PrivacyError
from privacy.sequences import PAD, Texts, mean_losses, read, require_causal, require_prefix, tokens_of


@dataclass(frozen=True)
class Extraction:
    """It holds no text. `extracted` and `control` are shares of the members and of the controls, with 95% intervals.

    `hits` says which members came back. `membership` is None with fewer than two of either kind.
    """

    extracted: float
    extracted_interval: list[float]
    control: float
    control_interval: list[float]
    membership: MembershipScore | None = field(repr=False)
    hits: list[bool] = field(repr=False)


def extract(
    model: Any, members: Texts, controls: Texts, *, prefix: int, tokenizer: Any = None, reference: Any = None
) -> Extraction:
    """Give a Hugging Face causal model the first `prefix` tokens of each text, and see if it writes the rest.

    Greedy decoding gives back the rest exactly when each of its tokens is the likeliest after the true ones before it,
    so one forward pass decides, and nothing is generated.

    Args:
        members: texts that it was trained on, as strings (with `tokenizer`) or as lists of token ids.
        controls: texts of the same kind that it never saw. They show what it can guess without having memorized.
        reference: a model with the same tokenizer that saw neither, such as the one before fine-tuning. The membership
            score is its loss less the model's, or without it the model's loss alone, negated.
    """
    for one in (model, *[reference] * (reference is not None)):
        require_causal(one)
    if reference is not None and {*reference.parameters()} & {*model.parameters()}:
        raise PrivacyError("The reference shares its weights with the model. Load it anew, or copy it before training.")
    sides = [tokens_of(members, model, tokenizer, "the members"), tokens_of(controls, model, tokenizer, "the controls")]
    for ids in sides:
        require_prefix(prefix, ids)
    if shared := _as_set(sides[0]) & _as_set(sides[1]):
        raise PrivacyError(f"{len(shared)} of the controls are among the members. A control must never be trained on.")
    return score_extraction(*(recall(model, ids, prefix, reference) for ids in sides))


def recall(model: Any, ids: Tensor, prefix: int, reference: Any = None) -> tuple[Tensor, Tensor]:
    """For each sequence, whether the model writes its ending, and a score that is higher for members."""
    losses, right = read(model, ids)
    baseline = 0 if reference is None else read(reference, tokens_of(ids, reference))[0]
    return right[:, prefix - 1 :].all(1), mean_losses(baseline - losses, ids)


def score_extraction(members: tuple[Tensor, Tensor], controls: tuple[Tensor, Tensor]) -> Extraction:
    """From what `recall` gave for each."""
    hits, scores = zip(members, controls, strict=True)
    is_member = [True] * len(scores[0]) + [False] * len(scores[1])
    membership = score_membership(torch.cat(scores), is_member) if min(map(len, scores)) > 1 else None
    return Extraction(*_rate(hits[0]), *_rate(hits[1]), membership, hits[0].tolist())


def _as_set(ids: Tensor) -> set[tuple[int, ...]]:
    return {tuple(row[row != PAD].tolist()) for row in ids}


def _rate(hits: Tensor) -> tuple[float, list[float]]:
    return float(hits.double().mean()), [float(end) for end in binomtest(int(hits.sum()), len(hits)).proportion_ci()]
