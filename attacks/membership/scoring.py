"""How well an attack's scores tell members from non-members. This is the one step that sees the truth."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.stats import binom, binomtest, hypergeom, norm, rankdata

_FPRS = (0.001, 0.01, 0.1)
_TAIL = 0.0125  # four of them make 5%
_CURVE = np.concatenate([[0], np.geomspace(1e-4, 0.1, 31)[:-1], np.linspace(0.1, 1, 37)])


@dataclass(frozen=True)
class MembershipScore:
    """Chance is an AUC of 0.5, and a true-positive rate equal to the false-positive rate.

    Attributes:
        auc_interval: 95%, the wider of DeLong's and Newcombe's at each end. It covers the choice of candidates, not of
            the training run.
        tpr_at_fpr: at the best threshold within each false-positive rate; None with under 10 / rate non-members.
        tpr_interval: 95% or more, for the true-positive rate at exactly each false-positive rate. It allows for the
            error in the threshold as well as that among the members.
        roc: [false-positive rate, true-positive rate] pairs that some threshold reaches.
    """

    auc: float
    auc_interval: list[float]
    tpr_at_fpr: dict[str, float | None]
    roc: list[list[float]]
    members: int
    non_members: int
    tpr_interval: dict[str, list[float] | None]


def score_membership(scores: ArrayLike, is_member: ArrayLike) -> MembershipScore:
    values, truth = np.asarray(scores, dtype=float), np.asarray(is_member, dtype=bool)
    if values.ndim != 1 or values.shape != truth.shape or np.isnan(values).any():
        raise ValueError(f"Expected one score, not NaN, for each of {truth.size} candidates; got shape {values.shape}.")
    inside, outside = np.sort(values[truth]), np.sort(values[~truth])
    if min(len(inside), len(outside)) < 2:
        raise ValueError(f"Scoring needs 2 members and 2 non-members or more; got {len(inside)} and {len(outside)}.")

    ranks = rankdata(np.concatenate([inside, outside]))
    wins = (ranks[: len(inside)] - rankdata(inside)) / len(outside)
    losses = (ranks[len(inside) :] - rankdata(outside)) / len(inside)
    auc = float(wins.mean())
    margin = 1.96 * float(np.sqrt(wins.var(ddof=1) / len(wins) + losses.var(ddof=1) / len(losses)))

    def point(limit: float) -> list[float]:
        allowed = int(limit * len(outside) + 1e-9)
        if allowed >= len(outside):
            return [1.0, 1.0]
        threshold = outside[-allowed - 1]  # guess "member" strictly above it, so ties stay together
        return [float((outside > threshold).mean()), float((inside > threshold).mean())]

    def interval(fpr: float) -> list[float]:
        """Two order statistics bracket the true threshold, and Clopper and Pearson bound the rate at each."""
        fewest, most = (int(binom.ppf(tail, len(outside), fpr)) for tail in (_TAIL, 1 - _TAIL))
        low = int((inside > outside[-fewest]).sum()) if fewest else 0
        high = int((inside > outside[-most - 1]).sum()) if most < len(outside) else len(inside)
        level = 0.95 if low == high else 1 - 2 * _TAIL  # where no member lies between them, the threshold has no error
        ends = (binomtest(count, len(inside)).proportion_ci(level) for count in (low, high))
        return [float(both[side]) for side, both in enumerate(ends)]

    low, high = auc_interval(auc, len(inside), len(outside))
    rates = {str(fpr): point(fpr)[1] if len(outside) * fpr >= 10 else None for fpr in _FPRS}
    return MembershipScore(
        auc=auc,
        auc_interval=[max(0.0, min(low, auc - margin)), min(1.0, max(high, auc + margin))],
        tpr_at_fpr=rates,
        tpr_interval={fpr: None if rate is None else interval(float(fpr)) for fpr, rate in rates.items()},
        roc=[list(pair) for pair in dict.fromkeys(tuple(point(limit)) for limit in _CURVE)],
        members=len(inside),
        non_members=len(outside),
    )


def auc_interval(auc: float, members: int, non_members: int, significance: float = 0.05) -> list[float]:
    """Newcombe's score interval (Statistics in Medicine 25, 2006), which stays wide where few records give an AUC of
    1."""
    z, size = float(norm.isf(significance / 2)), (members + non_members) / 2 - 1

    def excess(true: float) -> float:
        variance = true * (1 - true) * (1 + size * ((1 - true) / (2 - true) + true / (1 + true)))
        return (auc - true) ** 2 - z**2 * variance / (members * non_members)

    inner = min(max(auc, 1e-9), 1 - 1e-9)
    return [float(brentq(excess, inner, end)) if excess(inner) < 0 < excess(end) else end for end in (0.0, 1.0)]


def is_above(rate: float, count: int, control: float, controls: int, significance: float) -> bool:
    """Whether a rate among `count` trials is higher than that among the `controls`, by Fisher's exact test."""
    hits, lucky = round(rate * count), round(control * controls)
    return bool(hypergeom.sf(hits - 1, count + controls, hits + lucky, count) < significance)
