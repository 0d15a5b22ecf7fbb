"""One rule per operation: how its input and the gradient of its output give its parameters' per-example gradients.

A rule is called with the operation's arguments, where each tensor that examples share is wrapped in `Shared`. It
returns None for a case that it doesn't cover, which then takes the slow path.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privacy.clipping.factors import Outer, Patches, Window, precise
from privacy.clipping.rows import Rows
from privacy.clipping.shared import Contribution, Shared

Contributions = Iterator[Contribution]


@dataclass(frozen=True)
class Use:
    """`contribute(gradient, rows, *saved)` runs in the backward pass. Examples can't lie along a `fixed` dimension."""

    contribute: Callable[..., Contributions]
    saved: tuple[Tensor, ...] = ()
    fixed: Sequence[int] = ()


def _value(operand: Any) -> Any:
    return operand.tensor.detach() if isinstance(operand, Shared) else operand


def _linear(input: Any, weight: Any, bias: Any = None, *, transposed: bool = False) -> Use | None:
    if isinstance(input, Shared) or _value(weight).ndim != 2 or input.layout != torch.strided:
        return None

    def contribute(gradient: Tensor, rows: Rows, *saved: Tensor) -> Contributions:
        if isinstance(weight, Shared):
            left, right = (saved[0], gradient) if transposed else (gradient, saved[0])
            yield from weight.receive(Outer(left, right, rows))
        if isinstance(bias, Shared):
            yield from bias.receive_broadcast(gradient, rows)

    return Use(contribute, (input,) if isinstance(weight, Shared) else (), fixed=[-1])


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Use | None:
    return _linear(mat1, mat2, input, transposed=True) if beta == alpha == 1 else None


def _matmul(input: Any, other: Any) -> Use | None:
    return _linear(input, other, transposed=True)


def _convolution(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
    *, transposed: bool = False,
) -> Use | None:  # fmt: skip
    kernel = tuple(_value(weight).shape[2:])
    if isinstance(input, Shared) or input.ndim != len(kernel) + 2:
        return None

    def each(setting: Any) -> tuple[int, ...]:
        values = tuple(setting) if isinstance(setting, Sequence) else (setting,)
        return values * (len(kernel) // len(values))

    same = []
    if padding == "same":
        spans = [gap * (size - 1) for size, gap in zip(kernel, each(dilation), strict=True)]
        same = [side for span in reversed(spans) for side in (span // 2, span - span // 2)]
    window = Window(kernel, each(stride), each(0 if isinstance(padding, str) else padding), each(dilation), groups)

    def contribute(gradient: Tensor, rows: Rows, *saved: Tensor) -> Contributions:
        if isinstance(weight, Shared):
            image = F.pad(saved[0], same) if same else saved[0]
            # A transposed convolution is the same product, with input and output changing places.
            left, image = (image, gradient) if transposed else (gradient, image)
            yield from weight.receive(Patches(left, image, window, rows))
        if isinstance(bias, Shared):
            yield from bias.receive_broadcast(gradient, rows, (gradient.shape[1], *[1] * len(kernel)))

    return Use(contribute, (input,) if isinstance(weight, Shared) else (), fixed=range(1, input.ndim))


def _transposed_convolution(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0,
    groups: int = 1, dilation: Any = 1,
) -> Use | None:  # fmt: skip
    if (torch.tensor(output_padding) >= torch.tensor(stride)).any():
        return None
    return _convolution(input, weight, bias, stride, padding, dilation, groups, transposed=True)


def _embedding(input: Tensor, weight: Shared, padding_idx: int | None = None, *_: Any, **__: Any) -> Use:
    return Use(lambda gradient, rows, ids: weight.receive_lookup(ids, gradient, rows, padding_idx), (input,), [-1])


def _affine(
    input: Any, weight: Any, bias: Any, normalise: Callable[[Tensor], Tensor], *, per_channel: bool
) -> Use | None:
    """A normalisation's scale and shift. The normalised input is computed again rather than kept."""
    if isinstance(input, Shared):
        return None
    shape = (input.shape[1], *[1] * (input.ndim - 2)) if per_channel else ()

    def contribute(gradient: Tensor, rows: Rows, *saved: Tensor) -> Contributions:
        if isinstance(weight, Shared):
            yield from weight.receive_broadcast(normalise(saved[0]).mul_(gradient), rows, shape)
        if isinstance(bias, Shared):
            yield from bias.receive_broadcast(gradient, rows, shape)

    return Use(contribute, (input,) if isinstance(weight, Shared) else ())


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Use | None:
    return _affine(
        input, weight, bias, lambda x: F.layer_norm(precise(x), normalized_shape, eps=eps), per_channel=False
    )


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Use | None:
    return _affine(input, weight, None, lambda x: precise(F.rms_norm(x, normalized_shape, eps=eps)), per_channel=False)


def _group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Use | None:
    return _affine(input, weight, bias, lambda x: F.group_norm(precise(x), num_groups, eps=eps), per_channel=True)


def _running_norm(
    function: Callable[..., Tensor], input: Any, running_mean: Any = None, running_var: Any = None,
    weight: Any = None, bias: Any = None, *args: Any, **kwargs: Any,
) -> Use | None:  # fmt: skip
    """Instance norm, and batch norm on fixed statistics."""
    if isinstance(running_mean, Shared) or isinstance(running_var, Shared):
        return None

    def normalise(x: Tensor) -> Tensor:
        return precise(function(x, running_mean, running_var, None, None, *args, **kwargs))

    return _affine(input, weight, bias, normalise, per_channel=True)


def _add(input: Any, other: Any, *, alpha: float = 1, sign: int = 1) -> Use:
    def contribute(gradient: Tensor, rows: Rows) -> Contributions:
        for operand, weight in ((input_shared, 1), (other_shared, sign * alpha)):
            if operand is not None:
                yield from operand.receive_broadcast(gradient if weight == 1 else gradient * weight, rows)

    # Holding the data operand would keep an activation alive that nothing needs.
    input_shared, other_shared = (operand if isinstance(operand, Shared) else None for operand in (input, other))
    return Use(contribute)


def _multiply(input: Any, other: Any) -> Use:
    shared, data = (input, other) if isinstance(input, Shared) else (other, input)
    return Use(lambda gradient, rows, x: shared.receive_broadcast(precise(gradient) * x, rows), (data,))


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Use | None:
    if isinstance(input, Shared) or rounding_mode is not None:
        return None
    slope = -precise(_value(other)).pow(-2)
    return Use(lambda gradient, rows, x: other.receive_broadcast(precise(gradient) * x * slope, rows), (input,))


def _cat(tensors: Sequence[Any], dim: int = 0) -> Use | None:
    if len({_value(part).ndim for part in tensors}) > 1:
        return None
    sizes = [_value(part).shape[dim] for part in tensors]
    shared = [part if isinstance(part, Shared) else None for part in tensors]

    def contribute(gradient: Tensor, rows: Rows) -> Contributions:
        for part, piece in zip(shared, gradient.split(sizes, dim), strict=True):
            if part is not None:
                yield from part.receive_broadcast(piece, rows)

    return Use(contribute, fixed=[dim])


RULES: dict[Callable[..., Any], Callable[..., Use | None]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.group_norm: _group_norm,
    F.batch_norm: partial(_running_norm, F.batch_norm),
    F.instance_norm: partial(_running_norm, F.instance_norm),
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], _convolution),
    **dict.fromkeys([F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d], _transposed_convolution),
    **dict.fromkeys([torch.addmm, Tensor.addmm], _addmm),
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm], _matmul),
    **dict.fromkeys([torch.add, Tensor.add], _add),
    **dict.fromkeys([torch.sub, Tensor.sub], partial(_add, sign=-1)),
    **dict.fromkeys([torch.mul, Tensor.mul], _multiply),
    **dict.fromkeys([torch.div, Tensor.div], _divide),
    **dict.fromkeys([torch.cat, torch.concat], _cat),
}
