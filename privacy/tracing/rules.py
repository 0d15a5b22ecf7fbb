"""The core's rules, and those for the elementwise operations that `vmap` needs none for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privacy.core import rules
from privacy.core.factors import precise
from privacy.core.rules import Contributions, Use, affine, value_of
from privacy.core.sample_index import SampleAxis
from privacy.tracing.shared import Shared


def _running_norm(
    function: Callable[..., Tensor], input: Any, running_mean: Any = None, running_var: Any = None,
    weight: Any = None, bias: Any = None, *args: Any, **kwargs: Any,
) -> Use | None:  # fmt: skip
    """Instance norm, and batch norm on fixed statistics."""
    if isinstance(running_mean, Shared) or isinstance(running_var, Shared):
        return None

    def normalise(x: Tensor) -> Tensor:
        return precise(function(x, running_mean, running_var, None, None, *args, **kwargs))

    return affine(input, weight, bias, normalise)


def _add(input: Any, other: Any, *, alpha: float = 1, sign: int = 1) -> Use:
    def contribute(gradient: Tensor, rows: SampleAxis) -> Contributions:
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
    slope = -precise(value_of(other)).pow(-2)
    return Use(lambda gradient, rows, x: other.receive_broadcast(precise(gradient) * x * slope, rows), (input,))


def _cat(tensors: Sequence[Any], dim: int = 0) -> Use | None:
    if len({value_of(part).ndim for part in tensors}) > 1:
        return None
    sizes = [value_of(part).shape[dim] for part in tensors]
    shared = [part if isinstance(part, Shared) else None for part in tensors]

    def contribute(gradient: Tensor, rows: SampleAxis) -> Contributions:
        for part, piece in zip(shared, gradient.split(sizes, dim), strict=True):
            if part is not None:
                yield from part.receive_broadcast(piece, rows)

    return Use(contribute, fixed=[dim])


RULES: dict[Callable[..., Any], Callable[..., Use | None]] = {
    **rules.RULES,
    F.embedding_bag: rules.embedding_bag,
    F.batch_norm: partial(_running_norm, F.batch_norm),
    F.instance_norm: partial(_running_norm, F.instance_norm),
    **dict.fromkeys([torch.add, Tensor.add], _add),
    **dict.fromkeys([torch.sub, Tensor.sub], partial(_add, sign=-1)),
    **dict.fromkeys([torch.mul, Tensor.mul], _multiply),
    **dict.fromkeys([torch.div, Tensor.div], _divide),
    **dict.fromkeys([torch.cat, torch.concat], _cat),
}
