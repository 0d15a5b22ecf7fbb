"""Upper bounds on ε and δ. This is the one module that imports dp-accounting."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import dp_accounting
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from privacy.accounting.ledger import Gaussian, combine
from privacy.errors import PrivacyError, require_positive, require_probability

_Events = tuple[Gaussian, ...]
_ORDERS = [*range(2, 21), 24, 28, 32, 40, 48, 56, 64, 96, 128, 256, 512]
_MOST_NOISE_LEVELS = 48
_MOST_GRID_POINTS = 200_000  # over all mechanisms; each takes about 6 µs to build
_NOISE_RANGE = (0.02, 1e7)


@dataclass(frozen=True)
class Bound:
    epsilon: float
    accountant: str


def epsilon(events: Sequence[Gaussian], delta: float, method: str = "pld") -> Bound:
    """The smaller of the PLD and RDP bounds on ε; RDP alone if `method` is "rdp". Both are upper bounds."""
    return _epsilon(_simplify(events), require_probability("delta", delta), method)


def deltas(events: Sequence[Gaussian], epsilons: NDArray[np.float64]) -> NDArray[np.float64]:
    """An upper bound on δ at each of the ascending `epsilons`, over both directions of the neighbour relation."""
    simple = _simplify(events)
    if not simple:
        return np.zeros_like(epsilons)
    grid = _grid(simple)
    if grid is None:
        return np.ones_like(epsilons)
    distribution = _distribution(simple, grid)
    return np.clip([distribution.get_delta(float(value)) for value in epsilons], 0, 1)


def calibrate(
    planned: Gaussian, target_epsilon: float, delta: float, spent: Sequence[Gaussian] = (), method: str = "pld"
) -> float:
    """The least noise multiplier (to 0.1%) at which `planned`, after `spent`, costs at most `target_epsilon`."""
    require_positive("target_epsilon", target_epsilon)
    if (already := epsilon(spent, delta, method).epsilon) >= 0.999 * target_epsilon:
        raise PrivacyError(
            f"This engine has already spent ε = {already:.4g}, which leaves nothing of target_epsilon="
            f"{target_epsilon:g}. The target covers all of an engine's training: raise it, or use a new PrivacyEngine."
        )

    def excess(log_noise: float) -> float:
        events = [*spent, planned._replace(noise_multiplier=math.exp(log_noise))]
        return math.log(min(max(epsilon(events, delta, method).epsilon, 1e-12), 1e12) / target_epsilon)

    stride = math.log(2) if excess(math.log(2)) > 0 else -math.log(1.5)
    near, far = math.log(2), math.log(2) + stride
    while (excess(far) > 0) == (stride > 0):
        near, far = far, far + stride
        if not _NOISE_RANGE[0] < math.exp(far) < _NOISE_RANGE[1]:
            raise PrivacyError(
                f"No noise multiplier between {_NOISE_RANGE[0]:g} and {_NOISE_RANGE[1]:g} gives "
                f"ε = {target_epsilon:g} at δ = {delta:g}. Choose a less extreme target."
            )
    root, nudge = brentq(excess, near, far, xtol=1e-4), 5e-5
    while excess(root) > 0:
        root, nudge = root + nudge, 2 * nudge
    return math.exp(root)


def _simplify(events: Sequence[Gaussian]) -> _Events:
    """Fold unsampled steps into one Gaussian (exact), and round a long noise schedule down to a few levels."""
    merged = combine(list(events))
    if any(event.noise_multiplier < 1e-6 for event in merged):
        return (Gaussian(1.0, 0.0, 1),)
    sampled = [event for event in merged if event.sample_rate < 1]
    if len(sampled) > _MOST_NOISE_LEVELS:
        noises = [event.noise_multiplier for event in sampled]
        levels = np.geomspace(min(noises), max(noises), _MOST_NOISE_LEVELS)
        floors = levels[np.searchsorted(levels, noises, side="right") - 1].tolist()
        sampled = combine([e._replace(noise_multiplier=floor) for e, floor in zip(sampled, floors, strict=True)])
    precision = sum(event.times / event.noise_multiplier**2 for event in merged if event.sample_rate == 1)
    return (*sampled, Gaussian(1.0, precision**-0.5, 1)) if precision else tuple(sampled)


@lru_cache(maxsize=512)
def _epsilon(events: _Events, delta: float, method: str) -> Bound:
    if not events:
        return Bound(0.0, "none needed")
    if events[0].noise_multiplier == 0:
        return Bound(math.inf, "none: a step had no noise")
    if method == "rdp" or (grid := _grid(events)) is None:
        return Bound(_renyi(events, delta), "RDP")
    tight = max(0.0, float(_distribution(events, grid).get_epsilon(delta)))
    loose = _renyi(events, delta, beat=tight)
    return Bound(tight, f"PLD, grid step 2^{math.log2(grid):.0f}") if tight <= loose else Bound(loose, "RDP")


def _grid(events: _Events) -> float | None:
    """The PLD grid step, or None where PLD is out of reach.

    Rounding to a grid of step h adds about h²/6 to the variance of each step's privacy loss, so a tenth of that
    loss's deviation overstates ε by under 0.1%. Powers of two nest, so a finer grid never gives a larger ε.
    """
    if events[0].noise_multiplier == 0:
        return None
    spreads = [_spread(event) for event in events]
    variance = sum(event.times * deviation**2 for event, (deviation, _) in zip(events, spreads, strict=True))
    widths = [width for _, width in spreads]
    steps = sum(event.times for event in events)
    if max(widths) > 600 or variance > 1e6 or steps > 2e6:  # e^loss would overflow, or composing be slow
        return None
    wanted = 0.1 * math.sqrt(variance / max(100, steps))
    if steps > 1e5:  # dp-accounting keeps 1,000 points or fewer in a form that is slow to compose
        wanted = min(wanted, min(widths) / 2000)
    affordable = max(2 * sum(widths) / _MOST_GRID_POINTS, math.sqrt(variance) / 1e5, 1e-7)
    return 2.0 ** math.floor(math.log2(max(wanted, affordable)))


def _spread(event: Gaussian) -> tuple[float, float]:
    """The standard deviation of one step's privacy loss, and the width of its range."""
    rate, noise = event.sample_rate, event.noise_multiplier
    normal = np.linspace(-10, 10, 401)
    outputs = np.concatenate([noise * normal, 1 + noise * normal])
    weights = np.outer([1 - rate, rate], np.exp(-(normal**2) / 2)).ravel()
    absent = math.log1p(-rate) if rate < 1 else -math.inf
    losses = np.logaddexp(absent, math.log(rate) + (2 * outputs - 1) / (2 * noise**2))
    return math.sqrt(np.cov(losses, aweights=weights, ddof=0)), float(np.ptp(losses))


def _renyi(events: _Events, delta: float, beat: float = math.inf) -> float:
    """Whole orders first, as they are far cheaper. Fractions near the best follow, if they might get under `beat`."""

    def best(orders: Sequence[float]) -> tuple[float, float]:
        with _quiet():
            return dp_accounting.rdp.RdpAccountant(orders).compose(_event(events)).get_epsilon_and_optimal_order(delta)

    found, order = best(_ORDERS if len(events) <= 8 else _ORDERS[:-4])
    if order <= 12 and (math.isinf(beat) or found < beat):
        found = min(found, best([order + tenth / 10 for tenth in range(-9, 10)])[0])
    return max(0.0, float(found))


@lru_cache(maxsize=4)
def _distribution(events: _Events, grid: float) -> dp_accounting.pld.PLDAccountant:
    return dp_accounting.pld.PLDAccountant(value_discretization_interval=grid).compose(_event(events))


def _event(events: _Events) -> dp_accounting.DpEvent:
    parts = []
    for rate, noise, times in events:
        step = dp_accounting.GaussianDpEvent(noise)
        sampled = dp_accounting.PoissonSampledDpEvent(rate, step) if rate < 1 else step
        parts.append(dp_accounting.SelfComposedDpEvent(sampled, times))
    return dp_accounting.ComposedDpEvent(parts)


@contextmanager
def _quiet() -> Iterator[None]:
    """dp-accounting logs each RDP order that it drops. The bound from the others is valid all the same."""
    logger = logging.getLogger("absl")
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was
