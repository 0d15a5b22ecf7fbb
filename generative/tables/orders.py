"""Columns that come in one order: finding such dates where no rule says so, and choosing how the later one is drawn."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from generative.tables.layout import GAP, VALUE, Layout, Ticks
from generative.tables.rules import Rules
from generative.tables.specs import DATES
from privacy.counts import Counter

_MOST_DATES = 8  # columns that are compared
_EXCEPTIONS = 0.005  # the share of rows that may be out of order, as slips of the pen
_LEVELS = (np.arange(200) + 0.5) / 200
_WIDER = 1.15  # times a column's own spread, from which its gap to another says less than its value does


def candidates(layout: Layout, roles: set[str | None]) -> list[tuple[str, str]]:
    """The pairs whose ranges overlap. A column that a rule names already is left to that rule."""
    taken = roles | {name for rule in layout.rules.all for name in rule.columns}
    names = [name for name, one in layout.fields.items() if one.kind in DATES and name not in taken][:_MOST_DATES]
    pairs = itertools.combinations(names, 2)
    return [(a, b) for a, b in pairs if min(_by_chance(layout, a, b), _by_chance(layout, b, a)) > 4 * _EXCEPTIONS]


def found(layout: Layout, ticks: Ticks, pairs: list[tuple[str, str]], counter: Counter, share: float) -> list[str]:
    """The rules that hold among `pairs`, far more often than by chance. Each row counts once for each pair."""
    texts: list[str] = []
    for a, b in pairs:
        signs = np.sign(ticks[b] - layout.fields[b].converted(ticks[a], layout.fields[a]))
        after, level, before = counter.noisy([(signs == one).sum() for one in (-1, 0, 1)], share / len(pairs))
        error, rows = max(counter.deviation(share / len(pairs)), 0.3), after + level + before
        few, (low, high) = _EXCEPTIONS * rows + 3 * error, (a, b) if after <= before else (b, a)
        is_clear = min(after, before) <= few < rows * min(_by_chance(layout, high, low) / 4, 0.05)
        if is_clear and high not in Rules(texts, list(layout.fields)).sources(low):
            texts.append(f"{_quoted(low)} {'<' if level <= 3 * error else '<='} {_quoted(high)}")
    return texts


def is_better_by_value(layout: Layout, name: str, lows: Iterable[str]) -> bool:
    """From the noisy bins alone. A discharge is best drawn as a gap after its admission. But an admission that is drawn
    as a gap after a birth would lose its own narrow range, and it comes later anyway."""
    gap, own = (np.ptp(layout.bins[name, part].quantiles(np.array([0.1, 0.9]))) for part in (GAP, VALUE))
    return (
        gap > _WIDER * own * layout.per_value(name) and math.prod(_by_chance(layout, one, name) for one in lows) > 0.5
    )


def _by_chance(layout: Layout, low: str, high: str) -> float:
    """How often `low` wouldn't be after `high`, if they were independent."""
    first, second = (
        layout.bins[name, VALUE].quantiles(_LEVELS) * layout.per_value(name) / layout.fields[name].per_unit
        for name in (low, high)
    )
    return float((first[:, None] <= second).mean())


def _quoted(name: str) -> str:
    return name if name.isidentifier() else f'"{name}"'
