"""Refusals that come before any budget is spent. They read the rows without noise, and are for their owner alone."""

import warnings

import numpy as np
import pandas as pd

from generative import discovery
from generative.columns import as_cells, is_blank
from generative.schema import TableSchema, require_columns
from generative.tables import specs
from generative.tables.fields import Field
from generative.tables.layout import Layout
from generative.tables.rules import Follows, Order, Rules
from generative.tables.survey import MOST_GROUPS, Survey
from privacy.counts import Counter
from privacy.errors import PrivacyError

PRIVATE_REFERENCE = "The reference set is the private data itself. It gets no noise, so it must be public."
_MOST_ROWS = 5000  # that are looked at, where the schema doesn't say how to read them
_MOST_BROKEN = 0.2


def review(table: pd.DataFrame, reference: pd.DataFrame | None, schema: TableSchema, rules: Rules) -> None:
    require_columns(table, names := [name for name, spec in schema.stated.items() if specs.kind_of(spec) != "id"])
    if reference is not None:
        schema.of(reference)
        require_columns(reference, names := [name for name in names if name != schema.label])
        if len(table) == len(reference) and all(_are_alike(table[one], reference[one]) for one in names):
            raise PrivacyError(PRIVATE_REFERENCE)
        schema.encode(reference, partial=True)
    if table.empty or (reference is not None and reference.empty):
        raise PrivacyError("There are no records.")
    some = table.iloc[np.sort(np.random.default_rng(0).permutation(len(table))[:_MOST_ROWS])]
    for name, spec in schema.stated.items():
        if name in schema.columns:  # read as the fit will read it, so that an ambiguous cell is refused here
            if np.isnan(Field(name, str(specs.kind_of(spec)), spec).read(table[name])).all():
                warnings.warn(f"No cell of {name} fits the schema. (This warning is not private.)", stacklevel=4)
        elif specs.kind_of(spec) not in ("id", "category") and name != schema.group:
            _require_one_reading(name, some[name], spec)
    if schema.group and schema.group not in schema.columns and some[schema.group].nunique() > 4 * MOST_GROUPS:
        raise PrivacyError(
            f"group={schema.group} has over {4 * MOST_GROUPS} different values. Name a column of a few groups, such "
            "as bands of that one."
        )
    if rules.all:
        _require_obeyed(some, schema, rules)


def _are_alike(cells: pd.Series, others: pd.Series) -> bool:
    return np.array_equal(np.asarray(as_cells(cells), str), np.asarray(as_cells(others), str))


def _require_one_reading(name: str, cells: pd.Series, spec: discovery.Spec) -> None:
    """Raises where a cell has two readings, and neither the schema nor the other cells say which is meant."""
    cells = pd.Series(as_cells(cells))
    types = discovery.ColumnCounts(name, cells, Counter.exact(), 1).votes().types
    if (kind := specs.kind_of(spec) or max(types, key=types.__getitem__)) == "category":
        return
    distinct, is_date = pd.Series(cells.cat.categories), kind in specs.DATES
    stated = {key: spec[key] for key in ("decimal", "day_first", "integer") if key in spec}
    reader = discovery.reader_of(name, is_date, discovery.settled(name, distinct, is_date) | stated, is_strict=True)
    if np.isnan(reader.values(distinct)).all() and (odd := [one for one in distinct if not is_blank(str(one))]):
        raise PrivacyError(f"The cells of {name} can't be read as a {kind}, such as {str(odd[0])!r}. Check its type.")


def _require_obeyed(table: pd.DataFrame, schema: TableSchema, rules: Rules) -> None:
    stated = {name: schema.stated[name] for rule in rules.all for name in rule.columns}
    shares = dict.fromkeys(stated, 1 / len(stated))
    layout = Layout(Survey(table, stated, rules, Counter.exact(), shares, len(table), {}).fields, rules)
    ticks = {name: one.read(table[name]) for name, one in layout.fields.items()}
    for rule in rules.all:
        for name in rule.columns:
            if layout.fields[name].strays(table[name], ticks[name])[0] > (~np.isnan(ticks[name])).sum():
                kind = layout.fields[name].kind
                raise PrivacyError(
                    f"The rule {rule.text!r} can't be met: {name} must be a {kind}, and most of its cells aren't."
                )
        if not (count := (is_whole := layout.has_all(rule, ticks)).sum()):
            continue
        if not isinstance(rule, Follows):
            broken = layout.broken(rule, ticks).sum()
        elif rule.cuts:
            broken = (layout.stated_function(rule)(ticks[rule.source]) != ticks[rule.target])[is_whole].sum()
        else:
            pairs = pd.DataFrame({name: ticks[name] for name in rule.columns}).value_counts()
            broken = count - pairs.groupby(level=0).max().sum()
        if broken > _MOST_BROKEN * count:
            raise PrivacyError(
                f"The rule {rule.text!r} can't be met: {broken / count:.0%} of the real rows break it, and "
                f"{_MOST_BROKEN:.0%} is the limit. Check its direction"
                + (
                    ", and whether it needs <= for <."
                    if isinstance(rule, Order) and rule.is_strict
                    else " and columns."
                )
            )
