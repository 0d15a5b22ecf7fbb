"""The sample index: which sample (a record, or a user) each row of a tensor belongs to."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privacy.core.devices import chunk_values

Chunk = slice | Tensor  # some of a batch's examples
_HOST = torch.device("cpu")


class SampleIndex:
    """The sample of each of `size` rows, where all `count` samples have equally many: side by side, or interleaved."""

    is_even = True

    def __init__(self, count: int, size: int, *, interleaved: bool = False) -> None:
        self.count, self.size, self._interleaved = count, size, interleaved
        self._indices: dict[torch.device, Tensor] = {}

    @property
    def complete(self) -> bool:
        """Whether every row has a sample."""
        return True

    @property
    def index(self) -> Tensor:
        return self.index_on(_HOST)

    def index_on(self, device: torch.device) -> Tensor:
        if device not in self._indices:
            self._indices[device] = self._new_index(device)
        return self._indices[device]

    def _new_index(self, device: torch.device) -> Tensor:
        return self.spread(torch.arange(self.count, device=device))

    def spread(self, per_sample: Tensor) -> Tensor:
        """[count] -> [size], the value of each row's sample."""
        if (each := self.size // self.count) == 1:
            return per_sample
        return per_sample.repeat(each) if self._interleaved else per_sample[:, None].expand(-1, each).flatten()

    def chunks(self, values_per_row: int, device: torch.device) -> list[Chunk]:
        step = max(2, chunk_values(device) * self.count // max(1, values_per_row * self.size))
        return [slice(start, start + step) for start in range(0, self.count, step)]

    def take(self, rows: Tensor, chunk: Chunk) -> Tensor:
        """[size, ...] -> [examples in the chunk, rows of each, ...], padded with zeros."""
        each = self.size // self.count
        if self._interleaved:
            return rows.unflatten(0, (each, self.count)).transpose(0, 1)[chunk]
        return rows.unflatten(0, (self.count, each))[chunk]

    def sums_over_pairs(self, products: Any) -> Tensor | None:
        """Where a subclass knows a quicker way to the ghost norms of these products, and to the size of their terms."""
        return None

    def total(self, rows: Tensor) -> Tensor:
        """[size, ...] -> [count, ...], the sum of each example's rows."""
        return rows if self.size == self.count else self.take(rows, slice(None)).sum(1)


class ListedSampleIndex(SampleIndex):
    """Given row by row, such as the graph of each node. A row marked -1 has none, and is left out."""

    is_even = False

    def __init__(self, count: int, index: Tensor) -> None:
        super().__init__(count, len(index))
        self._indices[index.device] = index
        self._tables: dict[tuple[int, torch.device], tuple[Chunk, Tensor, Tensor]] = {}

    @cached_property
    def complete(self) -> bool:
        return bool((self.index >= 0).all())

    def _new_index(self, device: torch.device) -> Tensor:
        return next(iter(self._indices.values())).to(device)

    def spread(self, per_sample: Tensor) -> Tensor:
        """A row with no sample gets zero."""
        return F.pad(per_sample, (1, 0)).index_select(0, self.index_on(per_sample.device) + 1)

    @cached_property
    def _slots(self) -> Tensor:
        return self.index.remainder(self.count + 1)

    @cached_property
    def _sizes(self) -> Tensor:
        return torch.bincount(self._slots, minlength=self.count + 1)[:-1]

    @cached_property
    def _buckets(self) -> list[Tensor]:
        """Examples of similar size together, so that padding at most doubles the rows."""
        sizes, order = self._sizes.sort()
        scale = sizes.clamp(min=8).float().log2().mul(1.5).ceil()
        return list(order.split(scale.unique_consecutive(return_counts=True)[1].tolist()))

    def chunks(self, values_per_row: int, device: torch.device) -> list[Chunk]:
        found: list[Chunk] = []
        for bucket in self._buckets:
            step = max(2, 2 * chunk_values(device) // max(1, values_per_row * int(self._sizes[bucket[-1]])))
            found.extend(bucket.split(step) if step < len(bucket) else [bucket])
        return found

    @cached_property
    def _order(self) -> Tensor:
        return self._slots.argsort(stable=True)

    def take(self, rows: Tensor, chunk: Chunk) -> Tensor:
        if (key := (id(chunk), rows.device)) not in self._tables:
            sizes, starts = self._sizes[chunk], (self._sizes.cumsum(0) - self._sizes)[chunk]
            offsets = torch.arange(int(sizes.max()))
            table = self._order[(starts[:, None] + offsets).clamp(max=self.size - 1)]
            padding = (offsets >= sizes[:, None]).flatten().nonzero()[:, 0]
            self._tables[key] = chunk, table.to(rows.device), padding.to(rows.device)
        _, table, padding = self._tables[key]
        taken = rows.index_select(0, table.flatten()).index_fill_(0, padding, 0)
        return taken.view(*table.shape, *rows.shape[1:])

    def total(self, rows: Tensor) -> Tensor:
        sums = rows.new_zeros(self.count + 1, *rows.shape[1:])
        return sums.index_add_(0, self.index_on(rows.device) + 1, rows)[1:]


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
        return per_row.reshape([-1 if dim == self.dim else 1 for dim in range(ndim)])

    def spread(self, per_example: Tensor, ndim: int) -> Tensor:
        """The value of each row's sample, shaped as in `along`; zero for a row that has none."""
        return self.along(self.samples.spread(per_example), ndim)
