"""Membership in a fine-tuned language model, against the model that it started from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from privacy.errors import PrivacyError
from privacy.sequences import PAD, chunks, evaluating, logits_of

_LOWEST = 0.2  # of a text's tokens, for Min-K%++


@dataclass(frozen=True)
class Reading:
    """One forward pass, as [texts, tokens after the first]: each token's log-probability; the same in deviations from
    the mean under the model's own distribution; whether it was the likeliest; and whether it is no padding."""

    log_probability: Tensor
    standardised: Tensor
    is_right: Tensor
    is_token: Tensor

    def mean(self, values: Tensor) -> np.ndarray:
        return ((values * self.is_token).sum(1) / self.is_token.sum(1)).double().numpy()


@torch.no_grad()
def reading(model: Any, ids: Tensor) -> Reading:
    """Texts of like length are read together."""
    is_token = ids[:, 1:] != PAD
    found, order, done = torch.zeros(3, *is_token.shape), is_token.sum(1).argsort(descending=True), 0
    with evaluating(model):
        while done < len(ids):
            length = int(is_token[order[done]].sum())
            rows = order[done : done + len(chunks(model, ids[:, : length + 1])[0])]
            logs = logits_of(model, ids[rows, :length]).float().log_softmax(2).clamp_(min=-1e4)
            targets, weighted = ids[rows, 1 : length + 1].clamp(min=0).to(logs.device), logs.exp().mul_(logs)
            own, mean = logs.gather(2, targets[..., None])[..., 0], weighted.sum(2)
            deviation = (weighted.mul_(logs).sum(2) - mean**2).clamp(min=1e-12).sqrt()
            found[:, rows, :length] = torch.stack([own, (own - mean) / deviation, logs.argmax(2) == targets]).cpu()
            done += len(rows)
    if not found.isfinite().all():
        raise PrivacyError("The model's outputs aren't finite, so an attack would measure nothing.")
    return Reading(found[0], found[1], found[2].bool(), is_token)


def language_attacks(target: Reading, base: Reading) -> dict[str, np.ndarray]:
    """Each attack's scores, higher for members.

    "reference" is the mean gain in log-probability over the base. "ez_mia" (arXiv 2601.12104) sets gains against
    losses, over the tokens that the model gets wrong; a text with no such loss ranks first. "min_k" is Min-K%++ (arXiv
    2404.02936).
    """
    gains = target.log_probability - base.log_probability
    wrong = gains.double() * (target.is_token & ~target.is_right)
    up, down = wrong.clamp(min=0).sum(1), -wrong.clamp(max=0).sum(1)
    is_perfect = ~(target.is_token & ~target.is_right).any(1)
    lowest = target.standardised.masked_fill(~target.is_token, torch.inf).sort(1).values
    counts = (_LOWEST * target.is_token.sum(1, keepdim=True)).ceil()
    return {
        "loss": target.mean(target.log_probability),
        "reference": target.mean(gains),
        "ez_mia": ((up + 1e-6) / (down + 1e-6))
        .log()
        .masked_fill(is_perfect & (gains * target.is_token).sum(1).gt(0), 100)
        .numpy(),
        "min_k": (lowest.where(torch.arange(lowest.shape[1]) < counts, 0).sum(1) / counts[:, 0]).double().numpy(),
    }


def written_back(target: Reading) -> np.ndarray:
    """For each text, whether greedy decoding from its first half gives the second."""
    starts = target.is_token.sum(1, keepdim=True) // 2
    is_asked = target.is_token & (torch.arange(target.is_token.shape[1]) >= starts)
    return (target.is_right | ~is_asked).all(1).numpy()
