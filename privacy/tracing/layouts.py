"""The ways in which a batch's examples can lie in a tensor, and ghost norms for those with unequal numbers of rows."""

import warnings
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from privacy.core.factors import Outer, Product, precise
from privacy.core.ghost_norm import CANCELLED, from_blocks
from privacy.core.sample_index import ListedSampleIndex, SampleAxis, SampleIndex

_FEW_PAIRS = 48  # for each row, up to which a sparse product beats padding examples to one size


class RaggedSampleIndex(ListedSampleIndex):
    """For many small examples of unequal size, such as molecules: their norms come from one sparse product."""

    def __init__(self, count: int, index: Tensor) -> None:
        super().__init__(count, index)
        self._pairs: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    @classmethod
    def joining(cls, samples: SampleIndex, groups: Tensor) -> "RaggedSampleIndex":
        """The same rows, indexed by the group of each example. Groups are numbered from 0, in order."""
        return cls(int(groups[-1]) + 1, groups[samples.index].where(samples.index >= 0, -1))

    def quick_squared_norms(self, products: list[Product]) -> Tensor | None:
        outers = [one for one in products if isinstance(one, Outer) and one.left.ndim == 2 and one.rows.dim == 0]
        if len(outers) < len(products) or outers[0].left.device.type != "cpu":
            return None
        if any(one.samples is not self for one in outers) or self.pair_count > _FEW_PAIRS * self.size:
            return None
        pattern, sample, terms = self.pairs(len(outers))
        for parts in ([precise(one.left) for one in outers], [precise(one.right) for one in outers]):
            rows = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
            terms = terms * torch.sparse.sampled_addmm(pattern.to(rows.dtype), rows, rows.T, beta=0).values()
        total, size = (torch.bincount(sample, part, self.count) for part in (terms, terms.abs()))
        if (cancelled := (total < CANCELLED * size).nonzero()[:, 0]).numel():
            total[cancelled] = from_blocks(products, None, cancelled)
        return total.double()

    @cached_property
    def pair_count(self) -> int:
        return int((self._sizes * (self._sizes + 1)).sum()) // 2

    def pairs(self, copies: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """The pairs of rows r ≥ s that share a sample, among `copies` of all the rows, one after another.

        Returns them as a sparse matrix of zeros; each pair's sample; and its weight, which is 2 unless r = s.
        """
        if copies not in self._pairs:
            self._pairs[copies] = (
                self if copies == 1 else RaggedSampleIndex(self.count, self.index.repeat(copies))
            )._pair()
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


def rows_of(example: int, axis: SampleAxis, tensor: Tensor) -> Tensor:
    """`tensor`, with the rows of every other example set to zero."""
    return tensor.where(axis.along(axis.samples.index == example, tensor.ndim).to(tensor.device), 0)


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
    packed: list[Tensor] = field(default_factory=list)  # for each packed sequence, the example of each of its rows
    _owners: dict[tuple[str, int], SampleIndex | None] = field(default_factory=dict)

    def rows(self, layout: Layout, shape: torch.Size) -> SampleAxis | None:
        """The owners under `layout`, or None if a tensor of this shape can't have it."""
        key = (layout.pattern, shape[layout.dim])
        if key not in self._owners:
            self._owners[key] = self._build(*key)
        owners = self._owners[key]
        return None if owners is None else SampleAxis(layout.dim, owners)

    def layouts(self, shape: torch.Size, dims: tuple[int, ...]) -> list[Layout]:
        """Every layout that the sizes allow. Which of them is true takes a probe."""
        patterns = ["blocks", "interleaved"] + ([] if self.nodes is None else ["nodes", "edges", "edges and loops"])
        patterns += [f"packed {number}" for number in range(len(self.packed))]
        return [layout for dim in dims for name in patterns if self.rows(layout := Layout(dim, name), shape)]

    def _build(self, pattern: str, size: int) -> SampleIndex | None:
        if pattern in ("blocks", "interleaved"):
            fits = size > 0 and size % self.count == 0
            return SampleIndex(self.count, size, interleaved=pattern == "interleaved") if fits else None
        if pattern.startswith("packed"):
            indices = self.packed[int(pattern.split()[1]) :][:1]
            return RaggedSampleIndex(self.count, indices[0]) if indices and len(indices[0]) == size else None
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
        return RaggedSampleIndex(self.count, index) if len(index) == size else None
