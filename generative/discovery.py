"""Learning a table's schema with noise: each column's type, spelling, categories, range and scaling.

The rows reach the result only through `Counter`, and each cell is read alone. Column names are public.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from generative.columns import FRACTIONS, MOST_VALUES, Number, is_blank, spelling
from generative.times import split_time
from privacy.counts import Counter
from privacy.errors import PrivacyError, require_choice

Spec = dict[str, Any]
_OPEN_KEYS = ("type", "min", "max", "integer", "decimal", "day_first", "missing")
_LABEL_WEIGHT = 3  # against one other column
_VOTE, _ROUNDS = 0.1, 3  # of a column's share, for its type; and the histograms that a number then gets
_MOST_KNOTS, _MOST_WHOLE_KNOTS, _MOST_CELLS = 12, 32, 48
_KINDS = ("blank", "text", "whole", "point", "comma", "either mark", "date", "day first", "month first")
_POWERS = 2.0 ** np.arange(-20, 53)
_NUMBER_EDGES = np.concatenate([-_POWERS[::-1], [0], _POWERS])
WHOLE_EDGES = np.unique(np.ceil(_NUMBER_EDGES))
DATE_EDGES = np.array([date(year, 1, 1).toordinal() for year in range(1800, 2201, 10)], float)
_ANY_SIZE = [sign * 10**power for sign in (-1, 1) for power in range(7)]
CODE, _TOO_LONG = re.compile(r"0\d+|\+\d{9,}"), re.compile(r"-?\d{16,}")  # digits that aren't a quantity
_PLAINLY_A_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(\.(?:\d{1,2}|\d{4,}))?")  # three places could be thousands
_LIKE_A_DATE = re.compile(r"\d[-./ ]\d+[-./ ]\d|\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)", re.IGNORECASE)
# Answers that need no threshold to be named, so that a rare "yes" is found.
_PAIRS = [("0", "1")] + [
    (case(first), case(second))
    for first, second in (("no", "yes"), ("false", "true"), ("n", "y"), ("f", "m"), ("negative", "positive"))
    for case in (str.lower, str.title, str.upper)
]


def is_open(spec: Any) -> bool:
    """Whether a column's entry in a schema leaves something to be learned."""
    return not spec or (isinstance(spec, Mapping) and "values" not in spec and not {"min", "max"} <= set(spec))


def vague() -> Spec:
    """A number of any size."""
    return {"min": min(_ANY_SIZE), "max": max(_ANY_SIZE), "knots": sorted(_ANY_SIZE)}


def is_vague(spec: Spec) -> bool:
    """Whether too little was learned of a number to scale it."""
    return spec.get("knots") == sorted(_ANY_SIZE)


def require_valid(name: str, spec: Mapping[str, Any]) -> None:
    if unknown := set(spec) - set(_OPEN_KEYS):
        raise PrivacyError(
            f"The column {name} has the key {min(unknown)}, and neither values nor a min and a max. Without those it "
            f"takes {', '.join(_OPEN_KEYS)}."
        )
    require_choice(f"The type of {name}", spec.get("type", "number"), ["category", "number", "date"])
    reader_of(name, stated_type(spec) == "date", {key: one for key, one in spec.items() if key != "type"})


def discover(
    table: pd.DataFrame, columns: Mapping[str, Spec], counter: Counter, label: str | None = None
) -> dict[str, Spec]:
    """A whole entry for each of `columns`, which say what is stated of them. One with no frequent value is left out.

    `label`, if it is a category, gets more of the budget, and a class called "other" if many rows fit none of its
    values.
    """
    weights = {name: _LABEL_WEIGHT if name == label else 1 for name in columns}
    found = {}
    for name, stated in columns.items():
        column = ColumnCounts(name, table[name], counter, weights[name] / sum(weights.values()))
        if spec := column.learned(dict(stated), is_label=name == label, rows=len(table)):
            found[name] = spec
    return found


class ColumnCounts:
    """One column's cells, which answer questions only with noise. They have `share` of the budget and of its δ."""

    def __init__(self, name: str, cells: pd.Series, counter: Counter, share: float) -> None:
        self._name, self._counter, self._share, self._left = name, counter, share, share
        counts = cells.value_counts(sort=False).loc[lambda counts: counts > 0]
        self._cells, self._counts = pd.Series(counts.index.to_numpy(object), dtype=object), counts.to_numpy()

    def learned(self, stated: Spec, *, is_label: bool, rows: int) -> Spec | None:
        kind, spec = stated_type(stated), {key: one for key, one in stated.items() if key != "type"}
        if kind != "category":
            votes = self.votes()
            kind = kind or max(votes.types, key=votes.types.__getitem__)
            spec = votes.spec(kind) | spec
        if kind != "category":
            return self._number(spec, is_date=kind == "date")
        noisy, error = self.frequent(1, least=0 if is_label else max(2, rows / 500), most=MOST_VALUES - 1)
        kept, is_incomplete = sorted(noisy, key=spelling), rows - sum(noisy.values()) > 3 * error * len(noisy) ** 0.5
        if is_label and kept and (len(kept) == 1 or is_incomplete) and "other" not in map(spelling, kept):
            return {"values": [*kept, "other"]}
        return {"values": kept} if kept else None

    def _spend(self, part: float) -> tuple[float, float]:
        """A share of the whole budget, and about how far its counts are off."""
        self._left -= (share := min(self._left, part * self._share))
        return share, max(self._counter.deviation(share), 0.3)

    def votes(self) -> "Votes":
        counts, error = self.histogram(lambda cells: _kinds_of(self._name, cells), len(_KINDS), _VOTE)
        return Votes(dict(zip(_KINDS, counts, strict=True)), error)

    def histogram(self, place: Callable[[pd.Series], np.ndarray], size: int, part: float) -> tuple[np.ndarray, float]:
        """Noisy counts, and about how far they are off. `place` must put each cell by itself in one of `size` bins."""
        share, error = self._spend(part)
        return self._counter.noisy(np.bincount(place(self._cells), self._counts, size), share), error

    def distinct(self, part: float) -> tuple[float, float]:
        """The noisy number of different cells, which one row changes by at most 1."""
        share, error = self._spend(part)
        return float(self._counter.noisy([len(self._cells)], share)[0]), error

    def frequent(self, part: float, *, least: float, most: int) -> tuple[dict[str, float], float]:
        """The noisy counts of the `most` frequent values, and about how far they are off. Spellings are counted apart,
        as a rare one would give its owner away."""
        share, error = self._spend(part)
        exact: dict[str, int] = {}
        for cell, count in zip(self._cells, self._counts, strict=True):
            text = str(float(cell) if isinstance(cell, FRACTIONS) else cell)
            if not is_blank(text) and not _TOO_LONG.fullmatch(text):
                exact[text] = exact.get(text, 0) + int(count)
        noisy = self._counter.frequent(exact, share, self._share, [one for pair in _PAIRS for one in pair])
        least = max(self._counter.threshold(share, self._share), least)
        values = {spelling(one): one for one in sorted(noisy, key=noisy.__getitem__) if noisy[one] > least}
        pair = max(_PAIRS, key=lambda pair: noisy[pair[0]] + noisy[pair[1]])
        if set(values) < set(map(spelling, pair)) and noisy[pair[0]] + noisy[pair[1]] > 4 * error:
            values = {spelling(one): one for one in pair} | values
        return {one: noisy[one] for one in sorted(values.values(), key=noisy.__getitem__)[-most:]}, error

    def _number(self, spec: Spec, *, is_date: bool) -> Spec:
        reader = reader_of(self._name, is_date, {key: one for key, one in spec.items() if key not in ("min", "max")})
        is_whole, values = is_date or str(spec.get("integer")).lower() in ("true", "yes"), reader.values(self._cells)
        edges = DATE_EDGES if is_date else WHOLE_EDGES if is_whole else _NUMBER_EDGES
        share = self._spend(1 - _VOTE)[0]
        cells, masses, error = occupied(values, self._counts, edges, self._counter, share, is_whole=is_whole)
        if self._counter.noise_multiplier:
            cells, masses = _without_strays(cells, masses, error)
        if masses.sum() > 5 * error:
            knots = _knots(cells, masses, error, is_whole)
        else:
            knots = DATE_EDGES[12:26:2] if is_date else np.sort(_ANY_SIZE)
        low, high = reader_of(self._name, is_date, spec).bounds
        low, high = low if "min" in spec else -math.inf, high if "max" in spec else math.inf
        knots = np.unique([*knots.clip(low, high), *filter(math.isfinite, (low, high))])
        if len(knots) == 1:
            knots = np.sort([knots[0], knots[0] + max(1, abs(knots[0]) // 2**20) * (-1 if knots[0] == high else 1)])
        written = [
            str(date.fromordinal(int(one))) if is_date else int(one) if is_whole else float(one) for one in knots
        ]
        return {"min": written[0], "max": written[-1]} | spec | {"knots": written}


@dataclass(frozen=True)
class Votes:
    """Noisy counts of the kinds of cells in a column, which are off by about `error`."""

    counts: dict[str, float]
    error: float

    def _clear(self, *kinds: str) -> float:
        return sum(self.counts[kind] for kind in kinds if self.counts[kind] > 2.5 * self.error)

    @property
    def types(self) -> dict[str, float]:
        """The votes for each type that stand out of the noise. The first is to win a tie."""
        return {"category": self._clear("text"), "number": self._clear(*_KINDS[2:6]), "date": self._clear(*_KINDS[6:])}

    def spec(self, kind: str) -> Spec:
        """How the cells are spelled, if the column is of this type."""
        votes, error = self.counts, self.error
        spec: Spec = {"missing": True} if votes["blank"] > 3 * error else {}
        if kind == "date":
            lead = votes["day first"] - votes["month first"]
            return spec | ({"day_first": bool(lead > 0)} if abs(lead) > 3 * error else {})
        spec["decimal"] = "," if votes["comma"] > max(votes["point"], 4 * error) else "."
        return spec | ({"integer": True} if self._clear("whole") > 20 * self._clear(*_KINDS[3:6]) else {})


def occupied(
    values: np.ndarray, counts: np.ndarray | None, edges: np.ndarray, counter: Counter, share: float, *, is_whole: bool
) -> tuple[np.ndarray, np.ndarray, float]:
    """The intervals that hold records, their noisy counts, and about how far those are off. They come from a histogram
    on the public `edges`, and then on finer ones wherever the last had records."""
    cells, masses = np.stack([edges[:-1], edges[1:]], 1), np.zeros(0)
    error = max(counter.deviation(share / _ROUNDS), 0.3)
    for _ in range(_ROUNDS):
        finer = split(cells, masses, error, is_whole) if len(masses) else cells
        place = np.searchsorted(finer[:, 0], values, "right") - 1
        is_inside = (place >= 0) & (values < finer[place, 1])
        exact = np.bincount(place[is_inside], None if counts is None else counts[is_inside], len(finer))
        noisy = counter.noisy(exact, share / _ROUNDS)
        if not (kept := noisy > error * (1.5 if len(masses) else 3.3)).any():
            break
        cells, masses = finer[kept], noisy[kept]
    return cells[: len(masses)], masses, error


def _without_strays(cells: np.ndarray, masses: np.ndarray, error: float) -> tuple[np.ndarray, np.ndarray]:
    """Once in a few thousand columns, noise alone carries an empty interval through every round, at any size.
    So a faint one at either end is dropped if it is further from the others than they are wide."""
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        if len(masses) > 1 and masses[end] < 5 * error:
            (low, high), first, last = cells[end], cells[rest].min(), cells[rest].max()
            if max(first - high, low - last) > last - first:
                cells, masses = cells[rest], masses[rest]
    return cells, masses


def _kinds_of(name: str, cells: pd.Series) -> np.ndarray:
    """For each cell, its place in `_KINDS`."""
    numbers = [reader_of(name, False, {"decimal": mark}) for mark in ".,"]
    dates = [reader_of(name, True, {"day_first": first}) for first in (True, False)]
    are_dates = cache(lambda day: [math.isfinite(one.value(day)) for one in dates])

    def kind(cell: Any) -> str:
        if isinstance(cell, FRACTIONS) and math.isfinite(cell):
            return "point" if cell != int(cell) else "whole"
        if plain := _PLAINLY_A_NUMBER.fullmatch(text := str(cell).strip()):
            return "point" if plain[1] else "whole"
        if is_blank(text):
            return "blank"
        if CODE.fullmatch(text):
            return "text"
        day, seconds, _ = split_time(text)
        point, comma = (one.value(text) if seconds is None else math.nan for one in numbers)
        if point == comma:
            return "point" if point % 1 else "whole"
        if point == point or comma == comma:
            return "point" if comma != comma else "comma" if point != point else "either mark"
        if not _LIKE_A_DATE.search(text):
            return "text"
        day_first, month_first = are_dates(day)
        return _KINDS[6 + day_first + 2 * month_first] if day_first != month_first else "date" if day_first else "text"

    return np.array([_KINDS.index(kind(one)) for one in cells.tolist()], int)


def settled(name: str, cells: pd.Series, is_date: bool) -> Spec:
    """With no noise: the order of day and month, or the decimal mark, if some cells show it and none the opposite."""
    shown: dict[str, Spec] = {"point": {"decimal": "."}, "comma": {"decimal": ","}}
    shown = {"day first": {"day_first": True}, "month first": {"day_first": False}} if is_date else shown
    seen = {_KINDS[one] for one in _kinds_of(name, cells)} & set(shown)
    return shown[seen.pop()] if len(seen) == 1 else {}


def stated_type(spec: Mapping[str, Any]) -> str | None:
    bound = str(spec.get("min", spec.get("max", "")))
    is_date = "day_first" in spec or re.fullmatch(r"\d{4}-\d\d-\d\d", bound)
    return spec.get("type") or (
        "date" if is_date else "number" if bound or {"integer", "decimal"} & set(spec) else None
    )


def reader_of(name: str, is_date: bool, spec: Mapping[str, Any], *, is_strict: bool = False) -> Number:
    """Reads any cell of its kind. A year of two digits is one of the last 94 or the next 5."""
    year, bounds = date.today().year, dict[str, Any](min=-9e15, max=9e15)
    if is_date:
        is_stated = {"min", "max"} & set(spec)
        ends = ("0001-01-01", "9999-12-30") if is_stated else (f"{year - 94}-01-01", f"{year + 5}-12-31")
        bounds = dict(zip(("min", "max"), ends, strict=True))
    reader = Number(name, bounds | dict(spec))
    reader.is_strict = is_strict
    return reader


def split(cells: np.ndarray, masses: np.ndarray, error: float, is_whole: bool, most: int = _MOST_CELLS) -> np.ndarray:
    """Into about `most` parts at most, that should each hold a few times the noise."""
    count, finer = np.clip(masses.sum() / (4 * error), 2, most), []
    for (low, high), mass in zip(cells, masses, strict=True):
        edges = np.linspace(low, high, 1 + max(1, round(count * mass / masses.sum())))
        edges = np.unique(np.ceil(edges) if is_whole else edges)
        finer.append(np.stack([edges[:-1], edges[1:]], 1))
    return np.concatenate(finer)


def _knots(cells: np.ndarray, masses: np.ndarray, error: float, is_whole: bool) -> np.ndarray:
    """Quantiles, of which a crowded value such as 0 takes only one; or each of a few whole numbers."""
    ends, clarity = cells - [0, is_whole], masses.sum() / error
    if is_whole and ends[-1, 1] - ends[0, 0] < min(_MOST_WHOLE_KNOTS, clarity / 2):
        return np.arange(ends[0, 0], ends[-1, 1] + 1)
    count = int(np.clip(clarity / 8, 3, _MOST_KNOTS))
    is_point = np.diff(ends)[:, 0] <= 1e-6 * (ends[-1, 1] - ends[0, 0])
    total = np.concatenate([[0], np.where(is_point, np.minimum(masses, masses.sum() / count), masses).cumsum()])
    levels = [*np.linspace(0, 1, count), *[1 - 0.25 / (count - 1)] * (count > 6)]  # the last resolves a long tail
    knots = np.interp(total[-1] * np.array(levels), np.repeat(total, 2)[1:-1], ends.ravel())
    knots = np.concatenate([knots, ends[is_point & (masses > masses.sum() / count), 0]])
    gaps = np.diff(np.unique(knots))
    digits = 0 if is_whole or not len(gaps) else 2 - math.floor(math.log10(np.median(gaps)))
    return np.unique(knots.round(digits) + 0.0)
