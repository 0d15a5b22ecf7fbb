"""One rule per layer operation: how its input and its output's gradient give its parameters' per-sample gradients.

A rule is called with the operation's arguments, where each trainable one is wrapped in a `Weight`. It returns None for
a case that it doesn't cover, whose gradients are then left to autograd.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from privacy.core.factors import Dense, Factor, Lookup, Outer, Patches, Window, precise
from privacy.core.sample_index import ListedSampleIndex, SampleAxis, SampleIndex

Contribution = tuple[Tensor, Factor]  # a parameter, and a part of its per-sample gradients
Contributions = Iterator[Contribution]


@dataclass(eq=False)
class Weight:
    """An operand that all samples share. Here it is `parameter`'s value, or the transpose of that."""

    tensor: Tensor
    parameter: Tensor | None = None
    transposed: bool = False

    def receive(self, factor: Factor) -> Contributions:
        """Turn per-sample gradients of `tensor` into those of the parameter."""
        assert self.parameter is not None
        if not self.transposed:
            yield self.parameter, factor
        elif isinstance(factor, Outer):
            yield self.parameter, Outer(factor.right, factor.left, factor.rows)
        else:
            yield self.parameter, Dense((factor if isinstance(factor, Dense) else factor.dense()).values.mT)

    def receive_broadcast(self, gradient: Tensor, rows: SampleAxis, shape: tuple[int, ...] = ()) -> Contributions:
        """`gradient` is that of `tensor` after it was viewed as `shape`, if given, and broadcast."""
        own = self.tensor.shape
        shape = (1,) * (gradient.ndim - len(shape or own)) + (shape or tuple(own))
        kept = [gradient.shape[dim] if dim == rows.dim else size for dim, size in enumerate(shape)]
        per_row = rows.lead(precise(gradient).sum_to_size(kept))
        return self.receive(Dense(rows.samples.total(per_row).reshape(rows.samples.count, *own)))

    def receive_lookup(self, ids: Tensor, gradient: Tensor, rows: SampleAxis, padding: int | None) -> Contributions:
        (size, width), samples = self.tensor.shape, rows.samples
        ids, values = rows.lead(ids).long(), rows.lead(precise(gradient))
        if padding is not None:
            values = values.where(ids[..., None] != padding % size, 0)
        if samples.is_even:
            ids, values = samples.take(ids, slice(None)), samples.take(values, slice(None))
            samples = SampleIndex(samples.count, ids.numel())
        else:
            index = samples.index_on(ids.device).repeat_interleave(ids.shape[1:].numel())
            samples = ListedSampleIndex(samples.count, index)
        return self.receive(Lookup.summing(samples, ids.flatten(), values.reshape(-1, width), size))


@dataclass(frozen=True)
class Use:
    """`contribute(gradient, rows, *saved)` runs in the backward pass. Examples can't lie along a `fixed` dimension."""

    contribute: Callable[..., Contributions]
    saved: tuple[Tensor, ...] = ()
    fixed: Sequence[int] = ()


def value_of(operand: Any) -> Any:
    return operand.tensor.detach() if isinstance(operand, Weight) else operand


def linear(input: Any, weight: Any, bias: Any = None, *, transposed: bool = False) -> Use | None:
    if isinstance(input, Weight) or value_of(weight).ndim != 2 or input.layout != torch.strided:
        return None

    def contribute(gradient: Tensor, rows: SampleAxis, *saved: Tensor) -> Contributions:
        if isinstance(weight, Weight):
            left, right = (saved[0], gradient) if transposed else (gradient, saved[0])
            yield from weight.receive(Outer(left, right, rows))
        if isinstance(bias, Weight):
            yield from bias.receive_broadcast(gradient, rows)

    return Use(contribute, (input,) if isinstance(weight, Weight) else (), fixed=[-1])


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Use | None:
    return linear(mat1, mat2, input, transposed=True) if beta == alpha == 1 else None


def _matmul(input: Any, other: Any) -> Use | None:
    return linear(input, other, transposed=True)


def _convolution(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
    *, transposed: bool = False,
) -> Use | None:  # fmt: skip
    kernel = tuple(value_of(weight).shape[2:])
    if isinstance(input, Weight) or input.ndim != len(kernel) + 2:
        return None

    def each(setting: Any) -> tuple[int, ...]:
        values = tuple(setting) if isinstance(setting, Sequence) else (setting,)
        return values * (len(kernel) // len(values))

    same = []
    if padding == "same":
        spans = [gap * (size - 1) for size, gap in zip(kernel, each(dilation), strict=True)]
        same = [side for span in reversed(spans) for side in (span // 2, span - span // 2)]
    window = Window(kernel, each(stride), each(0 if isinstance(padding, str) else padding), each(dilation), groups)

    def contribute(gradient: Tensor, rows: SampleAxis, *saved: Tensor) -> Contributions:
        if isinstance(weight, Weight):
            image = F.pad(saved[0], same) if same else saved[0]
            # A transposed convolution is the same product, with input and output changing places.
            left, image = (image, gradient) if transposed else (gradient, image)
            yield from weight.receive(Patches(left, image, window, rows))
        if isinstance(bias, Weight):
            yield from bias.receive_broadcast(gradient, rows, (gradient.shape[1], *[1] * len(kernel)))

    return Use(contribute, (input,) if isinstance(weight, Weight) else (), fixed=range(1, input.ndim))


def _transposed_convolution(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0,
    groups: int = 1, dilation: Any = 1,
) -> Use | None:  # fmt: skip
    if np.greater_equal(output_padding, stride).any():
        return None
    return _convolution(input, weight, bias, stride, padding, dilation, groups, transposed=True)


def _embedding(input: Tensor, weight: Weight, padding_idx: int | None = None, *_: Any, **__: Any) -> Use:
    return Use(lambda gradient, rows, ids: weight.receive_lookup(ids, gradient, rows, padding_idx), (input,), [-1])


def affine(
    input: Any, weight: Any, bias: Any, normalise: Callable[[Tensor], Tensor], last_dims: int | None = None
) -> Use | None:
    """A normalisation's scale and shift, over its `last_dims` or else for each channel.

    The normalised input is computed again rather than kept.
    """
    if isinstance(input, Weight):
        return None
    shape = (input.shape[1], *[1] * (input.ndim - 2)) if last_dims is None else ()

    def contribute(gradient: Tensor, rows: SampleAxis, *saved: Tensor) -> Contributions:
        if isinstance(weight, Weight):
            yield from weight.receive_broadcast(normalise(saved[0]).mul_(gradient), rows, shape)
        if isinstance(bias, Weight):
            yield from bias.receive_broadcast(gradient, rows, shape)

    fixed = [1] if last_dims is None else range(-last_dims, 0)
    return Use(contribute, (input,) if isinstance(weight, Weight) else (), fixed)


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Use | None:
    return affine(
        input, weight, bias, lambda x: F.layer_norm(precise(x), normalized_shape, eps=eps), len(normalized_shape)
    )


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Use | None:
    return affine(
        input, weight, None, lambda x: precise(F.rms_norm(x, normalized_shape, eps=eps)), len(normalized_shape)
    )


def _group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Use | None:
    return affine(input, weight, bias, lambda x: F.group_norm(precise(x), num_groups, eps=eps))


RULES: dict[Callable[..., Any], Callable[..., Use | None]] = {
    F.linear: linear,
    F.embedding: _embedding,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.group_norm: _group_norm,
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], _convolution),
    **dict.fromkeys([F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d], _transposed_convolution),
    **dict.fromkeys([torch.addmm, Tensor.addmm], _addmm),
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm], _matmul),
}
