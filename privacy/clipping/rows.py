"""Rows and their owners: which example each slice of a tensor belongs to."""

import warnings
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

Chunk = slice | Tensor  # some of a batch's examples
_CHUNK_VALUES = 1 << 19  # the values handled at once, so that a chunk's temporaries stay in cache


class Owners:
    """The owner of each of `size` rows, where every example has equally many: side by side, or interleaved."""

    complete = is_even = True

    def __init__(self, count: int, size: int, *, interleaved: bool = False) -> None:
        self.count, self.size, self._interleaved = count, size, interleaved

    @cached_property
    def index(self) -> Tensor:
        rows = torch.arange(self.size)
        return rows % self.count if self._interleaved else rows // max(1, self.size // self.count)

    def chunks(self, values_per_row: int) -> list[Chunk]:
        step = max(2, _CHUNK_VALUES * self.count // max(1, values_per_row * self.size))
        return [slice(start, start + step) for start in range(0, self.count, step)]

    def take(self, rows: Tensor, chunk: Chunk) -> Tensor:
        """[size, ...] -> [examples in the chunk, rows of each, ...], padded with zeros."""
        each = self.size // self.count
        if self._interleaved:
            return rows.unflatten(0, (each, self.count)).transpose(0, 1)[chunk]
        return rows.unflatten(0, (self.count, each))[chunk]

    def joined(self, groups: Tensor) -> "Owners":
        """The same rows, owned by the group of each example. Groups are numbered from 0, in order."""
        return ListedOwners(int(groups[-1]) + 1, groups[self.index].where(self.index >= 0, -1))

    def total(self, rows: Tensor) -> Tensor:
        """[size, ...] -> [count, ...], the sum of each example's rows."""
        return rows if self.size == self.count else self.take(rows, slice(None)).sum(1)


class ListedOwners(Owners):
    """Owners given row by row, such as the graph of each node. A row marked -1 has none, and is left out."""

    def __init__(self, count: int, index: Tensor) -> None:
        super().__init__(count, len(index))
        self.index = index.cpu()
        self.complete, self.is_even = bool((index >= 0).all()), False
        self._pairs: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._slots = self.index.remainder(count + 1)
        self._tables: dict[int, tuple[Chunk, Tensor, Tensor]] = {}

    @cached_property
    def _sizes(self) -> Tensor:
        return torch.bincount(self._slots, minlength=self.count + 1)[:-1]

    @cached_property
    def _buckets(self) -> list[Tensor]:
        """Examples of similar size together, so that padding at most doubles the rows."""
        sizes, order = self._sizes.sort()
        scale = sizes.clamp(min=8).float().log2().mul(1.5).ceil()
        return list(order.split(scale.unique_consecutive(return_counts=True)[1].tolist()))

    def chunks(self, values_per_row: int) -> list[Chunk]:
        found: list[Chunk] = []
        for bucket in self._buckets:
            step = max(2, 2 * _CHUNK_VALUES // max(1, values_per_row * int(self._sizes[bucket[-1]])))
            found.extend(bucket.split(step) if step < len(bucket) else [bucket])
        return found

    @cached_property
    def _order(self) -> Tensor:
        return self._slots.argsort(stable=True)

    def take(self, rows: Tensor, chunk: Chunk) -> Tensor:
        if id(chunk) not in self._tables:
            sizes, starts = self._sizes[chunk], (self._sizes.cumsum(0) - self._sizes)[chunk]
            offsets = torch.arange(int(sizes.max()))
            table = self._order[(starts[:, None] + offsets).clamp(max=self.size - 1)]
            self._tables[id(chunk)] = (chunk, table, (offsets >= sizes[:, None]).flatten().nonzero()[:, 0])
        _, table, padding = self._tables[id(chunk)]
        taken = rows.index_select(0, table.flatten().to(rows.device)).index_fill_(0, padding.to(rows.device), 0)
        return taken.view(*table.shape, *rows.shape[1:])

    @cached_property
    def pair_count(self) -> int:
        return int((self._sizes * (self._sizes + 1)).sum()) // 2

    def pairs(self, copies: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """The pairs of rows r ≥ s that share an owner, among `copies` of all the rows, one after another.

        Returns them as a sparse matrix of zeros; each pair's owner; and its weight, which is 2 unless r = s.
        """
        if copies not in self._pairs:
            self._pairs[copies] = (self if copies == 1 else ListedOwners(self.count, self.index.repeat(copies)))._pair()
        return self._pairs[copies]

    def _pair(self) -> tuple[Tensor, Tensor, Tensor]:
        first = torch.cat([self._sizes.new_zeros(1), self._sizes.cumsum(0)])[self._slots]
        place = torch.empty_like(self._order).index_copy_(0, self._order, torch.arange(self.size))
        lengths = (place - first + 1) * (self.index >= 0)
        starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        row = torch.repeat_interleave(lengths)
        column = self._order.index_select(0, torch.arange(len(row)) + (first - starts[:-1]).index_select(0, row))
        with warnings.catch_warnings(action="ignore"):  # torch calls this layout beta
            pattern = torch.sparse_csr_tensor(starts, column, torch.zeros(len(row)), (self.size, self.size))
        return pattern, self.index.index_select(0, row), (row != column).double() + 1

    def total(self, rows: Tensor) -> Tensor:
        sums = rows.new_zeros(self.count + 1, *rows.shape[1:])
        return sums.index_add_(0, self._slots.to(rows.device), rows)[:-1]


@dataclass(frozen=True)
class Rows:
    """The owners of a tensor's slices along `dim`. With `dim` None, the whole tensor is one row."""

    dim: int | None
    owners: Owners

    def same(self, other: "Rows") -> bool:
        return self.dim == other.dim and torch.equal(self.owners.index, other.owners.index)

    def lead(self, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(0) if self.dim is None else tensor.movedim(self.dim, 0)

    def take(self, tensor: Tensor, chunk: Chunk) -> Tensor:
        return self.owners.take(self.lead(tensor), chunk)

    def along(self, per_row: Tensor, ndim: int) -> Tensor:
        """One value per row, shaped to broadcast against a tensor with `ndim` dimensions."""
        return per_row.view([-1 if dim == self.dim else 1 for dim in range(ndim)])

    def spread(self, per_example: Tensor, ndim: int) -> Tensor:
        """Each row's owner's value, shaped as in `along`; zero for a row with no owner."""
        padded = torch.cat([per_example, per_example.new_zeros(1)])
        return self.along(padded[self.owners.index], ndim)

    def only(self, example: int, tensor: Tensor) -> Tensor:
        return tensor.where(self.along(self.owners.index == example, tensor.ndim).to(tensor.device), 0)


@dataclass(frozen=True)
class Layout:
    """A rule that gives the owners in any batch."""

    dim: int
    pattern: str


@dataclass(eq=False)
class Examples:
    """What the loader knows of a batch: how many examples it has and, for graphs, whose nodes and edges are whose."""

    count: int
    nodes: Tensor | None = None
    edge_index: Tensor | None = None
    _owners: dict[tuple[str, int], Owners | None] = field(default_factory=dict)

    def rows(self, layout: Layout, shape: torch.Size) -> Rows | None:
        """The owners under `layout`, or None if a tensor of this shape can't have it."""
        key = (layout.pattern, shape[layout.dim])
        if key not in self._owners:
            self._owners[key] = self._build(*key)
        owners = self._owners[key]
        return None if owners is None else Rows(layout.dim, owners)

    def layouts(self, shape: torch.Size, dims: tuple[int, ...]) -> list[Layout]:
        """Every layout that the sizes allow. Which of them is true takes a probe."""
        patterns = ["blocks", "interleaved"] + ([] if self.nodes is None else ["nodes", "edges", "edges and loops"])
        return [layout for dim in dims for name in patterns if self.rows(layout := Layout(dim, name), shape)]

    def _build(self, pattern: str, size: int) -> Owners | None:
        if pattern in ("blocks", "interleaved"):
            fits = size > 0 and size % self.count == 0
            return Owners(self.count, size, interleaved=pattern == "interleaved") if fits else None
        if self.nodes is None:
            return None
        index = self.nodes
        if pattern != "nodes":
            if self.edge_index is None:
                return None
            source, target = self.edge_index
            index = (
                self.nodes[source] if pattern == "edges" else torch.cat([self.nodes[source[source != target]], index])
            )
        return ListedOwners(self.count, index) if len(index) == size else None
