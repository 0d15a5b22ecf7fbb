"""The best membership attack that a guarantee allows (Kulynych et al. 2024, arXiv 2407.02191)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from privacy.accounting import accountant
from privacy.accounting.events import PLAIN, Analysis, Event
from privacy.accounting.pld import Array

LEAST_FPR = 1e-6  # from which μ-GDP is fitted
_EPSILONS = np.concatenate([[0.0], np.geomspace(0.001, 0.1, 40)[:-1], np.geomspace(0.1, 40, 200)])


@dataclass(frozen=True)
class Risk:
    """Bounds that follow from a privacy profile δ(ε). Any grid of ε gives valid ones."""

    deltas: Array

    @classmethod
    def of(cls, events: Iterable[Event], analysis: Analysis = PLAIN) -> "Risk":
        return cls(accountant.deltas(events, _EPSILONS, analysis))

    def tpr(self, fpr: ArrayLike) -> Array:
        """The highest true-positive rate that any test can reach at each false-positive rate."""
        rate = np.asarray(fpr, dtype=float)[..., None]
        direct = self.deltas + np.exp(_EPSILONS) * rate
        reverse = 1 - np.exp(-_EPSILONS) * (1 - self.deltas - rate)
        return np.minimum(np.minimum(direct, reverse).min(axis=-1), 1.0)

    def fpr(self, tpr: float) -> float:
        """The inverse of `tpr`: the least false-positive rate at which it can be reached."""
        direct, reverse = (tpr - self.deltas) * np.exp(-_EPSILONS), 1 - self.deltas - np.exp(_EPSILONS) * (1 - tpr)
        return max(0.0, float(np.maximum(direct, reverse).max()))

    @property
    def advantage(self) -> float:
        """The largest TPR − FPR."""
        return float(((np.expm1(_EPSILONS) + 2 * self.deltas) / (np.exp(_EPSILONS) + 1)).min())

    @property
    def auc(self) -> float:
        """The area under `tpr`, summed from the right so as to err upwards."""
        return float(self.tpr(np.arange(1, 4001) / 4000).mean())

    def gaussian(self) -> tuple[float, float] | None:
        """The least μ whose Gaussian curve lies above `tpr` from `LEAST_FPR` on, and that curve's regret.

        The regret is how far the two lie apart along the diagonal (Gomez et al. 2025). The curve is symmetric, so its
        first half decides both. None where the attack is as good as certain.
        """
        rates = np.concatenate([np.geomspace(LEAST_FPR, 0.01, 300), np.linspace(0.01, 0.5, 700)])
        found = self.tpr(rates)
        if not (half := found <= 1 - rates).any():
            return None
        mu = max(0.0, float((ndtri(found[half]) - ndtri(rates[half])).max()))
        curve, low, high = ndtr(ndtri(rates) + mu), 0.0, 1.0
        for _ in range(17):
            gap = (low + high) / 2
            low, high = (low, gap) if (self.tpr(np.minimum(rates + gap, 1)) + gap >= curve).all() else (gap, high)
        return mu, high
