"""Forms in which one use of a parameter holds every example's gradient, mostly without computing it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad

from privacy.core.sample_index import Chunk, ListedSampleIndex, SampleAxis, SampleIndex

_PIECE = 1 << 16
_GROUPED = 32  # examples in one grouped convolution: a fixed number, so that its kernel is compiled once


def precise(tensor: Tensor) -> Tensor:
    """`tensor` in float32 or better."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _finite(tensor: Tensor, clean: bool) -> Tensor:
    return tensor if clean else tensor.nan_to_num(0, 0, 0)


def overflowing(squares: Tensor, dtype: torch.dtype) -> Tensor:
    """Infinity for each of the squared norms that `dtype` can't hold, which leaves its example out.

    The form in which a graph's gradient is kept depends on the other graphs' sizes, so all forms need the same limit.
    """
    return squares.masked_fill(squares > torch.finfo(torch.promote_types(dtype, torch.float32)).max, math.inf)


@dataclass
class Dense:
    """The gradients themselves: [examples, *parameter shape], in any memory order."""

    values: Tensor

    def _flat(self) -> tuple[Tensor, list[int]]:
        order = sorted(range(self.values.ndim - 1), key=lambda dim: -self.values.stride(dim + 1))
        return self.values.permute(0, *(dim + 1 for dim in order)).reshape(len(self.values), -1), order

    def squared_norms(self) -> Tensor:
        # In pieces, because one float32 sum over millions of terms comes out too small.
        flat = self._flat()[0]
        if (whole := flat.shape[1] // _PIECE * _PIECE) == 0:
            return torch.linalg.vector_norm(flat, dim=1).double().square()
        pieces = flat[:, :whole].unflatten(1, (-1, _PIECE)), flat[:, None, whole:]
        norms = torch.cat([torch.linalg.vector_norm(piece, dim=2) for piece in pieces], 1)
        return overflowing(norms.double().square().sum(1), flat.dtype)

    def add_to(self, out: Tensor, scale: Tensor, clean: bool) -> None:
        flat, order = self._flat()
        target = out.permute(order)
        if target.is_contiguous() and target.dtype == flat.dtype:
            target.view(1, -1).addmm_(scale.to(flat.dtype)[None], _finite(flat, clean))
        else:
            target.add_((scale.to(flat.dtype) @ _finite(flat, clean)).view(target.shape))


@dataclass
class Lookup:
    """Rows of an embedding table: the sample of row r has the gradient `values[r]` at the table's row `ids[r]`.

    Where a sample has an id several times, one of those rows holds their sum, and the others zeros. So do rows with no
    sample. No size then depends on the ids, which would have to be read back from a device.
    """

    samples: SampleIndex  # if it is even, each sample's rows are side by side
    ids: Tensor
    values: Tensor
    table_rows: int

    @classmethod
    def summing(cls, samples: SampleIndex, ids: Tensor, values: Tensor, table_rows: int) -> "Lookup":
        sample = samples.index_on(ids.device)
        ordered, order = (sample * table_rows + ids).sort()
        values = values if samples.is_even else values.where(sample[:, None] >= 0, 0)
        places = torch.arange(len(ids), device=ids.device)
        firsts = places.mul_(ordered != ordered.roll(1)).cummax(0).values  # of each run of equal keys
        targets = torch.empty_like(order).scatter_(0, order, order.index_select(0, firsts))
        return cls(samples, ids, values.new_zeros(values.shape).index_add_(0, targets, values), table_rows)

    def joined(self, other: "Lookup") -> "Lookup":
        count, both = self.samples.count, (self, other)
        if self.samples.is_even and other.samples.is_even:
            ids = torch.cat([one.samples.take(one.ids, slice(None)) for one in both], 1).flatten()
            values = torch.cat([one.samples.take(one.values, slice(None)) for one in both], 1).flatten(0, 1)
            return Lookup.summing(SampleIndex(count, len(ids)), ids, values, self.table_rows)
        samples = ListedSampleIndex(count, torch.cat([one.samples.index_on(one.ids.device) for one in both]))
        ids, values = torch.cat([self.ids, other.ids]), torch.cat([self.values, other.values])
        return Lookup.summing(samples, ids, values, self.table_rows)

    def squared_norms(self) -> Tensor:
        return self.samples.total(torch.linalg.vector_norm(self.values, dim=1).double().square())

    def dense(self) -> Dense:
        values = self.values.new_zeros(self.samples.count, self.table_rows, self.values.shape[1])
        rows = self.samples.index_on(self.ids.device).clamp(min=0) * self.table_rows + self.ids
        values.flatten(0, 1).index_add_(0, rows, self.values)
        return Dense(values)

    def add_to(self, out: Tensor, scale: Tensor, clean: bool) -> None:
        weights = self.samples.spread(scale.to(out.dtype))[:, None]
        out.index_add_(0, self.ids, (_finite(self.values, clean) * weights).to(out.dtype))


class Product(ABC):
    """A [p, q] gradient that is a sum of outer products, left_r ⊗ right_r, over the rows r that an example owns."""

    left: Tensor
    rows: SampleAxis
    p: int
    q: int
    terms: int  # outer products in the whole batch

    @property
    def samples(self) -> SampleIndex:
        return self.rows.samples

    def chunks(self) -> list[Chunk]:
        return self.samples.chunks((self.p + self.q) * self.terms // max(1, self.samples.size), self.left.device)

    @abstractmethod
    def blocks(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """left [examples, T, p] and right [examples, T, q]."""

    @abstractmethod
    def dense(self) -> Dense: ...

    @abstractmethod
    def add_to(self, out: Tensor, scale: Tensor, clean: bool) -> None:
        """out += Σ_i scale_i · gradient_i. Unless `clean`, rows that are scaled by zero may hold NaN."""

    def _multiplied(self, like: Tensor, groups: int = 1) -> Tensor:
        """[examples, groups, p / groups, q / groups]: the diagonal blocks of each example's leftᵀ right."""
        values = precise(like.new_empty(0)).new_empty(self.samples.count, groups, self.p // groups, self.q // groups)
        for chunk in self.chunks():
            left, right = self.blocks(chunk)
            left = left.unflatten(2, (groups, self.p // groups)).transpose(1, 2)
            right = right.unflatten(2, (groups, self.q // groups)).transpose(1, 2)
            if isinstance(chunk, slice):
                torch.matmul(left.mT, right, out=values[chunk])
            else:
                values[chunk] = left.mT @ right
        return values


class Outer(Product):
    """The weight of a linear map, from `left` [..., p] and `right` [..., q] with the same leading dimensions."""

    def __init__(self, left: Tensor, right: Tensor, rows: SampleAxis) -> None:
        self.left, self.right, self.rows = left, right, rows
        self.p, self.q, self.terms = left.shape[-1], right.shape[-1], math.prod(left.shape[:-1])

    def chunks(self) -> list[Chunk]:
        if not self.samples.is_even or self.left.element_size() < 4:
            return super().chunks()
        each = self.terms // self.samples.count  # blocks are views, so only their products take room
        return self.samples.chunks(2 * each * self.terms // max(1, self.samples.size), self.left.device)

    def blocks(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        left, right = self.rows.take(self.left, chunk), self.rows.take(self.right, chunk)
        return precise(left.flatten(1, -2)), precise(right.flatten(1, -2))

    def dense(self) -> Dense:
        return Dense(self._multiplied(self.left)[:, 0])

    def add_to(self, out: Tensor, scale: Tensor, clean: bool) -> None:
        clean = clean and self.samples.complete
        left, right = _finite(self.left, clean).to(out.dtype), _finite(self.right, clean).to(out.dtype)
        weights = self.rows.spread(scale.to(out.dtype), left.ndim)
        left, right = (left * weights, right) if self.p <= self.q else (left, right * weights)
        out.addmm_(left.reshape(-1, self.p).T, right.reshape(-1, self.q))


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution, one entry per spatial dimension."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class Patches(Product):
    """The weight of a convolution: `left` [N, p, ...] against the patches of `image` [N, C, ...].

    Patches are cut a chunk at a time, with channels last, because that copies long runs of memory.
    """

    def __init__(self, left: Tensor, image: Tensor, window: Window, rows: SampleAxis) -> None:
        self.left, self.image, self.window, self.rows = left, image, window, rows
        self.p, self.q = left.shape[1], image.shape[1] * math.prod(window.kernel)
        self.terms = left.numel() // self.p

    def blocks(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        window, left = self.window, self.samples.take(self.left, chunk)
        image = precise(self.samples.take(self.image, chunk)).movedim(2, -1)
        if any(window.padding):
            image = F.pad(image, [0, 0, *(side for size in reversed(window.padding) for side in (size, size))])
        patches = image.contiguous().unflatten(-1, (window.groups, self.image.shape[1] // window.groups))
        for dim, (size, stride, gap) in enumerate(zip(window.kernel, window.stride, window.dilation, strict=True)):
            patches = patches.unfold(2 + dim, gap * (size - 1) + 1, stride)[..., ::gap]
        patches = patches.movedim(3 + len(window.kernel), -1)  # [examples, rows, *positions, group, *kernel, channel]
        left = precise(left.movedim(2, -1).flatten(1, -2))
        return left, patches.reshape(*left.shape[:2], self.q)

    @property
    def slides(self) -> bool:
        """Whether each example is one image, with a patch at about every pixel."""
        window = self.window
        is_plain = self.samples.is_even and len(self.image) == self.samples.count and window.groups == 1
        keeps_size = self.image.numel() // self.image.shape[1] <= 2 * self.terms
        return is_plain and keeps_size and max(window.stride) == 1 < max(window.kernel)

    def dense(self) -> Dense:
        count, image = self.samples.count, self.image
        is_plain = self.samples.is_even and len(image) == count and image.is_contiguous() and image.is_cpu
        if is_plain and image.shape[1] >= 8 * self.window.groups and self.terms >= 2 * count * self.p:
            return Dense(torch.cat([*map(self._as_groups, self.left.split(_GROUPED), image.split(_GROUPED))]))
        values = self._multiplied(self.left, self.window.groups)
        return Dense(values.view(len(values), self.p, *self.window.kernel, -1).movedim(-1, 2))

    def add_to(self, out: Tensor, scale: Tensor, clean: bool) -> None:
        clean = clean and self.samples.complete
        left = _finite(self.left, clean).to(out.dtype) * self.rows.spread(scale.to(out.dtype), self.left.ndim)
        out.add_(self._weight_gradient(left, _finite(self.image, clean).to(out.dtype), self.window.groups))

    def _as_groups(self, left: Tensor, image: Tensor) -> Tensor:
        """Each example as channels of its own in one grouped convolution. On large maps that beats cutting patches."""
        count, (left, image) = len(left), (precise(side).flatten(0, 1)[None] for side in (left, image))
        return self._weight_gradient(left, image, count * self.window.groups).unflatten(0, (count, -1))

    def _weight_gradient(self, left: Tensor, image: Tensor, groups: int) -> Tensor:
        window = self.window
        shape = (left.shape[1], image.shape[1] // groups, *window.kernel)
        compute = getattr(grad, f"conv{len(window.kernel)}d_weight")
        return compute(image, shape, left, window.stride, window.padding, window.dilation, groups)


Factor = Dense | Lookup | Product
