"""Labelled records, whether tensors or graphs, behind one interface."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, default_collate

if TYPE_CHECKING:
    from attacks.graph import FeatureSchema
    from generative import TableSchema
    from privarena.data.encoding import RawTable


@dataclass(frozen=True, eq=False)
class Records(Dataset[Any]):
    """`features` is a tensor [n, ...] or a list of PyG graphs. A batch is (inputs, labels)."""

    features: Tensor | list[Any]
    labels: Tensor
    groups: Tensor | None = None  # for fairness, and never a model's input

    @property
    def tensor(self) -> Tensor:
        assert isinstance(self.features, Tensor)
        return self.features

    @property
    def shape(self) -> tuple[int | None, ...]:
        if isinstance(self.features, Tensor):
            return tuple(self.features.shape[1:])
        return None, self.features[0].x.shape[1]

    @property
    def are_graphs(self) -> bool:
        return not isinstance(self.features, Tensor)

    def compact(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The features as they are stored, and what turns some rows of that into a model's input."""
        return self.tensor, lambda rows: rows

    def relabelled(self, labels: Tensor) -> "Records":
        return replace(self, labels=labels)

    def pieces(self) -> Iterator[tuple[torch.Size, Iterable[Tensor]]]:
        """For hashing: each tensor's shape, and its rows some at a time."""
        own = self.features
        parts = [own] if isinstance(own, Tensor) else [one for graph in own for one in (graph.x, graph.edge_index)]
        parts += [] if isinstance(own, Tensor) else [one.edge_attr for one in own if one.edge_attr is not None]
        return ((one.shape, [one]) for one in parts)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        return self.features[index], self.labels[index]

    def take(self, indices: Iterable[int]) -> "Records":
        chosen = list(indices)
        rows, own = torch.as_tensor(chosen, dtype=torch.int64), self.features
        features = own.index_select(0, rows) if isinstance(own, Tensor) else [own[i] for i in chosen]
        return Records(features, self.labels[rows], None if self.groups is None else self.groups[rows])

    def __getitems__(self, indices: Iterable[int]) -> "Records":
        """Lets a DataLoader fetch a whole batch with one indexing."""
        return self.take(indices)

    def joined(self, other: "Records") -> "Records":
        parts: Any = (self.features, other.features)
        features = torch.cat(parts) if isinstance(self.features, Tensor) else parts[0] + parts[1]
        groups = None if self.groups is None or other.groups is None else torch.cat([self.groups, other.groups])
        return Records(features, torch.cat([self.labels, other.labels]), groups)

    def batch(self) -> tuple[Any, Tensor]:
        return _collate(self)

    def loader(self, batch_size: int, *, shuffle: bool = False) -> DataLoader[Any]:
        return DataLoader(self, batch_size, shuffle, collate_fn=_collate)

    @torch.no_grad()
    def logits(self, model: nn.Module, device: torch.device) -> Tensor:
        return torch.cat([apply_model(model.eval(), batch, device)[0].cpu() for batch in self.loader(512)])


def _collate(records: Any) -> tuple[Any, Tensor]:
    if not isinstance(records, Records):
        features, labels = zip(*records, strict=True)
        stacked = default_collate(list(features)) if isinstance(features[0], Tensor) else list(features)
        records = Records(stacked, torch.stack(labels))
    if not records.are_graphs:
        return records.tensor, records.labels
    from torch_geometric.data import Batch

    return Batch.from_data_list(records.features), records.labels


def apply_model(model: nn.Module, batch: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """The batch's logits and labels. A model of graphs is called as model(x, edge_index, batch), and is also given
    `edge_attr=` where its edges have features."""
    inputs, labels = batch
    arguments = [inputs] if isinstance(inputs, Tensor) else [inputs.x, inputs.edge_index, inputs.batch]
    edges = {} if (edge_attr := getattr(inputs, "edge_attr", None)) is None else {"edge_attr": edge_attr.to(device)}
    return model(*(argument.to(device) for argument in arguments), **edges), labels.to(device)


@dataclass(frozen=True)
class Source:
    """A data set before it is split. `test` is its publisher's test set, if it has one.

    Graphs may have a `schema`, and molecules the `elements` that its field "element" stands for.
    Rows have a `table` schema, and images a range of `pixels`. `notes` go into results.
    """

    task: ClassVar[str] = "classification"  # where data.task names none
    records: Records
    classes: int
    test: Records | None = None
    schema: "FeatureSchema | None" = None
    table: "TableSchema | None" = None
    pixels: tuple[float, float] = (0.0, 1.0)
    elements: Sequence[str] = ()
    notes: Sequence[str] = ()
    unprotected: str = ""  # why no guarantee can be given for this data, if none can
    advice: str = ""  # for when there are too few records
    is_own: bool = False  # a user's, so none of it can stand in for public data
    uncovered: Sequence[str] = ()  # what was read off the data without noise, and shapes a release
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of each "class" and "group"
    encoding: Mapping[str, Any] | None = None  # how a table's rows became features
    is_biased: bool = False  # by data.bias
    caveats: Sequence[str] = ()  # for the reader of a privacy report
    raw: "RawTable | None" = None  # the cells of a table whose schema each release learns for itself
    calibrates: bool = False  # whether a classifier's probabilities are to be calibrated
    target: tuple[float, float] | None = None  # in a regression, the centre and the scale of the labels

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        if described := [one for one in (self.uncovered, self.names, self.encoding) if one]:
            digest.update(repr((described, self.classes)).encode())
        for records in filter(None, (self.records, self.test)):
            plain = [(one.shape, [one]) for one in (records.labels, records.groups) if one is not None]
            for shape, parts in (*records.pieces(), *plain):
                digest.update(repr(shape).encode())
                for part in parts:
                    digest.update(part.contiguous().numpy().data)
        digest.update(self.raw.unencoded if self.raw else b"")
        return digest.hexdigest()


def skipped(path: Path, lines: list[int], cause: str) -> list[str]:
    """A note on the rows that were left out. It gives their places, and none of their contents."""
    if not lines:
        return []
    some = ", ".join(map(str, sorted(lines)[:5])) + (", …" if len(lines) > 5 else "")
    return [f"Left out of {path.name}: {len(lines):,} of its rows, with {cause} (line {some})."]
