"""How well an attack's scores tell members from non-members. This is the one step that sees the truth."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binomtest, rankdata

_FPRS = (0.001, 0.01, 0.1)
_CURVE = np.concatenate([[0], np.geomspace(1e-4, 0.1, 31)[:-1], np.linspace(0.1, 1, 37)])


@dataclass(frozen=True)
class MembershipScore:
    """Chance is an AUC of 0.5, and a true-positive rate equal to the false-positive rate.

    Attributes:
        auc_interval: 95%, by DeLong's variance. It covers the choice of candidates, not of the training run.
        tpr_at_fpr: at the best threshold within each false-positive rate; None with under 10 / rate non-members.
        tpr_interval: 95%, by Clopper and Pearson, for each of those rates at its threshold.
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

    def interval(rate: float) -> list[float]:
        return [float(end) for end in binomtest(round(rate * len(inside)), len(inside)).proportion_ci()]

    rates = {str(fpr): point(fpr)[1] if len(outside) * fpr >= 10 else None for fpr in _FPRS}
    return MembershipScore(
        auc=auc,
        auc_interval=[max(0.0, auc - margin), min(1.0, auc + margin)],
        tpr_at_fpr=rates,
        tpr_interval={fpr: None if rate is None else interval(rate) for fpr, rate in rates.items()},
        roc=[list(pair) for pair in dict.fromkeys(tuple(point(limit)) for limit in _CURVE)],
        members=len(inside),
        non_members=len(outside),
    )
