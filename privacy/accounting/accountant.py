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
_ORDERS = [1 + tenth / 10 for tenth in range(1, 40, 2)] + [*range(5, 33), 40, 48, 56, 64, 96, 128, 256, 512, 1024]
_MOST_NOISE_LEVELS = 48
_PLD_LIMIT = 1e4  # past this RDP estimate of ε, the distribution is too wide to hold in memory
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
    """The least noise multiplier (to 0.01%) at which `planned`, after `spent`, costs at most `target_epsilon`."""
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
    root, nudge = brentq(excess, near, far, xtol=2e-5), 2e-5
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
    bounds = [Bound(max(0.0, float(_renyi(events).get_epsilon(delta))), "RDP")]
    if method != "rdp" and (grid := _grid(events)) is not None:
        tight = float(_distribution(events, grid).get_epsilon(delta))
        bounds.append(Bound(max(0.0, tight), f"PLD, grid step {grid:g}"))
    return min(bounds, key=lambda bound: bound.epsilon)


def _grid(events: _Events) -> float | None:
    """The PLD grid step: fine enough for 1% of ε, coarse enough to be quick. None where PLD is out of reach."""
    if events[0].noise_multiplier == 0 or (rough := _renyi(events).get_epsilon(1e-5)) > _PLD_LIMIT:
        return None
    if len(events) <= 8 and (rough < 0.2 or (rough < 5 and sum(event.times for event in events) > 2e5)):
        return 1e-5 if min(event.noise_multiplier for event in events) > 0.7 else 1e-4
    if rough > 300:
        return 1e-2
    return 1e-3 if rough > 12 or (len(events) > 8 and rough > 1) else 1e-4


@lru_cache(maxsize=64)
def _renyi(events: _Events) -> dp_accounting.rdp.RdpAccountant:
    with _quiet():
        return dp_accounting.rdp.RdpAccountant(_ORDERS).compose(_event(events))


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
