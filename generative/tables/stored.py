"""A generator of rows as tensors and plain values, and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from generative.columns import Number
from generative.schema import TableSchema
from generative.tables.bins import Bins
from generative.tables.fields import Field
from generative.tables.follows import StepFunction
from generative.tables.layout import GAP, VALUE, Layout
from generative.tables.mixture import Mixture
from generative.tables.rules import Rules
from generative.tables.sampling import RowGenerator
from generative.tables.survey import stated_field


def parts_of(model: RowGenerator) -> tuple[dict[str, Tensor], dict[str, Any]]:
    layout, arrays = model.layout, {"weights": model.mixture.weights, "chances": model.mixture.chances}
    header = {
        "fields": [[one.name, one.kind, one.spec, one.per_unit, one.zone] for one in layout.fields.values()],
        "bins": [[*variable, bins.to_dict()] for variable, bins in layout.bins.items()],
        "functions": {name: [one.edges.tolist(), one.values.tolist()] for name, one in layout.functions.items()},
        "rules": layout.rules.texts,
        "notes": model.notes,
    }
    return {name: torch.from_numpy(one) for name, one in (arrays | {"shares": model.shares}).items()}, header


def generator(schema: TableSchema, tensors: dict[str, Tensor], header: dict[str, Any]) -> RowGenerator:
    bins = {(name, part): Bins.from_dict(own) for name, part, own in header["bins"]}
    rules = Rules(header["rules"], list(schema.stated))
    layout = Layout(
        {own[0]: Field(*own) for own in header["fields"]},
        rules.without_gaps([name for name in rules.derived if (name, GAP) not in bins]),
        bins,
        {name: StepFunction(*map(np.array, own)) for name, own in header["functions"].items()},
    )
    weights, chances, shares = (tensors[name].numpy() for name in ("weights", "chances", "shares"))
    return _generator(schema, layout, weights, chances, shares, header["notes"])


def migrated(schema: TableSchema, tensors: dict[str, Tensor]) -> RowGenerator:
    """From format 1, where each component is in one cell of a class and a group, and each bin is one interval."""
    weights, cells = tensors["weights"].numpy(), tensors["cells"].numpy()
    others = np.split(tensors["chances"].numpy(), tensors["widths"].cumsum(0)[:-1].tolist(), 1)
    chances = {one.name: own for one, own in zip(schema.others, others, strict=True)}
    for name, codes in zip((schema.label, schema.group), np.divmod(cells, schema.groups), strict=True):
        if name:
            chances[name] = np.eye(schema.columns[name].size, dtype=np.float32)[codes]
    layout = Layout({name: stated_field(name, spec) for name, spec in schema.stated.items()}, Rules([], []))
    for name, column in schema.columns.items():
        field, edges = layout.fields[name], np.arange(float(column.size))
        if isinstance(column, Number):
            edges = np.append(field.first_tick(column.starts).clip(*field.bounds), field.bounds[1] + 1)
        counts = (weights @ chances[name]).astype(float) + 1e-12
        layout.bins[name, VALUE] = Bins(edges, counts, np.arange(column.size), 0.0, False, column.keeps_missing)
    shares = np.zeros([schema.columns[name].size if name else 1 for name in (schema.label, schema.group)])
    np.add.at(shares, np.divmod(cells, schema.groups), weights)
    return _generator(schema, layout, weights, np.hstack([chances[name] for name in schema.columns]), shares, [])


def _generator(
    schema: TableSchema, layout: Layout, weights: np.ndarray, chances: np.ndarray, shares: np.ndarray, notes: list[str]
) -> RowGenerator:
    widths = np.array([one.width for one in layout.bins.values()], int)
    found = RowGenerator(layout, Mixture(weights, chances, widths), schema.label, schema.group, shares, notes)
    if chances.shape != (len(weights), widths.sum()) or shares.shape != found.cell_shape:
        raise ValueError("its tensors don't match its columns")
    return found
