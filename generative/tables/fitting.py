"""From a private table to a generator of rows. The rows reach it only through the aggregator's noisy releases."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from generative import balance, discovery
from generative.columns import Number
from generative.schema import TableSchema
from generative.tables import fairness, follows, marginals, orders, specs
from generative.tables.bins import Binning, Bins
from generative.tables.fields import Field
from generative.tables.layout import GAP, TIME, VALUE, WEEKDAY, Layout, Ticks, Variable
from generative.tables.mixture import Mixture
from generative.tables.rules import Follows, Rules
from generative.tables.sampling import RowGenerator
from generative.tables.survey import MOST_CLASSES, MOST_GROUPS, Survey
from privacy.teachers import Aggregator

_COUNT, _FUNCTIONS = 0.01, 0.1  # shares of the budget: for the number of rows, and at most for learned rules
_TIME, _WEEKDAY, _ORDERS = 0.6, 0.1, 0.3  # of a column's share
_ROWS_PER_TEACHER = 2


@dataclass(frozen=True)
class Settings:
    has_teachers: bool
    teachers: int | None
    fairness: str
    components: int | None
    seed: int


def needs_thresholds(schema: TableSchema) -> bool:
    """Frequent values are found with a part of δ. A whole schema does without."""
    return any(not specs.is_whole(spec) and specs.kind_of(spec) != "id" for spec in schema.stated.values())


def fitted(
    table: pd.DataFrame,
    ids: Sequence[Any] | np.ndarray | None,
    reference: pd.DataFrame | None,
    schema: TableSchema,
    rules: Rules,
    aggregator: Aggregator,
    settings: Settings,
) -> RowGenerator:
    """Each person is counted by one row, so that a neighbour adds or removes one row. Only teachers read them all."""
    chosen = aggregator.representatives(len(table), ids)
    whole, table = table, table if ids is None else table.iloc[chosen]
    learner = _Learner(table, schema, rules, aggregator)
    layout, ticks, is_kept = learner.layout, learner.ticks, learner.is_kept
    codes = _codes(layout, ticks)
    roles = [layout.place((name, VALUE)) if name else None for name in (schema.label, schema.group)]
    is_seen = _seen(layout, codes, roles, None if ids is None else np.asarray(ids, object)[chosen][is_kept], aggregator)
    teachers = None
    if settings.has_teachers:
        count = settings.teachers or int(np.clip(learner.rows / _ROWS_PER_TEACHER, 1, 10**6))
        every, is_kept = (ticks, is_kept) if ids is None else _read(layout, whole, schema)
        shards = aggregator.shards(int(is_kept.sum()), count, None if ids is None else np.asarray(ids, object)[is_kept])
        teachers = marginals.Teachers(codes if ids is None else _codes(layout, every), shards)
    del ticks, learner.ticks
    inputs = rules.sources(schema.label) if schema.label else set()
    mixture = marginals.fitted(
        codes,
        list(layout.bins.values()),
        aggregator,
        favoured={place for place, (name, _) in enumerate(layout.bins) if name in inputs},
        teachers=teachers,
        components=settings.components and settings.components * schema.classes * schema.groups,
        seed=settings.seed,
    )
    generator = RowGenerator(layout, mixture, schema.label, schema.group, np.ones((1, 1)), learner.notes)
    sizes = generator.cell_chances.T @ generator.mixture.weights
    sizes = (sizes * (is_seen if (sizes * is_seen).any() else 1)).reshape(generator.cell_shape)
    generator = replace(generator, shares=balance.cell_shares(sizes, settings.fairness, even_classes=False))
    if settings.fairness == "decouple" and roles[0] is not None and roles[1] is not None:
        mixture = fairness.decoupled(mixture, roles[0], roles[1], generator.shares, settings.seed)
        generator = replace(generator, mixture=mixture)
    return generator if reference is None else replace(generator, mixture=_matched(generator, reference))


class _Learner:
    """Learns the layout. Its `ticks` are those of the rows that have a class and a group, which `is_kept` marks."""

    def __init__(self, table: pd.DataFrame, schema: TableSchema, rules: Rules, aggregator: Aggregator) -> None:
        self._schema, self._counter = schema, aggregator.counter
        self.rows = max(float(self._counter.noisy([len(table)], _COUNT)[0]), 1.0)
        clarity = self.rows / max(aggregator.noise_multiplier, 0.3)
        self._most_bins, self._has_delta = int(np.clip(clarity**0.5 / 2.5, 6, 32)), needs_thresholds(schema)
        weights = {name: 2 if name in (schema.label, schema.group) else 1 for name in schema.stated}
        total = sum(weights.values()) + sum(isinstance(one, dict) for one in rules.derived.values())
        self._share = float(np.clip(12 * total**0.25 / clarity**0.5, 0.12, 0.5)) / total
        self._shares = {name: self._share * weight for name, weight in weights.items()}
        limits = {schema.label: MOST_CLASSES, schema.group: MOST_GROUPS}
        stated = schema.stated | {name: {"type": "category"} | schema.stated[name] for name in [schema.group] if name}
        most_values = {name: limit for name, limit in limits.items() if name}
        survey = Survey(table, stated, rules, self._counter, self._shares, self.rows, most_values)
        self.layout, self.notes, self._unlearned = Layout(survey.fields, rules), survey.notes, list[str]()
        self.ticks, self.is_kept = _read(self.layout, table, schema)
        for name in list(self.ticks):
            self._add_column(name, is_unique=name in survey.unique)
        if not self.layout.bins:  # every column is an id, and a model needs a variable
            name = next(name for name, spec in schema.stated.items() if specs.kind_of(spec) != "id")
            self.layout.fields[name] = Field(name, "category", {"values": ["other"], "other": "other"})
            self.ticks[name] = np.zeros(int(self.is_kept.sum()))
            self._add_column(name, is_unique=False)
        if pairs := orders.candidates(self.layout, {schema.label, schema.group}):
            rules = self._with_orders(pairs, min(_ORDERS * self._share * len(pairs), aggregator.left / 10))
        gaps = sum(isinstance(one, dict) for one in rules.derived.values())
        self._gap_share = min(self._share, aggregator.left / 3 / max(gaps, 1))
        learned = [one for one in rules.derived.values() if isinstance(one, Follows) and not one.cuts]
        for name, rule in rules.derived.items():
            if isinstance(rule, Follows):
                most = min(_FUNCTIONS, aggregator.left / 2) / max(len(learned), 1)
                self._add_function(rule, min(3 * self._share, most))
            elif isinstance(rule, dict):
                self._add_gap(name)
        for name, rule in self.layout.rules.derived.items():
            if not (isinstance(rule, Follows) and name in (schema.label, schema.group)):
                self._leave_to_its_rule(name)
        self._add_notes()

    def _binning(self, variable: Variable, part: float = 1.0) -> Binning:
        keeps_missing = self.layout.fields[variable[0]].keeps_missing if variable[1] == VALUE else False
        share = part * (self._gap_share if variable[1] == GAP else self._shares[variable[0]])
        return Binning(self.layout.part(self.ticks, variable), self._counter, share, keeps_missing, self._most_bins)

    def _add_column(self, name: str, *, is_unique: bool) -> None:
        field, binning, bins = self.layout.fields[name], self._binning((name, VALUE)), self.layout.bins
        if field.kind == "category":
            is_role, values = name in (self._schema.label, self._schema.group), field.spec["values"]
            pooled = None if "values" in self._schema.stated[name] or "other" not in field.spec else field.spec["other"]
            binning = replace(binning, keeps_missing=False) if is_role else binning
            bins[name, VALUE] = binning.categories(len(values), pooled=pooled and values.index(pooled), is_role=is_role)
            return
        low, high = np.floor_divide(field.bounds, self.layout.per_value(name))
        if "bins" in field.spec:
            assert isinstance(field.reader, Number)
            starts = field.first_tick(field.reader.starts) if field.kind == "number" else field.reader.starts
            bins[name, VALUE] = binning.stated(np.unique([*starts.clip(low, high), high + 1]))
        else:
            is_number = field.kind == "number"
            usual = (0, 100 * field.per_unit) if is_number else tuple(discovery.DATE_EDGES[[20, 22]])
            grid = discovery.WHOLE_EDGES if is_number else discovery.DATE_EDGES
            bins[name, VALUE] = self._learned(name, binning, grid, (low, high), usual, specs.is_whole(field.spec))
        least, most = bins[name, VALUE].range
        if is_unique and (most - least < 2 * self.rows or most > 1e14):  # a serial number, or a very long one
            self.layout.fields[name] = replace(field, kind="id", spec={})
            del bins[name, VALUE], self.ticks[name]
        if field.kind == "timestamp":
            grid, day = np.linspace(0, field.per_unit, 13), (0, field.per_unit - 1)
            bins[name, TIME] = self._learned(name, self._binning((name, TIME), _TIME), grid, day, day, True)
        if field.kind != "number":
            days = self._binning((name, WEEKDAY), _WEEKDAY / 0.3).categories(7)
            if np.ptp(counts := days.counts[:-1]) > 5 * (days.error**2 + counts.mean()) ** 0.5 + 0.1 * counts.mean():
                bins[name, WEEKDAY] = days

    def _with_orders(self, pairs: list[tuple[str, str]], share: float) -> Rules:
        texts = orders.found(self.layout, self.ticks, pairs, self._counter, share)
        self.notes += [
            f"{text} holds in all or nearly all real rows, so every synthetic row obeys it." for text in texts
        ]
        self.layout = replace(self.layout, rules=Rules([*self.layout.rules.texts, *texts], list(self.layout.fields)))
        return self.layout.rules

    def _leave_to_its_rule(self, name: str) -> None:
        """The model then sees only whether the column is empty."""
        bins = self.layout.bins
        bins.pop((name, WEEKDAY), None)
        bins |= {variable: bins[variable].collapsed() for variable in ((name, VALUE), (name, TIME)) if variable in bins}

    def _add_gap(self, name: str) -> None:
        field, before = self.layout.fields[name], self.layout.rules.derived[name]
        assert isinstance(before, dict)
        lows = [self.layout.fields[one] for one in before]
        most = max(field.bounds[1] - min(field.converted(np.array(one.bounds[0]), one) for one in lows), 0)
        least, greatest = self.layout.bins[name, VALUE].range
        usual = (0, (greatest - least + 1) * self.layout.per_value(name) // 10)
        binning = self._binning((name, GAP))
        binning = replace(binning, ticks=np.where(binning.ticks < 0, np.nan, binning.ticks))
        self.layout.bins[name, GAP] = self._learned(name, binning, discovery.WHOLE_EDGES, (0, most), usual, False)
        if orders.is_better_by_value(self.layout, name, before):
            del self.layout.bins[name, GAP]
            self.layout = replace(self.layout, rules=self.layout.rules.without_gaps([name]))

    def _learned(
        self, name: str, binning: Binning, grid: np.ndarray, bounds: Any, usual: Any, is_bounded: bool
    ) -> Bins:
        """Where nothing stands out of the noise, the ticks are spread over the `usual` range."""
        (low, high), has_tails = bounds, grid is discovery.WHOLE_EDGES
        grid = np.unique([low, low + 1, high, high + 1, *grid[(low < grid) & (grid < high)]])
        grid = grid if is_bounded else grid[(grid >= discovery.WHOLE_EDGES[0]) & (grid <= discovery.WHOLE_EDGES[-1])]
        binning = replace(binning, ticks=binning.ticks.clip(low, high))
        if found := binning.learned(
            grid, bounds if is_bounded else None, has_delta=self._has_delta, has_tails=has_tails
        ):
            return found
        first = max(low, min(usual[0], high - usual[1] + usual[0]))
        edges = np.unique(np.ceil(np.linspace(first, min(high, first + usual[1] - usual[0]) + 1, 5)))
        found = binning.stated(edges)
        self._unlearned += [name] * bool(found.counts[-1] < 0.9 * self.rows)
        return found

    def _add_function(self, rule: Follows, share: float) -> None:
        if rule.cuts:
            self.layout.functions[rule.target] = self.layout.stated_function(rule)
            return
        source, target = self.layout.bins[rule.source, VALUE], self.layout.bins[rule.target, VALUE]
        is_ordered = self.layout.fields[rule.source].kind != "category"
        edges = source.edges * self.layout.per_value(rule.source)
        values = self.layout.part(self.ticks, (rule.target, VALUE))
        found, hits = follows.learned(self.ticks[rule.source], edges, is_ordered, values, target, self._counter, share)
        if target.draws_empty and not is_ordered:  # a source with many rows and no value goes with empty cells
            is_bare = hits < np.minimum(3 * self._counter.deviation(share), source.counts[:-1] / 10)
            found = replace(found, values=np.where(is_bare, np.nan, found.values))
        self.layout.functions[rule.target] = replace(found, values=found.values * self.layout.per_value(rule.target))
        expected = min(source.counts[:-1].sum(), target.counts[:-1].sum())
        if hits.sum() < 0.8 * expected:
            self.notes.append(
                f"The function that was learned for {rule.text!r} fits only about {max(hits.sum() / expected, 0):.0%} "
                "of the rows. State it with cut(...), or leave the rule out."
            )

    def _add_notes(self) -> None:
        ids = [name for name, one in self.layout.fields.items() if one.kind == "id"]
        if found := [name for name in ids if specs.kind_of(self._schema.stated[name]) != "id"]:
            self.notes.append(f"No value is frequent in {', '.join(found)}, so the rows get fresh ids there.")
        for name, field in self.layout.fields.items():
            if "other" in field.spec and "values" not in self._schema.stated[name]:
                counts = self.layout.bins[name, VALUE].counts[:-1]
                share = counts[field.spec["values"].index(field.spec["other"])] / counts.sum()
                if share > 0.05 and field.spec["values"][-1] == field.spec["other"]:
                    self.notes.append(
                        f"In about {share:.0%} of the rows, {name} has a value that is too rare to be named, and is "
                        f"written as {field.spec['other']!r}. If its values are public, list them in a schema."
                        + " Otherwise drop it; or, if it names people, give it as their id."
                        * bool(share > 0.5)
                    )
        if self._unlearned:
            self.notes.append(
                f"There are too few rows at this ε to learn the values of {', '.join(dict.fromkeys(self._unlearned))}, "
                "so the output says little there. State their values, or a min and a max, in a schema."
            )


def _read(layout: Layout, table: pd.DataFrame, schema: TableSchema) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The ticks of the rows that have a class and a group, and which rows those are."""
    ticks = {name: one.read(table[name]) for name, one in layout.fields.items() if one.kind != "id"}
    is_kept = np.ones(len(table), bool)
    for name in (schema.label, schema.group):
        if name and layout.fields[name].kind == "category":
            is_kept &= ~np.isnan(ticks[name])
    return ticks if is_kept.all() else {name: own[is_kept] for name, own in ticks.items()}, is_kept


def _codes(layout: Layout, ticks: Ticks) -> np.ndarray:
    rows = [bins.encode(layout.part(ticks, variable)) for variable, bins in layout.bins.items()]
    return np.stack(rows) if rows else np.zeros((0, 0), np.int16)


def _seen(layout: Layout, codes: np.ndarray, roles: list[int | None], ids: Any, aggregator: Aggregator) -> Any:
    """For each pair of a class and a group, whether its count stands out of the noise. A warning names the others."""
    variables = [list(layout.bins)[one] for one in roles if one is not None]
    if roles[1] is None or any(layout.fields[name].kind != "category" for name, _ in variables):
        return 1
    shape = [layout.bins[one].width for one in variables]
    cells = np.ravel_multi_index([codes[one] for one in roles if one is not None], shape)
    is_seen = balance.counted(aggregator, aggregator.shards(len(cells), None, ids), cells, int(np.prod(shape)))[1]

    def described(variable: Variable, code: int) -> str:
        bins = layout.bins[variable]
        value = np.where(bins.codes == code, bins.counts, -1).argmax()
        return f"{variable[0]}={layout.fields[variable[0]].spec['values'][value]}"

    lost = zip(*np.unravel_index(np.flatnonzero(~is_seen), shape), strict=True)
    names = [" with ".join(map(described, variables, cell)) for cell in lost]
    if names:
        warnings.warn(balance.lost(names, bool(is_seen.any())), stacklevel=4)
    return is_seen


def _matched(generator: RowGenerator, reference: pd.DataFrame) -> Mixture:
    """With the weights that best explain a public table, which needs no label."""
    layout, mixture = generator.layout, generator.mixture
    names = [name for name in dict(list(layout.bins)) if name != generator.label and name not in layout.rules.derived]
    ticks, logs = {name: layout.fields[name].read(reference[name]) for name in names}, torch.zeros(())
    for (variable, bins), chances in zip(layout.bins.items(), mixture.parts, strict=True):
        if variable[0] in names:
            logs = logs + torch.from_numpy(np.log(chances + 1e-4).T[bins.encode(layout.part(ticks, variable))])
    weights = torch.from_numpy(mixture.weights)
    found = balance.matched(weights, torch.zeros(len(weights), dtype=torch.int64), torch.ones(1), logs)
    return replace(mixture, weights=found.numpy())
