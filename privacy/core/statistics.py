"""Sums of one number for each unit, released beside a step's gradient out of the same noise multiplier.

Scaled by their noise, the gradient and the sums are one Gaussian mechanism on one sample. So the step costs what it
would alone at σ, if σ⁻² = σ_gradient⁻² + Σ σ_sum⁻² (Andrew et al. 2021, arXiv 1905.03871, Theorem 1). With bands, a
unit is in one step of a round, so its sums too move by at most 1 in a round, and their noise stays white.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, distributed

from privacy.core import noise
from privacy.core.clipping import ClippedTotal
from privacy.core.randomness import Source
from privacy.core.ranks import Ranks
from privacy.errors import PrivacyError

MOST_SHARE = 0.9  # of σ⁻², beyond which the gradient's noise would be over three times σ


class Statistic(Protocol):
    remedy: str  # for when it takes too much of the budget

    def noise_multiplier(self, of_step: float) -> float:
        """The deviation of the noise on its sum."""

    def values(self, total: ClippedTotal) -> Tensor:
        """At most one for each unit of the step, which depends on no other. They are clamped to [−1, 1]."""

    def receive(self, mean: float) -> None:
        """Gets the noisy sum over the expected batch size."""


def gradient_noise_multiplier(sigma: float, statistics: Sequence[Statistic]) -> float:
    """What is left for the gradient."""
    if sigma == 0 or not statistics:
        return sigma
    shares = [(sigma / one.noise_multiplier(sigma)) ** 2 for one in statistics]
    if sum(shares) > MOST_SHARE:
        raise PrivacyError(
            f"At noise multiplier {sigma:.3g}, the noisy statistics would take {sum(shares):.0%} of each step's "
            f"privacy budget, and {MOST_SHARE:.0%} is the most. {statistics[shares.index(max(shares))].remedy}"
        )
    return sigma / math.sqrt(1 - sum(shares))


def noisy_sums(
    statistics: Sequence[Statistic],
    total: ClippedTotal,
    sigma: float,
    source: Source,
    ranks: Ranks,
    device: torch.device,
) -> list[float]:
    """A NaN counts as 0. The first rank adds all of the noise."""
    deviations = [one.noise_multiplier(sigma) for one in statistics]
    sums = torch.stack([one.values(total).cpu().double().nan_to_num().clamp(-1, 1).sum() for one in statistics])
    if ranks.rank == 0:
        noise.fill_float64(drawn := torch.empty_like(sums), 1.0, source)
        sums += drawn * sums.new_tensor(deviations)
    if ranks.size > 1:
        distributed.all_reduce(sums := sums.to(device))
    return [float(noise.round_to_grid(one, std) if std else one) for one, std in zip(sums, deviations, strict=True)]
