"""Upper bounds on ε and δ for a composition of events."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from privacy.accounting import pld, rdp
from privacy.accounting.events import PLAIN, THRESHOLD, Analysis, Event, combine
from privacy.accounting.ledger import Ledger
from privacy.accounting.pld import Array
from privacy.errors import PrivacyError, require_probability

_Events = tuple[Event, ...]
LEAST_NOISE = 1e-6  # less counts as none
_MOST_MECHANISMS = 128
_NOISELESS = (Event(1.0, 0.0, 1),)
_LEAST_PLD_DELTA = 1e-13  # below it, the rounding errors of the convolutions could pass for a smaller δ


@dataclass(frozen=True)
class Bound:
    epsilon: float
    accountant: str


def epsilon(events: Iterable[Event], delta: float, analysis: Analysis = PLAIN) -> Bound:
    """The smaller of the PLD and RDP bounds, over both directions of the neighbour relation."""
    events = list(events)
    if (left := require_probability("delta", delta) - _threshold_delta(events, analysis)) <= 0:
        return Bound(math.inf, "none: thresholds have used up δ")
    return _epsilon(_simplify(events, analysis), left, analysis)


def spent(ledger: Ledger, delta: float, analysis: Analysis = PLAIN) -> float:
    """The ε of a whole ledger. It is infinite if an assumption is known to be broken."""
    bound = epsilon(ledger.charged(), delta, analysis)
    return math.inf if ledger.is_broken else bound.epsilon


def spent_by_rdp(ledger: Ledger, delta: float, orders: Sequence[float] | None) -> tuple[float, float]:
    """The RDP bound on the ε of a whole ledger, and the best of `orders`. Where that plays no part, it is 0."""
    if orders is not None and not (len(orders) and all(1 < order < math.inf for order in orders)):
        raise PrivacyError("alphas must list finite numbers above 1.")
    events = ledger.charged()
    left, simple = require_probability("delta", delta) - _threshold_delta(events, PLAIN), _simplify(events, PLAIN)
    if ledger.is_broken or left <= 0 or simple == _NOISELESS:
        return math.inf, 0.0
    return rdp.epsilon_and_order(simple, left, orders) if simple else (0.0, 0.0)


def deltas(events: Iterable[Event], epsilons: Array, analysis: Analysis = PLAIN) -> Array:
    """An upper bound on δ at each of `epsilons`."""
    events = list(events)
    return np.minimum(_deltas(_simplify(events, analysis), epsilons, analysis) + _threshold_delta(events, analysis), 1)


def _threshold_delta(events: Iterable[Event], analysis: Analysis) -> float:
    """Keeping the values whose noisy count passes a threshold is the Gaussian mechanism on the values that both
    neighbours have, beside a (0, δ)-private one on a value that only one has. That δ adds to the rest's."""
    total = sum(event.noise_multiplier * event.times for event in events if event.mechanism == THRESHOLD)
    if total and (analysis.group_size > 1 or analysis.tuning):
        raise PrivacyError(
            "Categories were learned with a threshold, for which no bound is proved here for a group or under "
            "randomized tuning. State them in a schema."
        )
    return total * (1 + analysis.replace)


def _deltas(simple: _Events, epsilons: Array, analysis: Analysis) -> Array:
    if simple in ((), _NOISELESS):
        return np.full_like(epsilons, len(simple))
    if (grid := _grid(simple, analysis)) is None:
        return np.clip(rdp.deltas(simple, epsilons.tolist(), analysis.tuning), 0, 1)
    return np.clip(pld.profile(simple, grid).deltas(epsilons), _LEAST_PLD_DELTA, 1)


def trajectory(stages: Sequence[Sequence[Event]], delta: float, analysis: Analysis = PLAIN) -> list[float]:
    """ε after each stage. Those before the last are on a grid twice as coarse, which adds up to 0.4%."""
    everything = [event for stage in stages for event in stage]
    final, simple = epsilon(everything, delta, analysis), _simplify(everything, analysis)
    grid, resolution = _grid(simple, analysis) if final.accountant.startswith("PLD") else None, _resolution(everything)
    found, total, left = [], None, delta - _threshold_delta(everything, analysis)
    for count, stage in enumerate(stages[:-1], 1):
        so_far = [event for one in stages[:count] for event in one]
        if grid is None:
            found.append(epsilon(so_far, delta, analysis).epsilon)
            continue
        if len(simple) == 1:
            found.append(_on_grid(_simplify(so_far, analysis), 2 * grid, left))
            continue
        if own := _simplify(stage, analysis, resolution):  # a stage may hold only a threshold
            part = pld.composed(own, 2 * grid, among_many=True)
            total = part if total is None else total.compose(part)
        assert total is not None
        found.append(pld.Profile(total).epsilon(left))
    return [min(value, final.epsilon) for value in found] + [final.epsilon]


@lru_cache(maxsize=1024)
def _on_grid(events: _Events, grid: float, delta: float) -> float:
    return pld.Profile(pld.composed(events, grid)).epsilon(delta)


@lru_cache(maxsize=512)
def _epsilon(events: _Events, delta: float, analysis: Analysis) -> Bound:
    if not events:
        return Bound(0.0, "none needed")
    if events == _NOISELESS:
        return Bound(math.inf, "none: a step had no noise")
    if delta < _LEAST_PLD_DELTA or (grid := _grid(events, analysis)) is None:
        return Bound(rdp.epsilon(events, delta, analysis.tuning), "RDP")
    tight = pld.profile(events, grid).epsilon(delta)
    loose = rdp.epsilon(events, delta, None, beat=tight)
    return Bound(tight, f"PLD, grid step 2^{math.log2(grid):.0f}") if tight <= loose else Bound(loose, "RDP")


def _grid(events: _Events, analysis: Analysis) -> float | None:
    return None if analysis.method == "rdp" or analysis.tuning else pld.grid_for(events)


def _simplify(events: Iterable[Event], analysis: Analysis, resolution: int | None = None) -> _Events:
    """Fold the unsampled Gaussians into one, which is exact. Round too many mechanisms to fewer, costlier ones."""
    merged = combine(event for event in events if event.mechanism != THRESHOLD)
    if any(event.noise_multiplier < LEAST_NOISE for event in merged):
        return _NOISELESS
    merged = [analysis.apply(event) for event in _rounded(merged, resolution or _resolution(merged))]
    precision = sum(event.times / event.noise_multiplier**2 for event in merged if _folds(event))
    return (*(event for event in merged if not _folds(event)), *([Event(1.0, precision**-0.5, 1)] if precision else []))


def _folds(event: Event) -> bool:
    return event.sample_rate == 1 and event.mechanism == "gaussian"


def _resolution(events: list[Event]) -> int | None:
    """Levels in each doubling of σ and of the rate; None where nothing needs rounding."""
    distinct = [event for event in combine(events) if not _folds(event) and event.noise_multiplier > 0]
    distinct = [event for event in distinct if event.mechanism != THRESHOLD]
    if len(distinct) <= _MOST_MECHANISMS:
        return None
    fitting = (levels for levels in (256, 64, 32, 16, 8, 4, 2) if len(_rounded(distinct, levels)) <= _MOST_MECHANISMS)
    return next(fitting, 1)


def _rounded(events: list[Event], levels: int | None) -> list[Event]:
    if levels is None:
        return events

    def costlier(event: Event) -> Event:
        noise = 2 ** (math.floor(levels * math.log2(event.noise_multiplier)) / levels)
        rate = 2 ** (math.ceil(4 * levels * math.log2(event.sample_rate)) / (4 * levels))
        return event._replace(noise_multiplier=noise, sample_rate=rate)

    return combine(event if _folds(event) else costlier(event) for event in events)
