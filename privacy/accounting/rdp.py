"""Rényi DP (RDP) bounds from dp-accounting: the fallback where PLD is out of reach, and the price of tuning."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import dp_accounting

from privacy.accounting.events import SHAPES, Event, Tuning

_WHOLE = (*range(2, 21), 24, 28, 32, 40, 48, 56, 64, 96, 128, 256, 512)
_FINE = (*(1 + tenth / 10 for tenth in range(1, 100)), *_WHOLE[9:])


def epsilon(events: tuple[Event, ...], delta: float, tuning: Tuning | None, beat: float = math.inf) -> float:
    """Whole orders first, as they are far cheaper. Fractions near the best follow, if they might get under `beat`."""
    found, order = _accountant(events, tuning, _orders(events, tuning)).get_epsilon_and_optimal_order(delta)
    if not tuning and order <= 12 and len(events) <= 16 and (math.isinf(beat) or found < beat):
        near = tuple(order + tenth / 10 for tenth in range(-9, 10))
        found = min(found, _accountant(events, None, near).get_epsilon(delta))
    return max(0.0, float(found))


def epsilon_and_order(events: tuple[Event, ...], delta: float, orders: Sequence[float] | None) -> tuple[float, float]:
    chosen = _FINE if orders is None else tuple(map(float, orders))
    found, order = _accountant(events, None, chosen).get_epsilon_and_optimal_order(delta)
    return max(0.0, float(found)), float(order)


def deltas(events: tuple[Event, ...], epsilons: Sequence[float], tuning: Tuning | None) -> list[float]:
    accountant = _accountant(events, tuning, _orders(events, tuning))
    return [accountant.get_delta(float(value)) for value in epsilons]


def _orders(events: tuple[Event, ...], tuning: Tuning | None) -> tuple[float, ...]:
    return _WHOLE[:-4] if len(events) > 8 else _FINE if tuning else _WHOLE


@lru_cache(maxsize=16)
def _accountant(
    events: tuple[Event, ...], tuning: Tuning | None, orders: tuple[float, ...]
) -> dp_accounting.rdp.RdpAccountant:
    # Each step's divergence can be rounded down by about 1e-16, and a total below zero would read as ε = 0.
    rounding = dp_accounting.ZCDpEvent(1e-15 * sum(event.times for event in events if event.sample_rate < 1))
    whole = dp_accounting.ComposedDpEvent([*map(_described, events), rounding])
    if tuning:
        whole = dp_accounting.dp_event.RepeatAndSelectDpEvent(whole, tuning.runs, SHAPES[tuning.distribution])
    with _quiet():
        return dp_accounting.rdp.RdpAccountant(orders).compose(whole)


def _described(event: Event) -> dp_accounting.DpEvent:
    if event.replace or event.group_size > 1:  # dp-accounting has no amplified RDP bound for these
        event = event.unsampled()
    kind = dp_accounting.LaplaceDpEvent if event.mechanism == "laplace" else dp_accounting.GaussianDpEvent
    step = kind(event.noise_multiplier)
    sampled = dp_accounting.PoissonSampledDpEvent(event.sample_rate, step) if event.sample_rate < 1 else step
    return dp_accounting.SelfComposedDpEvent(sampled, event.times)


@contextmanager
def _quiet() -> Iterator[None]:
    """dp-accounting logs each order that it drops. The bound from the others is valid all the same."""
    logger = logging.getLogger("absl")
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was
