"""What kind of column each one is, from the schema and from noisy counts: its type, precision, zone and categories."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from generative.columns import MOST_LISTED, Number, as_cells, spelling
from generative.discovery import CODE, ColumnCounts, Spec, Votes
from generative.tables import specs
from generative.tables.feasibility import stated_places, which_are_dates
from generative.tables.fields import Field, times_of
from generative.tables.rules import Follows, Rules, Sum
from generative.times import DAY, stated_zone
from privacy.counts import Counter

MOST_CLASSES, MOST_GROUPS = 200, 50  # that are learned
_OTHER = "other"
_FORMAT, _SIZE, _PERCENT, _DISTINCT, _VALUES = 0.06, 0.03, 0.01, 0.03, 0.45  # of a column's share
_CLEAR = 3.5  # deviations above 0, for a count to be believed
_MANY_PLACES, _MOST_DIGITS, _DIGITS_OF_MANY = 7, 14, 10
_LIKE_AN_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key|mrn|ssn)$|^id[\W_])|[a-z](Id|ID)$")


class Survey:
    """Each column has `share` of the counter's budget, of which this takes about half. `rows` is a noisy count.

    `notes` and `unique`, the whole numbers that no two rows seem to share, follow from the noisy counts too.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        stated: Mapping[str, Spec],
        rules: Rules,
        counter: Counter,
        shares: Mapping[str, float],
        rows: float,
        most_values: Mapping[str, int],
    ) -> None:
        self._table, self._stated, self._rules, self._counter = table, dict(stated), rules, counter
        self._shares, self._rows, self._most_values = shares, rows, most_values
        self._in_rules = {name for rule in rules.all for name in rule.columns}
        self._in_sums = {name for rule in rules.sums for name in rule.columns}
        self._most_places: dict[str, int] = {}
        self.notes: list[str] = []
        self.unique: set[str] = set()
        for rule in (rule for rule in rules.all if isinstance(rule, Follows) and rule.bands):
            self._stated[rule.target] = {"values": list({spelling(one): one for one in rule.bands}.values())}
            self._stated[rule.target] |= stated[rule.target]
        voted = {name: self._voted(name) for name in rules.quantities}
        leads = {name: own.types["date"] - own.types["number"] for name, (_, own) in voted.items() if own}
        dates = which_are_dates(rules.all, stated, leads) or set()
        found = {name: self._field(name, *own, "date" if name in dates else "number") for name, own in voted.items()}
        self.fields = {name: found.get(name) or self._field(name, *self._voted(name)) for name in stated}
        self._align_sums()

    def _voted(self, name: str) -> tuple[ColumnCounts | None, Votes | None]:
        """Nothing is counted that the schema states."""
        spec = self._stated[name]
        if "values" in spec or "bins" in spec or specs.kind_of(spec) == "id":
            return None, None
        counts = ColumnCounts(name, pd.Series(as_cells(self._table[name])), self._counter, self._shares[name])
        return counts, None if specs.is_whole(spec) or specs.kind_of(spec) == "category" else counts.votes()

    def _field(self, name: str, counts: ColumnCounts | None, votes: Votes | None, needed: str | None = None) -> Field:
        spec = self._stated[name]
        kind = specs.kind_of(spec) or needed
        if counts is None:
            return stated_field(name, spec)
        if kind is None and votes:
            kind = max(votes.types, key=votes.types.__getitem__)
            is_whole = kind == "number" and "integer" in votes.spec(kind)
            if is_whole and (_LIKE_AN_ID.search(name) or _has_codes(counts)):
                kind = "category"
            elif is_whole and self._is_unique(name, counts):
                self.unique.add(name)
        if kind == "category":
            return self._category(name, counts, spec)
        if votes and kind == "number":
            spec = {"decimal": votes.spec(kind)["decimal"]} | spec
            spec = {"percent": True} | spec if "max" not in spec and _has_percentages(counts) else spec
        elif votes:
            spec = {"day_first": bool(votes.counts["day first"] > votes.counts["month first"])} | spec
        return self._number(name, counts, spec) if kind == "number" else self._date(name, counts, spec)

    def _is_unique(self, name: str, counts: ColumnCounts) -> bool:
        return self._may_be_an_id(name) and self._distinct_share(counts) > 0.95

    def _distinct_share(self, counts: ColumnCounts) -> float:
        """The most different cells for each row that the noise allows, or 0 if they don't stand out of it."""
        distinct, error = counts.distinct(_DISTINCT)
        return (distinct + 1.5 * error) / self._rows if distinct > max(5 * error, 50) else 0.0

    def _may_be_an_id(self, name: str) -> bool:
        return "type" not in self._stated[name] and name not in self._in_rules and name not in self._most_values

    def _category(self, name: str, counts: ColumnCounts, spec: Spec) -> Field:
        noisy, _ = counts.frequent(_VALUES, least=0, most=self._most_values.get(name, MOST_LISTED) - 1)
        if sum(noisy.values()) < self._rows / 2 and self._may_be_an_id(name):
            share, is_bare = self._distinct_share(counts), sum(noisy.values()) < self._rows / 10
            if share > (0.25 if is_bare else 0.95) or _LIKE_AN_ID.search(name):
                if share <= 0.95:
                    self.notes.append(
                        f"{name} looks like an id, and may repeat. If it names people with several rows, give it as "
                        "their id: otherwise ε protects only single rows."
                    )
                return Field(name, "id", {})
        values: list[str | bool] = [*sorted(noisy, key=spelling)]
        if values == ["False", "True"]:
            values = [False, True]
        other = next((one for one in noisy if spelling(one) == _OTHER), _OTHER)
        return Field(name, "category", spec | {"values": [*dict.fromkeys([*values, other])], "other": other})

    def _number(self, name: str, counts: ColumnCounts, spec: Spec) -> Field:
        reader, ends = specs.reader(name, spec | {"type": "number"}), specs.bounds(name, spec)
        assert isinstance(reader, Number)
        places, read = stated_places(name, spec), list[np.ndarray]()

        def values(cells: pd.Series) -> np.ndarray:
            read.extend([] if read else [np.nan_to_num(reader.values(cells), posinf=0, neginf=0)])
            return read[0]

        if ends[0] is not None and ends[1] is not None:
            digits = int(_digits(np.abs([ends[0], ends[1]]).max()))
        else:
            sizes, error = counts.histogram(lambda cells: (_digits(values(cells)) + 31).clip(0, 47), 48, _SIZE)
            digits = int(max(np.flatnonzero(sizes[1:] > (_CLEAR + 0.5) * error), default=36)) - 30
        self._most_places[name] = most = max(0, _MOST_DIGITS - digits)
        if places is None:
            noisy, error = counts.histogram(lambda cells: _places(values(cells)), _MANY_PLACES + 1, _FORMAT)
            usual = reader.places if specs.is_whole(spec) else int(noisy.argmax())
            places = int(max(np.flatnonzero(noisy > _CLEAR * error), default=usual))
            places = max(places, _DIGITS_OF_MANY - digits) if places == _MANY_PLACES else places
            while specs.is_whole(spec) and (reader.bounds[1] - reader.bounds[0]) * 10**places < 1:
                places += 1
        return Field(name, "number", spec, 10 ** min(places, most))

    def _date(self, name: str, counts: ColumnCounts, spec: Spec) -> Field:
        stated = spec.get("type", "timestamp" if "zone" in spec else None)
        if stated == "date" or name in self._in_sums:
            return Field(name, "date", spec)

        def precision(cells: pd.Series) -> np.ndarray:
            seconds = np.nan_to_num(times_of(cells)[1])
            return (seconds > 0).astype(int) + (seconds % 60 > 0)

        def quarter_hours(cells: pd.Series) -> np.ndarray:
            return np.nan_to_num(times_of(cells)[2] // 15 + 57).astype(int)

        (_, minutes, seconds), error = counts.histogram(precision, 3, _FORMAT)
        if not stated and max(minutes, seconds) < _CLEAR * error:
            return Field(name, "date", spec)
        if "zone" in spec:
            zone: int | None = stated_zone(name, spec["zone"])
        else:
            zones, noise = counts.histogram(quarter_hours, 114, _FORMAT)
            zone = 15 * (int(zones[1:].argmax()) - 56) if zones[1:].max() > (_CLEAR + 1) * noise else None
        return Field(name, "timestamp", spec, DAY if seconds > _CLEAR * error else DAY // 60, zone)

    def _align_sums(self) -> None:
        """A total gets all the places of its parts. Where its own are stated, or too many, the parts lose theirs."""
        sums = [(name, rule) for name, rule in self._rules.derived.items() if isinstance(rule, Sum)]
        limits = {name: self._most_places.get(name, _MOST_DIGITS) for name in self._in_sums}
        for name, rule in reversed(sums):
            stated = 0 if self.fields[name].kind == "date" else stated_places(name, self._stated[name])
            least = min(math.inf if stated is None else stated, *(limits[one] for one in rule.columns))
            limits |= dict.fromkeys(rule.columns, int(least))
        for name, limit in limits.items():
            self.fields[name] = replace(self.fields[name], per_unit=min(self.fields[name].per_unit, 10**limit))
        for name, rule in sums:
            constant = 10 ** max(0, -int(rule.constant.normalize().as_tuple().exponent))
            finest = max(constant, *(self.fields[one].per_unit for one in rule.columns))
            if self.fields[name].kind == "number":
                self.fields[name] = replace(self.fields[name], per_unit=finest)


def stated_field(name: str, spec: Spec) -> Field:
    """Of an id, a list of values or stated bins. A number gets enough places for a tick in each bin."""
    kind = str(specs.kind_of(spec))
    if kind == "timestamp":
        return Field(name, kind, spec, DAY, stated_zone(name, spec["zone"]) if "zone" in spec else None)
    if kind != "number":
        return Field(name, kind, spec)
    reader = specs.reader(name, spec)
    assert isinstance(reader, Number)
    most = max(0, _MOST_DIGITS - int(_digits(np.abs(reader.bounds).max())))
    for places in range(min(reader.places, most), most + 1):
        field = Field(name, kind, spec, 10**places)
        if (np.diff([*field.first_tick(reader.starts), field.bounds[1] + 1]) > 0).all():
            break
    return field


def _has_codes(counts: ColumnCounts) -> bool:
    """Whether some whole numbers start with a zero."""
    noisy, error = counts.histogram(
        lambda cells: np.array([bool(CODE.fullmatch(str(one).strip())) for one in cells.tolist()], int), 2, _FORMAT
    )
    return bool(noisy[1] > _CLEAR * error)


def _has_percentages(counts: ColumnCounts) -> bool:
    noisy, error = counts.histogram(
        lambda cells: np.array(["%" in str(one) for one in cells.tolist()], int), 2, _PERCENT
    )
    return bool(noisy[1] > _CLEAR * error)


def _digits(values: np.ndarray) -> np.ndarray:
    """Before the point: 2 for 45, and −1 for 0.03."""
    return np.floor(np.log10(np.abs(values) + 1e-40)).astype(int) + 1


def _places(values: np.ndarray) -> np.ndarray:
    found = np.full(len(values), _MANY_PLACES)
    for places in reversed(range(_MANY_PLACES)):
        found[values.clip(-1e18, 1e18).round(places) == values] = places
    return found
