"""A column once its type is known. Its cells are whole numbers of ticks, so that rules hold exactly.

A tick is a category's place in its list, a unit of a number's last digit, a day, a minute or a second. NaN is empty.
"""

import math
from dataclasses import dataclass
from datetime import date, timedelta, timezone
from functools import cached_property

import numpy as np
import pandas as pd

from generative.columns import Category, Column, Number, as_cells, flag, is_blank
from generative.discovery import Spec
from generative.tables import specs
from generative.times import DAY, split_time

MOST_TICKS = 2.0**52
_EPOCH, _LAST_DAY = date(1970, 1, 1).toordinal(), date.max.toordinal() - 1


@dataclass(frozen=True)
class Field:
    """`spec` says how its cells are spelled, and any stated bounds. `per_unit` ticks make 1, or a day. A timestamp's
    ticks are local to its `zone`, in minutes from UTC."""

    name: str
    kind: str  # "category", "number", "date", "timestamp" or "id"
    spec: Spec
    per_unit: int = 1
    zone: int | None = None

    @cached_property
    def reader(self) -> Column:
        return specs.reader(self.name, self.spec | {"type": self.kind})

    @property
    def keeps_missing(self) -> bool | None:
        """None where the schema doesn't say."""
        return flag(self.name, self.spec, "missing") if "missing" in self.spec else None

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The least and the most ticks that the schema allows."""
        if self.kind == "category":
            return 0.0, self.reader.size - 2.0
        low, high = specs.bounds(self.name, self.spec)
        if self.kind == "number":
            least = -MOST_TICKS if low is None else float(self.first_tick(low))
            return least, max(least, MOST_TICKS if high is None else -float(self.first_tick(-high)))
        return (low or 2.0) * self.per_unit, ((high or _LAST_DAY) + 1.0) * self.per_unit - 1

    def first_tick(self, values: np.ndarray | float) -> np.ndarray:
        """The first that isn't below each value."""
        ticks = np.round(np.multiply(values, float(self.per_unit)))
        return ticks + (ticks / float(self.per_unit) < values)

    def read(self, cells: pd.Series) -> np.ndarray:
        """Each cell by itself. Bounds aren't applied."""
        if not isinstance(reader := self.reader, Number):
            codes = reader.encode(cells)
            return np.where(codes < reader.size - 1, codes, np.nan)
        if self.kind == "number":
            return np.round(reader.values(cells).clip(-MOST_TICKS, MOST_TICKS) * float(self.per_unit))
        coded = as_cells(cells)
        days, seconds, zones = times_of(pd.Series(coded.categories))
        ticks = reader.values(days) * self.per_unit
        if self.kind == "timestamp":
            shifts = 0 if self.zone is None else np.nan_to_num(60 * (self.zone - zones))
            ticks += (np.nan_to_num(seconds) + shifts) // (DAY // self.per_unit)
        return ticks[coded.codes]

    def strays(self, cells: pd.Series, ticks: np.ndarray) -> tuple[int, int]:
        """How many cells hold something that isn't read, and how many are outside the bounds."""
        counts = pd.Series(as_cells(cells[np.isnan(ticks)])).value_counts()
        unread = sum(count for cell, count in counts.items() if not is_blank(str(cell)))
        return int(unread), int(((ticks < self.bounds[0]) | (ticks > self.bounds[1])).sum())

    def converted(self, ticks: np.ndarray, source: "Field", *, is_strict: bool = False) -> np.ndarray:
        """The first of its own ticks that isn't before each of `source`'s, or that is after it."""
        common = math.gcd(self.per_unit, source.per_unit)
        if self.zone is not None and source.zone is not None:
            ticks = ticks + (self.zone - source.zone) * (source.per_unit // 1440)
        scaled, divisor = ticks * float(self.per_unit // common), float(source.per_unit // common)
        return scaled // divisor + 1 if is_strict else -(-scaled // divisor)

    def written(self, ticks: np.ndarray, *, may_be_empty: bool) -> pd.Series:
        if self.kind == "category":
            own = Category(self.name, {"values": self.spec["values"], "missing": may_be_empty})
            return own.decode(np.nan_to_num(ticks, nan=own.size - 1).astype(int), np.random.default_rng(0))
        if self.kind == "number" and self.per_unit > 1:
            return pd.Series(ticks / float(self.per_unit) + 0.0)
        if self.kind == "number":
            return pd.Series(ticks).astype("Int64" if may_be_empty else np.int64)
        seconds = pd.Series((ticks - _EPOCH * self.per_unit) * (DAY // self.per_unit)).astype("Int64")
        moments = pd.Series(seconds.to_numpy(np.int64, na_value=np.iinfo(np.int64).min).view("datetime64[s]"))
        if self.kind == "date":
            return pd.Series(moments.to_numpy().astype("datetime64[D]").astype(object), dtype=object)
        return moments if self.zone is None else moments.dt.tz_localize(timezone(timedelta(minutes=self.zone)))


def times_of(cells: pd.Series) -> tuple[pd.Series, np.ndarray, np.ndarray]:
    """Each cell's date as text, its seconds since midnight and its minutes from UTC, with NaN for those it lacks."""
    days, seconds, zones = list(zip(*(split_time(str(one).strip()) for one in cells.tolist()), strict=True)) or [()] * 3
    return pd.Series(days, dtype="category"), np.array(seconds, float), np.array(zones, float)
