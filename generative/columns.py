"""A table's columns as their owner states them. Each cell is read alone, so no row affects how another is read."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from dateutil import parser

from privacy.errors import PrivacyError

MOST_VALUES, MOST_LISTED = 256, 10_000  # bins, knots or values that a model learns; and values of a category
FRACTIONS = (float, np.floating, Decimal)
_BINS = 16
_BLANK = {"", "?", "-", "na", "n/a", "nan", "nat", "null", "<na>"}
_BLANK |= {f"#{error}" for error in ("n/a", "value!", "ref!", "div/0!", "name?", "num!", "null!", "spill!", "calc!")}
_PLAIN = re.compile(r"-?\d+(\.\d+)?")
_UNITS = re.compile(r"^[<>≤≥]=?|[\s'’%$¢-¥\u20a0-\u20c0\uffe0-\uffe6]|^(USD|EUR|GBP|CHF|JPY)|(USD|EUR|GBP|CHF|JPY)$")
_SIGNS = str.maketrans("−\uff0d\uff0e\uff0c", "--.,")  # with the full-width ones; float() reads such digits itself
_GROUPED = {",": r"-?[1-9]\d{0,2}(\.\d{3})+(,\d+)?", ".": r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"}  # by decimal mark


class AmbiguousCellError(PrivacyError):
    """A cell has two readings, and the schema doesn't say which is meant."""


class Column:
    """Codes run from 0 to `size` - 1. The last is for a missing cell, which is drawn only if `keeps_missing`."""

    size: int

    def __init__(self, name: str, spec: Mapping[str, Any], keys: Sequence[str]) -> None:
        if unknown := set(spec) - {*keys, "missing"}:
            raise PrivacyError(
                f"The column {name} has the unknown key {unknown.pop()}. It takes {', '.join(keys)}, missing."
            )
        self.name, self.keeps_missing = name, flag(name, spec, "missing")

    def encode(self, cells: pd.Series) -> np.ndarray:
        which, distinct = self._distinct(cells)
        return np.array([self.code(text) for text in distinct], np.int64)[which]

    def strays(self, cells: pd.Series) -> tuple[int, int]:
        """How many cells hold something that isn't read, and how many are outside the bounds."""
        which, distinct = self._distinct(cells)
        unread = np.array([self.code(text) == self.size - 1 and not is_blank(text) for text in distinct])
        return int(unread[which].sum()), 0

    def _distinct(self, cells: pd.Series) -> tuple[np.ndarray, list[str]]:
        if isinstance(coded := cells.array, pd.Categorical):
            return coded.codes, [*(self._text(one).strip() for one in coded.categories.tolist()), ""]
        if cells.dtype != object:  # among objects, True and 1 would be taken for whichever came first
            return self._distinct(cells.astype("category"))
        which, distinct = pd.factorize(cells.where(cells.notna(), "").map(self._text))
        return which, [text.strip() for text in distinct]

    def _text(self, cell: Any) -> str:
        """One empty cell turns a column of integers into floats, which must not change how the others are read."""
        return str(int(cell)) if isinstance(cell, float | np.floating) and cell.is_integer() else str(cell)

    def decode(self, codes: np.ndarray, random: np.random.Generator) -> pd.Series:
        raise NotImplementedError

    def labels(self) -> list[str]:
        raise NotImplementedError

    def spec(self) -> dict[str, Any]:
        raise NotImplementedError

    def code(self, text: str) -> int:
        raise NotImplementedError


class Category(Column):
    """A cell that isn't among the `values` is missing, unless `other` names the one that it counts as."""

    def __init__(self, name: str, spec: Mapping[str, Any]) -> None:
        super().__init__(name, spec, ["values", "other"])
        values = spec["values"]
        if isinstance(values, str) or not isinstance(values, Sequence) or not 0 < len(values) <= MOST_LISTED:
            raise PrivacyError(
                f"The values of {name} must be a list of 1 to {MOST_LISTED:,}. To have the frequent ones learned, give "
                "it type: category instead."
            )
        if not all(isinstance(value, str | int | float) and str(value).strip() for value in values):
            raise PrivacyError(f"The values of {name} must be words or numbers. For empty cells, set missing: true.")
        if any(re.fullmatch(r"-?\d{16,}", str(value)) for value in values):
            raise PrivacyError(f"The values of {name} can have 15 digits at most, as floats would blur longer ones.")
        self.values, self.size = list(values), len(values) + 1
        self._codes = {spelling(str(value)): code for code, value in enumerate(values)}
        if len(self._codes) < len(values):
            raise PrivacyError(f"The values of {name} hold the same one twice, apart from letter case or spelling.")
        self._other = self._codes.get(spelling(str(spec.get("other", ""))), self.size - 1)
        if "other" in spec and self._other == self.size - 1:
            raise PrivacyError(f"The other of {name} must be one of its values.")

    def code(self, text: str) -> int:
        return self._codes.get(spelling(text), self.size - 1 if is_blank(text) else self._other)

    def decode(self, codes: np.ndarray, random: np.random.Generator) -> pd.Series:
        cells = pd.Series(np.array([*self.values, None], object)[codes])
        return cells.convert_dtypes() if self.keeps_missing else cells.infer_objects()

    def labels(self) -> list[str]:
        return [*map(str, self.values), "missing"]

    def spec(self) -> dict[str, Any]:
        other = {"other": self.values[self._other]} if self._other != self.size - 1 else {}
        return {"values": self.values, "missing": self.keeps_missing} | other


class Number(Column):
    """Numbers or dates, in public bins. The least number gets a bin of its own, as it is often a crowded zero."""

    def __init__(self, name: str, spec: Mapping[str, Any]) -> None:
        super().__init__(
            name, spec, ["min", "max", "integer", "bins", "places", "decimal", "day_first", "knots", "percent"]
        )
        if lists := [key for key, one in spec.items() if isinstance(one, list | tuple | Mapping) != (key == "knots")]:
            for key in (key for key in lists if key != "bins" or isinstance(spec[key], Mapping)):
                raise PrivacyError(f"The {key} of {name} must be {'a list' if key == 'knots' else 'one value'}.")
        self._given: dict[str, Any] = {
            key: [*map(str, one)] if isinstance(one, list | tuple) else str(one) for key, one in spec.items()
        }
        self.is_date = bool(re.fullmatch(r"\d{4}-\d\d-\d\d", self._given["min"]))
        self._is_whole = self.is_date or flag(name, spec, "integer")
        self._has_percentages = flag(name, spec, "percent")
        self._day_first = [flag(name, spec, "day_first")] if "day_first" in spec else [False, True]
        self._marks = [self._given["decimal"]] if "decimal" in spec else [".", ","]
        if not set(self._marks) <= set(_GROUPED):
            raise PrivacyError(f"The decimal of {name} must be '.' or ','.")
        low, high, bins = self._bound(spec["min"]), self._bound(spec["max"]), self._given.get("bins", str(_BINS))
        if not low < high:
            raise PrivacyError(f"The min of {name} must be below its max.")
        places = self._given.get("places", str(max(2, 3 - math.floor(math.log10(high - low)))))
        if not (str(places).isdecimal() and int(places) <= 300):
            raise PrivacyError(f"The places of {name} must be the number of digits after the point.")
        self._places = int(places)
        if isinstance(bins, list):
            starts = np.array([low, *map(self._bound, bins)])
        elif not (bins.isdecimal() and 2 <= int(bins) <= MOST_VALUES):
            raise PrivacyError(
                f"The bins of {name} must be a number from 2 to {MOST_VALUES}, or a list of their starts."
            )
        else:
            count = (
                int(high - low) if "bins" not in spec and self._is_whole and high - low < 2 * _BINS else int(bins) - 1
            )
            first = low + 1 if self._is_whole else np.nextafter(low, math.inf)
            starts = np.array([low, *np.linspace(first, high + self._is_whole, count + 1)[:-1]])
            starts = np.delete(starts, 1) if self.is_date and high - low >= 2 * _BINS else starts
        self._starts, self._high = np.unique(np.ceil(starts) if self._is_whole else starts), high
        if self._starts[0] < low or starts.max() > high + self._is_whole or len(self._starts) > MOST_VALUES:
            raise PrivacyError(
                f"The bins of {name} must lie between its min and its max, and be {MOST_VALUES} at most."
            )
        self._starts = self._starts[self._starts <= high]
        self.size = len(self._starts) + 1
        if len(knots := [self._bound(one) for one in spec.get("knots", ())]) > MOST_VALUES:
            raise PrivacyError(f"{name} can have {MOST_VALUES} knots at most.")
        self.bounds, self.knots = (low, high), np.unique(np.clip([*knots, low, high] if knots else [], low, high))
        self.is_strict = not knots  # where the spelling was learned, a cell that it doesn't settle is missing

    def _bound(self, value: Any) -> float:
        with suppress(ValueError):
            number = date.fromisoformat(str(value)).toordinal() if self.is_date else float(value)
            if abs(number) < 2**53 and (number == int(number) or not self._is_whole):
                return number
        kind = "a date such as 2024-12-31" if self.is_date else "a whole number" if self._is_whole else "a number"
        raise PrivacyError(f"Each bound of {self.name} must be {kind}; got {value!r}.")

    @property
    def places(self) -> int:
        return 0 if self._is_whole else self._places

    @property
    def starts(self) -> np.ndarray:
        return self._starts

    def values(self, cells: pd.Series) -> np.ndarray:
        """NaN where a cell is missing. A date is its day's number."""
        which, distinct = self._distinct(cells)
        return np.array([self.value(text) for text in distinct], float)[which]

    def strays(self, cells: pd.Series) -> tuple[int, int]:
        which, distinct = self._distinct(cells)
        values = np.array([self.value(text) for text in distinct], float)
        unread = np.array([value != value and not is_blank(text) for value, text in zip(values, distinct, strict=True)])
        return int(unread[which].sum()), int(((values < self.bounds[0]) | (values > self.bounds[1]))[which].sum())

    def scaled(self, cells: pd.Series) -> np.ndarray:
        """From -1 at the min to 1 at the max, and 0 where a cell is missing."""
        low = self._starts[0]
        return np.nan_to_num((2 * (self.values(cells) - low) / (self._high - low) - 1).clip(-1, 1))

    def spanning(self, values: np.ndarray) -> dict[str, Any]:
        """The spec of a column of this kind that just holds `values`."""
        ends = float(values.min()), float(values.max() + (values.min() == values.max()))
        return {
            key: str(date.fromordinal(int(end))) if self.is_date else end
            for key, end in zip(("min", "max"), ends, strict=True)
        }

    def code(self, text: str) -> int:
        value = self.value(text)
        return self.size - 1 if math.isnan(value) else max(int(self._starts.searchsorted(value, "right")) - 1, 0)

    def value(self, text: str) -> float:
        plain = not self.is_date and _PLAIN.fullmatch(text)  # as programs write numbers
        if plain and (not plain[1] or ("." in self._marks and not self._is_whole)):
            return float(text)
        readings = self._dates(text) if self.is_date else self._numbers(text)
        if len(readings) > 1:
            low, high = self.bounds
            likely = {one for one in readings if low <= one <= high and (one % 1 == 0 or not self._is_whole)}
            if not likely and self.is_date and max(readings) - min(readings) > 366:  # the nearer century
                nearest = min(readings, key=lambda one: max(low - one, one - high))
                likely = {one for one in readings if abs(one - nearest) <= 366}
            readings = likely or readings
        if len(readings) > 1 and not self.is_strict:
            return math.nan
        if len(readings) > 1:
            first, *_, last = (date.fromordinal(int(one)) if self.is_date else f"{one:g}" for one in sorted(readings))
            kind, remedy = "a mark that could be for thousands", "decimal: '.' or ','"
            if self.is_date and max(readings) - min(readings) > 366:
                kind, remedy = "a year that could be in either century", "bounds within a hundred years"
            elif self.is_date:
                kind, remedy = "a day and a month that could be swapped", "day_first: true or false"
            raise AmbiguousCellError(
                f"A cell of {self.name} has {kind}: it is {first} or {last}. Give that column {remedy} in the schema."
            )
        return readings.pop() if readings else math.nan

    def _text(self, cell: Any) -> str:
        is_fraction = isinstance(cell, FRACTIONS) and math.isfinite(cell) and cell != int(cell)
        return f"{cell:.17e}".replace(".", self._marks[0]) if is_fraction else super()._text(cell)

    def _numbers(self, text: str) -> set[float]:
        is_fraction = self._has_percentages or (max(map(abs, self.bounds)) <= 1 and not len(self.knots))
        is_scaled = is_fraction and "%" in text
        has_currency = any(unicodedata.category(sign) == "Sc" and sign not in "$£" for sign in text)
        text, found = _UNITS.sub("", text).translate(_SIGNS), set()
        text = f"-{text[1:-1]}" if re.fullmatch(r"\(.+\)", text) else text
        for mark in self._marks:
            other = "," if mark == "." else "."
            with suppress(ValueError):
                if other not in text or re.fullmatch(_GROUPED[mark], text):
                    found.add(float(text.replace(other, "").replace(mark, ".")))
        if "," not in text and len(found) > 1 and not (self._is_whole or has_currency):
            found = {float(text)}
        return {round(one / 100, 15) if is_scaled else one for one in found if not math.isnan(one)}

    def _dates(self, text: str) -> set[float]:
        found: set[float] = set()
        with suppress(ValueError):
            if re.match(r"\d{4}-\d\d-\d\d", text):
                return {datetime.fromisoformat(text).toordinal()}
        if len(text) > 80 or not re.search(r"\d", text):
            return found
        parts = re.match(r"(\d\d?)[-./](\d\d?)[-./]", text)
        if parts and len(self._day_first) == 1 and int(parts[1 + self._day_first[0]]) > 12:  # dateutil would swap them
            if not self.is_strict:
                return found
            raise PrivacyError(f"A cell of {self.name} has a month above 12. Check that column's day_first.")
        for day_first in [False] if re.match(r"\d{4}", text) else self._day_first:
            with suppress(ValueError, ArithmeticError):
                # Read with two defaults, so that a part that is left out shows.
                days = {
                    parser.parse(text, default=datetime(n, n, n), dayfirst=day_first, ignoretz=True).toordinal()
                    for n in (1, 3)
                }
                found |= days if len(days) == 1 else set()
        for day in [date.fromordinal(int(one)) for one in found]:
            if f"{day.year:04}" not in text:  # dateutil's century depends on today's date
                found.discard(day.toordinal())
                for century in (1800, 1900, 2000):
                    with suppress(ValueError):
                        found.add(day.replace(year=century + day.year % 100).toordinal())
        return found

    def decode(self, codes: np.ndarray, random: np.random.Generator) -> pd.Series:
        ends = np.append(self._starts, [self._high + self._is_whole, np.nan])
        low, high = ends[codes], np.nextafter(ends[codes + 1], -math.inf)
        values = np.minimum(low + random.random(len(codes)) * (high - low), np.maximum(low, high))
        if self.is_date:
            return pd.Series([date.fromordinal(int(one)) if one == one else None for one in values], dtype=object)
        if self._is_whole:
            return pd.Series(np.floor(values)).astype("Int64" if self.keeps_missing else np.int64)
        short, unit = values.round(self._places), 10.0**-self._places
        short = (short + unit * (short < low) - unit * (short > np.maximum(low, high))).round(self._places)
        return pd.Series(np.where((low <= short) & (short <= high), short, values))  # a bin may be too narrow for it

    def labels(self) -> list[str]:
        return [*(str(date.fromordinal(int(one))) if self.is_date else f"{one:.4g}" for one in self._starts), "missing"]

    def spec(self) -> dict[str, Any]:
        return dict(self._given)


def column(name: str, spec: Any) -> Column:
    if isinstance(spec, Mapping) and "values" in spec:
        return Category(name, spec)
    if isinstance(spec, Mapping) and {"min", "max"} <= set(spec):
        return Number(name, spec)
    raise PrivacyError(f"The column {name} needs either values, or a min and a max.")


def flag(name: str, spec: Mapping[str, Any], key: str) -> bool:
    if (text := str(spec.get(key, False)).lower()) not in ("true", "false", "yes", "no"):
        raise PrivacyError(f"The {key} of {name} must be true or false.")
    return text in ("true", "yes")


def categorical(codes: np.ndarray, values: Iterable[Any]) -> pd.Categorical:
    """Cells as text, but for fractions. A code of −1 is an empty cell."""

    def cell(value: Any) -> Any:
        if not isinstance(value, FRACTIONS):
            return "" if value is None or value is pd.NaT or value is pd.NA else str(value)
        return "" if value != value else str(int(value)) if abs(float(value)) < 1e18 and value % 1 == 0 else value

    merged, distinct = pd.factorize(np.array([*map(cell, values), ""], object))
    return pd.Categorical.from_codes(merged[codes], pd.Index(distinct, dtype=object))


def as_cells(column: pd.Series) -> pd.Categorical:
    """Among objects, True and 1 would be taken for whichever came first, so those are converted one by one."""
    codes, values = (np.arange(len(column)), column) if column.dtype == object else pd.factorize(column)
    return categorical(codes, np.asarray(values, object))


def is_blank(text: str) -> bool:
    """Whether a cell is empty, or is how a program or a spreadsheet writes that."""
    return text.strip().casefold() in _BLANK


def spelling(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).split()).casefold()
    text = {"true": "1", "yes": "1", "false": "0", "no": "0"}.get(text, text)
    if re.fullmatch(r"-?\d([.,]\d+)?e\+0\d", text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))  # as numpy.savetxt writes it
    whole = re.fullmatch(r"(-?)0*(\d+)([.,]0{1,2})?", text)
    return whole[1] + whole[2] if whole else text
