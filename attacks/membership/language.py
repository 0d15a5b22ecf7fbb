"""Membership in a fine-tuned language model, against the model that it started from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from torch import Tensor

from privacy.errors import PrivacyError
from privacy.sequences import PAD, chunks, evaluating, logits_of

_FOLDS, _MOST_TOKENS = 6, 200_000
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


def token_quantile_attack(target: Reading, base: Reading, ids: Tensor, is_known_outside: np.ndarray) -> np.ndarray:
    """The quantile attack, token by token. Fine-tuning teaches a style, which raises the likelihood of members and
    non-members alike. So this learns from known non-members what each token gains in its context, and scores the rest.

    The folds take turns: one is scored, and of the others' non-members each fold is described by the remaining ones.
    """
    is_token, tokens = target.is_token.numpy(), ids.numpy()
    texts, positions = is_token.nonzero()
    own, before, standardised = (
        one.numpy()[is_token] for one in (target.log_probability, base.log_probability, base.standardised)
    )
    here, last = tokens[texts, positions + 1], tokens[texts, positions]
    contexts = [np.unique(one, return_inverse=True)[1] for one in (here, last, last * (tokens.max() + 1) + here)]
    fold = np.random.default_rng(0).permutation(len(ids))[texts] % _FOLDS
    known, residuals = np.asarray(is_known_outside)[texts], np.zeros(len(own))

    def described(rows: np.ndarray, by: np.ndarray) -> np.ndarray:
        found = [before[rows], standardised[rows], positions[rows]]
        for context in contexts:
            counts, *sums = (
                np.bincount(context[by], one[by], context.max() + 1)[context[rows]]
                for one in (np.ones(len(own)), own, own - before)
            )
            found += [counts, *(np.where(counts, one / np.maximum(counts, 1), -100) for one in sums)]
        return np.column_stack(found)

    for scored in np.unique(fold):
        others = [known & (fold == one) for one in range(_FOLDS) if one != scored]
        usable = np.any(others, 0)
        rows = np.concatenate([described(one, usable & ~one) for one in others])[:_MOST_TOKENS]
        gains = np.concatenate([(own - before)[one] for one in others])[:_MOST_TOKENS]
        model = HistGradientBoostingRegressor(max_iter=80, early_stopping=False, random_state=0).fit(rows, gains)
        residuals[fold == scored] = (own - before)[fold == scored] - model.predict(described(fold == scored, usable))
    return np.bincount(texts, residuals) / np.sqrt(np.bincount(texts))


def written_back(target: Reading) -> np.ndarray:
    """For each text, whether greedy decoding from its first half gives the second."""
    starts = target.is_token.sum(1, keepdim=True) // 2
    is_asked = target.is_token & (torch.arange(target.is_token.shape[1]) >= starts)
    return (target.is_right | ~is_asked).all(1).numpy()
