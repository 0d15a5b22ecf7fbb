"""Attacks that compare a model with reference models, which were trained as it was on known parts of the candidates.

Each takes the model's `logits` [n, classes], the `labels` [n], the references' logits [models, n, classes], and
`inside` [models, n], which says who was trained on whom. A higher score means member.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_expit

from attacks.membership.loss import loss_attack
from attacks.membership.outputs import as_logits, class_numbers, unsaturated, widened

_POOLED_BELOW = 64  # models; with fewer, one candidate's own variance is mostly noise
_LEAST_VARIANCE = 1e-12


def reference_splits(candidates: int, models: int, seed: int = 0) -> NDArray[np.bool_]:
    """Random halves in complementary pairs, so each candidate is in half the models. More models extend fewer."""
    if models < 2 or models % 2:
        raise ValueError(f"The number of reference models must be even, and 2 or more; got {models}.")
    ranks = [np.random.default_rng([seed, pair, *b"halves"]).permutation(candidates) for pair in range(models // 2)]
    return np.array([(one < candidates // 2) == side for one in ranks for side in (True, False)])


def lira_attack(logits: Any, labels: Any, references: Any, inside: Any, *, online: bool = True) -> NDArray[np.float64]:
    """Carlini et al. (arXiv 2112.03570): ln N(s; in) − ln N(s; out) of the loss attack's score s. Offline, it is
    (s − mean out) / (deviation out), and no reference needs to have seen the candidate."""
    own, others, inside = _scores(logits, labels, references, inside, online)

    def fit(chosen: NDArray[np.bool_]) -> tuple[Any, Any]:
        counts = chosen.sum(0)
        mean = (others * chosen).sum(0) / counts
        squares = ((others - mean) ** 2 * chosen).sum(0)
        if counts.max() < 2:
            raise ValueError("LiRA needs 4 reference models or more to measure a spread. RMIA works with 2.")
        is_pooled = len(others) < _POOLED_BELOW or counts.min() < 2
        variance = squares.sum() / (counts - 1).sum() if is_pooled else squares / (counts - 1)
        deviation = np.sqrt(np.maximum(variance, _LEAST_VARIANCE))
        return (own - mean) / deviation, deviation

    out, out_deviation = fit(~inside)
    if not online:
        return out
    within, deviation = fit(inside)
    return (out**2 - within**2) / 2 + np.log(out_deviation / deviation)


def rmia_attack(
    logits: Any,
    labels: Any,
    references: Any,
    inside: Any,
    *,
    online: bool = False,
    slope: float | None = None,
    gamma: float = 1.0,
    population: Any = None,
) -> NDArray[np.float64]:
    """Zarifzadeh et al. (arXiv 2312.03262): the share of the `population` (a mask, by default all) whose ratio the
    candidate's exceeds by over `gamma`. A ratio is the label's probability over its mean under the references.

    Offline, that mean is ((1 + slope) · mean out + 1 − slope) / 2, as if p in = slope · p out + 1 − slope. By default
    the slope is that line's least-squares fit, over the candidates that some reference did see.
    """
    own, others, inside = _scores(logits, labels, references, inside, online)
    if not gamma > 0 or not (slope is None or 0 <= slope <= 1):
        raise ValueError(f"gamma must be above 0, and slope from 0 to 1; got {gamma} and {slope}.")
    chances = np.exp(log_expit(others))
    within, out = ((chances * side).sum(0) / np.maximum(side.sum(0), 1) for side in (inside, ~inside))
    if not online:
        if slope is None:
            if not (seen := inside.any(0)).any():
                raise ValueError("No reference model saw any candidate, so give the slope: 0.3 is usual.")
            slope = float(np.clip((1 - within[seen]) @ (1 - out[seen]) / (((1 - out[seen]) ** 2).sum() + 1e-300), 0, 1))
        within = slope * out + 1 - slope
    ratios = log_expit(own) - np.log(np.maximum((within + out) / 2, 1e-300))
    if not len(crowd := np.sort(ratios if population is None else ratios[np.asarray(population, bool)])):
        raise ValueError("The population is empty.")
    return np.searchsorted(crowd, ratios - np.log(gamma)) / len(crowd)


def _scores(logits: Any, labels: Any, references: Any, inside: Any, online: bool) -> tuple[Any, Any, Any]:
    own, inside = loss_attack(logits, labels), np.asarray(inside, bool)
    if inside.shape != (len(references), len(own)) or not len(references):
        raise ValueError(f"Expected inside as [{len(references)} models, {len(own)} candidates]; got {inside.shape}.")
    if inside.all(0).any() or (online and not inside.any(0).all()):
        raise ValueError("Each candidate must be left out of some reference model, and online also be in one.")
    numbers = class_numbers(labels, logits, classes := as_logits(logits).shape[1])
    whole = (
        widened(as_logits(one), np.unique(numbers[seen]), classes) for one, seen in zip(references, inside, strict=True)
    )
    odds = unsaturated(np.array([own, *(loss_attack(one, numbers) for one in whole)]))
    return odds[0], odds[1:], inside
