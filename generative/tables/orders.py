"""Finding, with noise, the pairs of dates that always come in one order, where no rule says so."""

import itertools

import numpy as np

from generative.tables.layout import VALUE, Layout, Ticks
from generative.tables.rules import Rules
from generative.tables.specs import DATES
from privacy.counts import Counter

_MOST_DATES = 8  # columns that are compared
_OVERLAP = 0.02  # the share of rows that would be out of order by chance, from which a pair is worth a look
_EXCEPTIONS = 0.005  # the share of rows that may be out of order, as slips of the pen


def candidates(layout: Layout, roles: set[str | None]) -> list[tuple[str, str]]:
    """From the noisy bins alone. A column that a rule names already is left to that rule."""
    taken = roles | {name for rule in layout.rules.all for name in rule.columns}
    names = [name for name, one in layout.fields.items() if one.kind in DATES and name not in taken][:_MOST_DATES]
    count = 200
    days = {name: layout.bins[name, VALUE].quantiles((np.arange(count) + 0.5) / count) for name in names}
    return [
        (a, b)
        for a, b in itertools.combinations(names, 2)
        if min((days[a][:, None] <= days[b]).mean(), (days[a][:, None] >= days[b]).mean()) > _OVERLAP
    ]


def found(layout: Layout, ticks: Ticks, pairs: list[tuple[str, str]], counter: Counter, share: float) -> list[str]:
    """The rules that hold among `pairs`. Each row counts once for each pair: as before, level or after."""
    texts: list[str] = []
    for a, b in pairs:
        signs = np.sign(ticks[b] - layout.fields[b].converted(ticks[a], layout.fields[a]))
        after, level, before = counter.noisy([(signs == one).sum() for one in (-1, 0, 1)], share / len(pairs))
        error, rows = counter.deviation(share / len(pairs)), after + level + before
        few = _EXCEPTIONS * rows + 3 * error
        low, high = (a, b) if after <= before else (b, a)
        is_circular = high in Rules(texts, list(layout.fields)).sources(low)
        if rows > 20 + 30 * error and min(after, before) <= few and not is_circular:
            texts.append(f"{_quoted(low)} {'<' if level <= 3 * error else '<='} {_quoted(high)}")
    return texts


def _quoted(name: str) -> str:
    return name if name.isidentifier() else f'"{name}"'
