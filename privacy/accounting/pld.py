"""Privacy loss distributions (PLD), discretised and composed by dp-accounting.

One Gaussian step is a test between P = Σ_j w_j N(j, σ²), where j counts the differing records that were sampled, and
Q = N(0, σ²); or, where a record is replaced, P's mirror image. Its δ(ε) is evaluated here for a whole grid at once,
because dp-accounting does that point by point, which takes seconds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from dp_accounting.pld import pld_pmf
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution, from_laplace_mechanism
from numpy.typing import NDArray
from scipy.special import binom, log_ndtr, xlog1py, xlogy

from privacy.accounting.events import Event

Array = NDArray[np.float64]
_MOST_POINTS, _MOST_POINTS_EACH = 400_000, 150_000  # in the single steps of all mechanisms, and of any one
_MOST_COMPOSED = 1e5  # grid steps in one standard deviation of the total loss
_ROUNDING = 2.0**-51  # of δ, for each step that is composed


@dataclass(frozen=True)
class _Mixture:
    means: Array
    log_weights: Array
    noise: float

    def log_density(self, x: Array) -> tuple[Array, Array]:
        """Relative to N(0, σ²), and its derivative."""
        terms = self.log_weights[:, None] + self.means[:, None] * (x - self.means[:, None] / 2) / self.noise**2
        largest = terms.max(0)
        shares = np.exp(terms - largest)
        return largest + np.log(shares.sum(0)), (self.means[:, None] * shares).sum(0) / shares.sum(0) / self.noise**2

    def mass(self, x: Array, side: int, log_scale: Array | float = 0.0) -> Array:
        """Above x if `side` is 1 and below it if −1, times e^log_scale."""
        tails = log_ndtr(side * (self.means[:, None] - x) / self.noise)
        return np.exp(self.log_weights[:, None] + tails + log_scale).sum(0)


class _Pair:
    def __init__(self, event: Event) -> None:
        counts, noise = np.arange(event.group_size + 1.0), event.noise_multiplier
        size, rate = event.group_size, event.sample_rate
        log_weights = np.log(binom(size, counts)) + xlogy(counts, rate) + xlog1py(size - counts, -rate)
        self.p = _Mixture(counts[log_weights > -np.inf], log_weights[log_weights > -np.inf], noise)
        plain = _Mixture(np.zeros(1), np.zeros(1), noise)
        self.q = _Mixture(-self.p.means, self.p.log_weights, noise) if event.replace else plain
        likely = log_weights > -50  # each component is followed out to a mass of about e^−50
        high = (counts[likely] + noise * np.sqrt(2 * (50 + log_weights[likely]))).max()
        self.x = np.linspace(-high if event.replace else -10 * noise, high, 2001)
        self.losses = np.maximum.accumulate(self.loss(self.x)[0])

    def loss(self, x: Array) -> tuple[Array, Array]:
        """ln P/Q, which rises with x, and its derivative."""
        (above, above_slope), (below, below_slope) = self.p.log_density(x), self.q.log_density(x)
        return above - below, above_slope - below_slope

    def outputs(self, losses: Array) -> Array:
        """Where the loss takes these values: by interpolation, then Newton's method."""
        x, reach = np.interp(losses, self.losses, self.x), self.x[1] - self.x[0]
        for _ in range(3):
            value, slope = self.loss(x)
            x = x - np.clip((value - losses) / np.maximum(slope, 1e-200), -reach, reach)
        return x


@lru_cache(maxsize=512)
def _spread(step: Event) -> tuple[float, float]:
    """The variance of one step's privacy loss, and the width of its range."""
    if step.mechanism == "laplace":
        return min(step.noise_multiplier**-2, 3.0), 2 / step.noise_multiplier
    pair = _Pair(step)
    weights = np.maximum(-np.diff(pair.p.mass(pair.x, 1)), 0)
    return float(np.cov(pair.losses[1:], aweights=weights, ddof=0)), float(np.ptp(pair.losses))


def grid_for(events: Sequence[Event]) -> float | None:
    """The grid step, or None where PLD is out of reach.

    Rounding to a grid of step h adds about h²/6 to the variance of each step's privacy loss, so a tenth of that
    loss's deviation overstates ε by under 0.1%. Powers of two nest, so a finer grid never gives a larger ε.
    """
    variances, widths = zip(*(_spread(event._replace(times=1)) for event in events), strict=True)
    variance, steps = np.dot(variances, [float(event.times) for event in events]), sum(e.times for e in events)
    if max(widths) > 5000 or variance > 1e6 or steps > 1e7:  # too wide to hold, or rounding errors would add up
        return None
    points = sum(width * max(1, event.group_size / 4) for width, event in zip(widths, events, strict=True))
    affordable = max(
        2 * points / _MOST_POINTS, 2 * max(widths) / _MOST_POINTS_EACH, math.sqrt(variance) / _MOST_COMPOSED, 1e-7
    )
    return 2.0 ** math.floor(math.log2(max(0.1 * math.sqrt(variance / max(100, steps)), affordable)))


@lru_cache(maxsize=160)
def _step(step: Event, grid: float) -> PrivacyLossDistribution:
    if step.mechanism == "laplace":
        return from_laplace_mechanism(step.noise_multiplier, value_discretization_interval=grid)
    pair = _Pair(step)
    low, high = math.floor(pair.losses[0] / grid), math.ceil(pair.losses[-1] / grid)
    losses = np.arange(low, high + 1) * grid
    x = pair.outputs(losses)
    removing = pair.p.mass(x, 1) - pair.q.mass(x, 1, losses)
    adding = (pair.q.mass(x, -1) - pair.p.mass(x, -1, -losses))[::-1]
    return PrivacyLossDistribution(*(
        pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(grid, first, last, deltas.clip(0, 1)).to_dense_pmf()
        for first, last, deltas in ((low, high, removing), (-high, -low, adding))
    ))  # fmt: skip


def composed(events: tuple[Event, ...], grid: float, *, among_many: bool = False) -> PrivacyLossDistribution:
    if len(events) > 1:
        first, second = (composed(half, grid, among_many=True) for half in (events[::2], events[1::2]))
        return first.compose(second)
    step, times = _step(events[0]._replace(times=1), grid), events[0].times
    if times == 1:
        return step
    if not among_many or times > 64:  # self_compose has a fixed cost that only a long run repays
        # A power of the Fourier transform multiplies its rounding error, which can take 0.4 · 2⁻⁵² off δ for each step.
        # dp-accounting counts all of this mass as an infinite loss, and cuts at most half of it from the upper tail.
        return step.self_compose(times, tail_mass_truncation=1e-15 + times * _ROUNDING)
    half = composed((events[0]._replace(times=times // 2),), grid, among_many=True)
    return half.compose(half).compose(step) if times % 2 else half.compose(half)


class Profile:
    """δ(ε) = P(loss > ε) − e^ε · Q(loss > ε) of a composed distribution, the larger of its two directions.

    dp-accounting sums afresh for each ε, and underflows past a loss of 700. This keeps running sums, in logarithms.
    """

    def __init__(self, distribution: PrivacyLossDistribution) -> None:
        self._sides = []
        for pmf in (side.to_dense_pmf() for side in (distribution._pmf_remove, distribution._pmf_add)):
            losses = (pmf._lower_loss + np.arange(pmf.size)) * pmf._discretization
            masses, losses = np.maximum(pmf._probs[losses > 0], 1e-300)[::-1], losses[losses > 0]
            above = np.append(masses.cumsum()[::-1], 0) + pmf._infinity_mass
            log_other = np.append(np.logaddexp.accumulate(np.log(masses) - losses[::-1])[::-1], -np.inf)
            self._sides.append((losses, above, log_other))

    def deltas(self, epsilons: Array) -> Array:
        found = []
        for losses, above, log_other in self._sides:
            first = np.searchsorted(losses, epsilons, side="right")
            found.append(above[first] - np.exp(epsilons + log_other[first]))
        return np.maximum(*found)

    def epsilon(self, delta: float) -> float:
        low, high = 0.0, max(float(losses.max(initial=0)) for losses, _, _ in self._sides)
        at_low, at_high = self.deltas(np.array([low, high]))
        if at_low <= delta or at_high > delta:
            return 0.0 if at_low <= delta else math.inf
        for _ in range(8):
            points = np.linspace(low, high, 65)
            last = max(np.flatnonzero(self.deltas(points[:-1]) > delta), default=0)
            low, high = points[last], points[last + 1]
        return float(high)


@lru_cache(maxsize=4)
def profile(events: tuple[Event, ...], grid: float) -> Profile:
    return Profile(composed(events, grid))
