"""How a table's columns map to the model's variables and back.

A column has a variable for its value, which for a timestamp is its day. It may have others for its time of day, its
weekday, and its gap to the columns that a rule puts before it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from generative.tables.bins import Bins
from generative.tables.feasibility import cuts_of
from generative.tables.fields import Field
from generative.tables.follows import StepFunction
from generative.tables.rules import Follows, Order, Rule, Rules, Sum

Ticks = Mapping[str, np.ndarray]  # of each column
Variable = tuple[str, str]  # a column, and a part of it
VALUE, TIME, WEEKDAY, GAP = "value", "time", "weekday", "gap"


@dataclass(frozen=True)
class Layout:
    fields: dict[str, Field]
    rules: Rules
    bins: dict[Variable, Bins] = field(default_factory=dict)
    functions: dict[str, StepFunction] = field(default_factory=dict)

    def place(self, variable: Variable) -> int:
        return list(self.bins).index(variable)

    def per_value(self, name: str) -> int:
        """The column's ticks in one of its value's."""
        return self.fields[name].per_unit if self.fields[name].kind == "timestamp" else 1

    def part(self, ticks: Ticks, variable: Variable) -> np.ndarray:
        name, part = variable
        if part == GAP:
            return ticks[name] - self._earliest(name, ticks)
        value, time = np.divmod(ticks[name], self.per_value(name))
        return time if part == TIME else value % 7 if part == WEEKDAY else value

    def joined(self, parts: Mapping[Variable, np.ndarray], name: str) -> np.ndarray:
        """A column from its own variables, before any rule."""
        value = parts[name, VALUE]
        if (name, WEEKDAY) in parts:  # the nearest such day, unless the day is one that many rows share
            bins = self.bins[name, VALUE]
            moved = value + (parts[name, WEEKDAY] - value + 3) % 7 - 3
            moved += 7 * (moved < bins.range[0]) - 7 * (moved > bins.range[1])
            is_wide = np.append(np.diff(bins.edges), 1)[bins.intervals(value)] > 1
            value = np.where(is_wide & (bins.range[0] <= moved) & (moved <= bins.range[1]), moved, value)
        return value * self.per_value(name) + parts.get((name, TIME), 0)

    def completed(self, ticks: Ticks, parts: Mapping[Variable, np.ndarray]) -> dict[str, np.ndarray]:
        """With the computed columns. One that was drawn empty, or whose inputs are empty, stays as drawn."""
        found = dict(ticks)
        for name, rule in self.rules.derived.items():
            if isinstance(rule, Follows):
                computed = self.functions[name](found[rule.source])
            elif isinstance(rule, Sum):
                computed = self._total(name, rule, found)
            else:
                computed = self._earliest(name, found) + parts[name, GAP]
            lacks_input = np.isnan(found[rule.source] if isinstance(rule, Follows) else computed)
            found[name] = np.where(lacks_input | np.isnan(found[name]), found[name], computed)
        return found

    def stated_function(self, rule: Follows) -> StepFunction:
        cuts = self.fields[rule.source].first_tick(np.array(cuts_of(rule)))
        bands = self.fields[rule.target].read(pd.Series(rule.bands))
        return StepFunction(np.array([cuts[0] - 1, *cuts, cuts[-1] + 1]), bands)

    def broken(self, rule: Order | Sum, ticks: Ticks) -> np.ndarray:
        """For each row. One with an empty cell in the rule breaks nothing."""
        if isinstance(rule, Order):
            high, low = self.fields[rule.high], self.fields[rule.low]
            return ticks[rule.high] < high.converted(ticks[rule.low], low, is_strict=rule.is_strict)
        name = max(rule.columns, key=lambda name: self.fields[name].per_unit)
        return np.abs(ticks[name] - self._total(name, rule, ticks)) > 0

    def has_all(self, rule: Rule, ticks: Ticks) -> np.ndarray:
        return np.logical_and.reduce([~np.isnan(ticks[name]) for name in rule.columns])

    def _earliest(self, name: str, ticks: Ticks) -> np.ndarray:
        before = self.rules.derived[name]
        assert isinstance(before, dict)
        own = self.fields[name]
        return np.fmax.reduce([own.converted(ticks[low], self.fields[low], is_strict=it) for low, it in before.items()])

    def _total(self, name: str, rule: Sum, ticks: Ticks) -> np.ndarray:
        own = self.fields[name]
        rest = sum(
            sign * own.converted(ticks[one], self.fields[one]) for one, sign in rule.signs.items() if one != name
        )
        return -rule.signs[name] * (np.asarray(rest) + float(rule.constant * own.per_unit))
