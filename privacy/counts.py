"""Noisy counts of records, out of one budget that can't be overdrawn."""

import math
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.stats import norm

from privacy.core import noise
from privacy.core.randomness import Source, SystemSource
from privacy.errors import PrivacyError

Value = TypeVar("Value", str, float)
THRESHOLD_SHARE = 0.005  # of a release's δ. A ledger adds these up, so this leaves room for 200 releases.


class Counter:
    """Together, its answers cost one Gaussian mechanism at `noise_multiplier`, and `delta`. Each takes a share of
    1/σ², and may be chosen from earlier answers (Smith and Thakurta 2022, arXiv 2210.17520). With a noise multiplier of
    0 they are exact."""

    def __init__(self, noise_multiplier: float, source: Source, delta: float = 0.0) -> None:
        self.noise_multiplier, self._source, self._delta = noise_multiplier, source, delta
        self._spent = self._spent_of_delta = 0.0

    @classmethod
    def exact(cls) -> "Counter":
        return cls(0.0, SystemSource())

    def deviation(self, share: float) -> float:
        return self.noise_multiplier / math.sqrt(share)

    def noisy(self, counts: ArrayLike, share: float) -> NDArray[np.float64]:
        """One record must move `counts` by at most 1 in L2 norm, and which counts there are must be public."""
        self._spent += share
        if self._spent > 1 + 1e-9:
            raise PrivacyError("The noisy counts have used up their budget.")
        exact = torch.tensor(np.asarray(counts), dtype=torch.float64)
        if not (deviation := self.deviation(share)) or not exact.numel():
            return exact.numpy()
        noise.fill_float64(drawn := torch.empty(exact.shape, dtype=torch.float64), deviation, self._source)
        return noise.round_to_grid(drawn.add_(exact), deviation).numpy()

    def frequent(
        self, counts: dict[Value, int], share: float, share_of_delta: float, public: list[Value]
    ) -> dict[Value, float]:
        """Each record counts for one value. Returns the noisy counts of the `public` values, and of the others that
        pass a threshold. A value that one record has passes with this share of δ."""
        self._spent_of_delta += share_of_delta
        if self._spent_of_delta > 1 + 1e-9 or (self.noise_multiplier and not self._delta):
            raise PrivacyError("The thresholds have used up their δ.")
        present = {value for value, count in counts.items() if count}
        values = list(present.union(public))
        values.sort()
        noisy = self.noisy([counts.get(value, 0) for value in values], share)
        least = self.threshold(share, share_of_delta)
        return {
            value: float(count) for value, count in zip(values, noisy, strict=True) if count > least or value in public
        }

    def threshold(self, share: float, share_of_delta: float) -> float:
        """With a margin for the rounding of the noisy count."""
        deviation = self.deviation(share)
        return 1 + deviation * (float(norm.isf(self._delta * share_of_delta)) + 0.001) if deviation else 0.0
