"""Labelled records, whether tensors or graphs, behind one interface."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, default_collate

if TYPE_CHECKING:
    from attacks.graph import FeatureSchema
    from generative import TableSchema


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

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        return self.features[index], self.labels[index]

    def take(self, indices: Iterable[int]) -> "Records":
        chosen = list(indices)
        rows, own = torch.as_tensor(chosen, dtype=torch.int64), self.features
        features = own.index_select(0, rows) if isinstance(own, Tensor) else [own[i] for i in chosen]
        return Records(features, self.labels[rows], None if self.groups is None else self.groups[rows])

    __getitems__ = take  # lets a DataLoader fetch a whole batch with one indexing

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
    if isinstance(records.features, Tensor):
        return records.features, records.labels
    from torch_geometric.data import Batch

    return Batch.from_data_list(records.features), records.labels


def apply_model(model: nn.Module, batch: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """The batch's logits and labels. A model of graphs is called as model(x, edge_index, batch)."""
    inputs, labels = batch
    arguments = [inputs] if isinstance(inputs, Tensor) else [inputs.x, inputs.edge_index, inputs.batch]
    return model(*(argument.to(device) for argument in arguments)), labels.to(device)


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

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        if described := [one for one in (self.uncovered, self.names, self.encoding) if one]:
            digest.update(repr((described, self.classes)).encode())
        for records in filter(None, (self.records, self.test)):
            features = records.features
            parts = [features] if isinstance(features, Tensor) else [t for g in features for t in (g.x, g.edge_index)]
            for tensor in (*parts, records.labels, *([] if records.groups is None else [records.groups])):
                digest.update(repr(tensor.shape).encode())
                digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()


def skipped(path: Path, lines: list[int], cause: str) -> list[str]:
    """A note on the rows that were left out. It gives their places, and none of their contents."""
    if not lines:
        return []
    some = ", ".join(map(str, sorted(lines)[:5])) + (", …" if len(lines) > 5 else "")
    return [f"Left out of {path.name}: {len(lines):,} of its rows, with {cause} (line {some})."]
