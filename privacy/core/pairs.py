"""Ghost norms for many small examples with unequal numbers of rows, such as molecules."""

import warnings
from functools import cached_property

import torch
from torch import Tensor

from privacy.core.factors import Outer, Product, precise
from privacy.core.sample_index import ListedSampleIndex, SampleIndex

_FEW_PAIRS = 48  # for each row, up to which a sparse product beats padding examples to one size


class RaggedSampleIndex(ListedSampleIndex):
    """On the CPU, its norms come from one sparse product over the pairs of rows that share a sample."""

    def __init__(self, count: int, index: Tensor) -> None:
        super().__init__(count, index)
        self._pairs: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    @classmethod
    def joining(cls, samples: SampleIndex, groups: Tensor) -> "RaggedSampleIndex":
        """The same rows, indexed by the group of each example. Groups are numbered from 0, in order."""
        return cls(int(groups[-1]) + 1, groups[samples.index].where(samples.index >= 0, -1))

    def sums_over_pairs(self, products: list[Product]) -> Tensor | None:
        outers = [one for one in products if isinstance(one, Outer) and one.left.ndim == 2 and one.rows.dim == 0]
        if len(outers) < len(products) or outers[0].left.device.type != "cpu":
            return None
        if any(one.samples is not self for one in outers) or self.pair_count > _FEW_PAIRS * self.size:
            return None
        pattern, sample, terms = self.pairs(len(outers))
        for parts in ([precise(one.left) for one in outers], [precise(one.right) for one in outers]):
            rows = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
            terms = terms * torch.sparse.sampled_addmm(pattern.to(rows.dtype), rows, rows.T, beta=0).values()
        return torch.stack([torch.bincount(sample, part, self.count) for part in (terms, terms.abs())]).double()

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
