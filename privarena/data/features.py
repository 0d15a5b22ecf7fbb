"""How a table's cells become a model's input. Each cell is kept as one number, and is spread out a batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from generative.columns import Category, Column, Number, column
from privacy.errors import require_choice
from privarena.data.records import Records
from privarena.errors import UsageError

MOST_COLUMNS, MOST_FEATURES = 500, 20_000
_MISSING = -2.0


class Encoding:
    """From what encoding.json holds.

    A category is one-hot, and all zeros if it is missing or unknown. A number is one feature from −1 to 1, or 0 if it
    is missing. If it has knots, that feature rises evenly from knot to knot, and each knot adds one that is 1 there and
    falls to 0 at its neighbours. With `encoding` "bins", every column is one-hot, with a place for missing cells.
    """

    def __init__(self, spec: Mapping[str, Any]) -> None:
        require_choice("data.encoding", spec["encoding"], ["scaled", "bins"])
        if len(spec["columns"]) > MOST_COLUMNS:
            raise UsageError(
                f"There are {len(spec['columns'])} columns, and the limit is {MOST_COLUMNS}. Use data.drop."
            )
        self.columns = {str(name): column(str(name), own) for name, own in spec["columns"].items()}
        self.label, self._has_bins = self.columns[spec["label"]], spec["encoding"] == "bins"
        self.inputs = [one for one in self.columns.values() if one is not self.label]
        self.spec = dict(spec) | {"columns": {name: one.spec() for name, one in self.columns.items()}}
        parts = [(place, *part) for place, one in enumerate(self.inputs) for part in self._parts(one)]
        if not 0 < len(parts) <= MOST_FEATURES:
            raise UsageError(
                f"The columns beside the label give {len(parts):,} features, and 1 to {MOST_FEATURES:,} work."
            )
        places, self._peaks, self._slopes, self._offsets = torch.tensor(parts).T
        self._places, self._is_linear, self.width = places.long(), self._slopes != 0, len(parts)

    def _parts(self, one: Column) -> list[tuple[float, float, float]]:
        """Each feature's peak; or its slope and offset."""
        if self._has_bins or not isinstance(one, Number):
            return [(code, 0.0, 0.0) for code in range(one.size - (not self._has_bins))]
        if not (count := len(one.knots)):
            return [(0.0, 1.0, 0.0)]
        peaks = [*(range(count) if count > 2 else ()), *[_MISSING] * one.keeps_missing]
        return [(0.0, 2 / (count - 1), -1.0), *((peak, 0.0, 0.0) for peak in peaks)]

    @property
    def is_category(self) -> list[bool]:
        return [isinstance(one, Category) for one in self.inputs]

    @property
    def target(self) -> tuple[float, float] | None:
        """The centre and the scale of a numeric label."""
        if not isinstance(self.label, Number):
            return None
        points = self.label.knots if len(self.label.knots) else np.linspace(*self.label.bounds, 9)
        return float(points.mean()), float(points.std())

    def compact(self, table: pd.DataFrame) -> Tensor:
        found = np.empty((len(table), len(self.inputs)), np.float32)
        for place, one in enumerate(self.inputs):
            cells = table[one.name]
            if self._has_bins or not isinstance(one, Number):
                found[:, place] = one.encode(cells)
            elif len(one.knots):
                found[:, place] = np.nan_to_num(
                    np.interp(one.values(cells), one.knots, range(len(one.knots))), nan=_MISSING
                )
            else:
                found[:, place] = one.scaled(cells)
        return torch.from_numpy(found)

    def expand(self, compact: Tensor) -> Tensor:
        parts = self._places, self._peaks, self._slopes, self._offsets, self._is_linear
        places, peaks, slopes, offsets, is_linear = (one.to(compact.device) for one in parts)
        values = compact.index_select(-1, places)
        linear = (values * slopes + offsets).where(values != _MISSING, 0)
        return linear.where(is_linear, (1 - (values - peaks).abs()).clamp(min=0))

    def strays(self, table: pd.DataFrame) -> list[str]:
        """Notes on the cells that aren't read as they stand. Their counts carry no noise."""
        counts = {one.name: one.strays(table[one.name]) for one in self.inputs}
        effects = (
            "unreadable or not among the schema's values, which count as missing",
            "outside their bounds, which count as the nearer one",
        )
        listed = (", ".join(f"{own[kind]:,} of {name}" for name, own in counts.items() if own[kind]) for kind in (0, 1))
        remedies = "", " To keep them, state the column's min and max in data.schema."
        notes = zip(effects, listed, remedies, strict=True)
        return [f"Cells that are {effect}: {some}.{remedy}" for effect, some, remedy in notes if some]


class TableRecords(Records):
    """Some `rows` of a table, whose `cells` all such records share."""

    encoding: Encoding
    cells: Tensor
    rows: Tensor

    def __init__(self, encoding: Encoding, cells: Tensor, rows: Tensor, labels: Tensor, groups: Tensor | None) -> None:
        vars(self).update(encoding=encoding, cells=cells, rows=rows, labels=labels, groups=groups)

    @property
    def features(self) -> Tensor:
        return self.encoding.expand(self.cells[self.rows])

    @property
    def tensor(self) -> Tensor:
        return self.features

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (self.encoding.width,)

    @property
    def are_graphs(self) -> bool:
        return False

    def compact(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return self.cells[self.rows], self.encoding.expand

    def relabelled(self, labels: Tensor) -> "TableRecords":
        return TableRecords(self.encoding, self.cells, self.rows, labels, self.groups)

    def pieces(self) -> Iterator[tuple[torch.Size, Iterable[Tensor]]]:
        parts = (self.encoding.expand(self.cells[rows]) for rows in self.rows.split(1 + 2**17 // self.encoding.width))
        yield torch.Size([len(self), self.encoding.width]), parts

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        return self.encoding.expand(self.cells[self.rows[index]]), self.labels[index]

    def take(self, indices: Iterable[int]) -> "TableRecords":
        own = torch.as_tensor(list(indices), dtype=torch.int64)
        groups = None if self.groups is None else self.groups[own]
        return TableRecords(self.encoding, self.cells, self.rows[own], self.labels[own], groups)

    def joined(self, other: Records) -> Records:
        if not isinstance(other, TableRecords) or other.cells is not self.cells:
            return super().joined(other)
        rows, labels = torch.cat([self.rows, other.rows]), torch.cat([self.labels, other.labels])
        groups = None if self.groups is None or other.groups is None else torch.cat([self.groups, other.groups])
        return TableRecords(self.encoding, self.cells, rows, labels, groups)
