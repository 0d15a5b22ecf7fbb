"""The best membership attack that a guarantee allows (Kulynych et al. 2024, arXiv 2407.02191)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from privacy.accounting import accountant
from privacy.accounting.ledger import Gaussian

_EPSILONS = np.concatenate([[0.0], np.geomspace(0.003, 40, 160)])


@dataclass(frozen=True)
class Risk:
    """Bounds that follow from a privacy profile δ(ε). Any grid of ε gives valid ones."""

    deltas: NDArray[np.float64]

    @classmethod
    def of(cls, events: Sequence[Gaussian]) -> "Risk":
        return cls(accountant.deltas(events, _EPSILONS))

    def tpr(self, fpr: ArrayLike) -> NDArray[np.float64]:
        """The highest true-positive rate that any test can reach at each false-positive rate."""
        rate = np.asarray(fpr, dtype=float)[..., None]
        direct = self.deltas + np.exp(_EPSILONS) * rate
        reverse = 1 - np.exp(-_EPSILONS) * (1 - self.deltas - rate)
        return np.minimum(np.minimum(direct, reverse).min(axis=-1), 1.0)

    @property
    def advantage(self) -> float:
        """The largest TPR − FPR."""
        return float(self.deltas[0])

    @property
    def auc(self) -> float:
        """The area under `tpr`, summed from the right so as to err upwards."""
        return float(self.tpr(np.arange(1, 4001) / 4000).mean())
