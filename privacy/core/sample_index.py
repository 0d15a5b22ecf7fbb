"""The sample index: which sample (a record, or a user) each row of a tensor belongs to."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

Chunk = slice | Tensor  # some of a batch's examples
_CHUNK_VALUES = 1 << 19  # the values handled at once, so that a chunk's temporaries stay in cache


class SampleIndex:
    """The sample of each of `size` rows, where all `count` samples have equally many: side by side, or interleaved."""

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

    def quick_squared_norms(self, products: Any) -> Tensor | None:
        """Where a subclass knows a quicker way to the ghost norms of these products."""
        return None

    def total(self, rows: Tensor) -> Tensor:
        """[size, ...] -> [count, ...], the sum of each example's rows."""
        return rows if self.size == self.count else self.take(rows, slice(None)).sum(1)


class ListedSampleIndex(SampleIndex):
    """Given row by row, such as the graph of each node. A row marked -1 has none, and is left out."""

    def __init__(self, count: int, index: Tensor) -> None:
        super().__init__(count, len(index))
        self.index = index.cpu()
        self.complete, self.is_even = bool((index >= 0).all()), False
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

    def total(self, rows: Tensor) -> Tensor:
        sums = rows.new_zeros(self.count + 1, *rows.shape[1:])
        return sums.index_add_(0, self._slots.to(rows.device), rows)[:-1]


@dataclass(frozen=True)
class SampleAxis:
    """The sample index of a tensor's slices along `dim`. With `dim` None, the whole tensor is one row."""

    dim: int | None
    samples: SampleIndex

    def lead(self, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(0) if self.dim is None else tensor.movedim(self.dim, 0)

    def take(self, tensor: Tensor, chunk: Chunk) -> Tensor:
        return self.samples.take(self.lead(tensor), chunk)

    def same(self, other: "SampleAxis") -> bool:
        return self.dim == other.dim and torch.equal(self.samples.index, other.samples.index)

    def along(self, per_row: Tensor, ndim: int) -> Tensor:
        """One value per row, shaped to broadcast against a tensor with `ndim` dimensions."""
        return per_row.view([-1 if dim == self.dim else 1 for dim in range(ndim)])

    def spread(self, per_example: Tensor, ndim: int) -> Tensor:
        """The value of each row's sample, shaped as in `along`; zero for a row that has none."""
        padded = torch.cat([per_example, per_example.new_zeros(1)])
        return self.along(padded[self.samples.index], ndim)
