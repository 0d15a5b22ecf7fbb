"""A bound that follows a quantile of the gradients' norms."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from privacy.core.clipping import ClippedTotal
from privacy.errors import PrivacyError, require_positive, require_probability

_DEFAULT_SHARE = 0.05  # the most of a step's budget that the count takes by default
_STRIDE = 4.0  # of the search for a floor
_SOFTNESS = 0.05  # a norm within this share of the bound casts part of a vote, so that rounding can't flip one


@dataclass(frozen=True)
class AdaptiveClipping:
    """Flat clipping whose bound starts at `max_grad_norm`, and adapts (Andrew et al. 2021, arXiv 1905.03871).

    Each step releases a noisy count of the records that weren't clipped. If their share is f, the bound is multiplied
    by exp(−learning_rate · (f − quantile)). The count is paid for with slightly more noise on the gradient, so ε is
    what it would be with a fixed bound. Records whose gradient is zero aren't counted.

    Args:
        quantile: the share of records to leave unclipped. Opacus calls it `target_unclipped_quantile`.
        learning_rate: Opacus's `clipbound_learning_rate`.
        count_noise: the deviation of the noise on the count; Opacus's `unclipped_num_std`. By default it is a tenth
            of the batch size. Where that would take over 5% of the budget, it is more, and the bound moves more slowly.
        min_bound: Opacus's `min_clipbound`.
        max_bound: Opacus's `max_clipbound`.
        hold_at: a floor for the bound. The norms of records that are learnt fall to nearly 0, and a bound that followed
            them would weigh a rare class down. If the first norms are smaller than this, the floor is lowered to them,
            in a few steps whose gradients are dropped.
    """

    quantile: float = 0.5
    learning_rate: float = 0.2
    count_noise: float | None = None
    min_bound: float = 1e-6
    max_bound: float = 1e8
    hold_at: float | None = None

    def __post_init__(self) -> None:
        require_probability("The quantile of adaptive clipping", self.quantile)
        require_positive("The learning rate of adaptive clipping", self.learning_rate)
        if self.count_noise is not None:
            require_positive("The noise on the count of unclipped records", self.count_noise)
        if self.hold_at is not None:
            require_positive("hold_at", self.hold_at)
        if require_positive("The least bound", self.min_bound) > require_positive("The largest bound", self.max_bound):
            raise PrivacyError(f"The least bound, {self.min_bound:g}, is above the largest, {self.max_bound:g}.")


class AdaptiveBound:
    """The statistic that moves `holder.max_grad_norm`.

    An unclipped record votes 1 − quantile and a clipped one −quantile. So the votes cancel at the quantile whatever the
    batch's real size, which is secret under Poisson sampling, and which Opacus divides by.
    """

    remedy = (
        "The count of unclipped records has too little noise for this ε. Raise or leave out count_noise (Opacus's "
        "unclipped_num_std), or give a fixed max_grad_norm with clipping='flat'."
    )

    def __init__(self, settings: AdaptiveClipping, batch_size: int) -> None:
        self._settings, self._reach = settings, max(settings.quantile, 1 - settings.quantile)
        self._wanted = (settings.count_noise or batch_size / 10) / self._reach
        self.holder: Any = None
        self.floor = 0.0  # where `hold_at` has set one

    @property
    def is_searching(self) -> bool:
        """For its floor. The weights must stand still meanwhile: learning can shrink the norms faster than any
        search."""
        return bool(self._settings.hold_at) and not self.floor

    def noise_multiplier(self, of_step: float) -> float:
        return self._wanted if self._settings.count_noise else max(self._wanted, of_step / math.sqrt(_DEFAULT_SHARE))

    def values(self, total: ClippedTotal) -> Tensor:
        norms = torch.cat([torch.empty(0, dtype=torch.float64), *(part.cpu() for part, _ in total.norms)])
        unclipped = (0.5 + (total.bound / norms).log() / (2 * _SOFTNESS)).clamp(0, 1)
        return ((unclipped - self._settings.quantile) / self._reach)[(norms > 0) & norms.isfinite()]

    def receive(self, mean: float) -> None:
        settings, bound = self._settings, self.holder.max_grad_norm
        speed = self._wanted / self.noise_multiplier(self.holder.noise_multiplier)
        moved = bound * math.exp(min(max(-settings.learning_rate * speed * self._reach * mean, -20), 20))
        if settings.hold_at and self.is_searching:
            if mean > 0 and bound > settings.min_bound:
                moved = bound / _STRIDE**speed
            else:
                self.floor = min(bound * _STRIDE**speed, settings.hold_at)
        self.holder.max_grad_norm = min(max(moved, settings.min_bound, self.floor), settings.max_bound)
