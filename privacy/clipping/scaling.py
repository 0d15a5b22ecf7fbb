"""Float16 and `GradScaler`.

A scaler would change its scale, and skip steps, on the overflows of private examples. Here its factor never reaches the
backward pass, which runs at a fixed scale for each example instead. An example that overflows contributes zero.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from privacy.clipping.graph import Graph
from privacy.clipping.rows import Examples
from privacy.errors import PrivacyError

_FIXED = 256.0


def fixed_scale(graph: Graph, examples: Examples, *, is_mean: bool) -> float:
    """The factor on the loss at which no float16 gradient depends on the size of the batch."""

    def halves(nodes: Iterable[Any]) -> Iterator[torch.Size]:
        return (torch.Size(one.shape) for node in nodes for one in node._input_metadata if one.dtype == torch.half)

    if next(halves(graph.nodes), None) is None:
        return 1.0
    pooled = (not examples.layouts(shape, tuple(range(len(shape)))) for shape in halves(graph.frontier(examples)[1]))
    if is_mean and any(pooled):
        raise PrivacyError(
            "The loss takes a mean over the batch in float16, where overflow and underflow depend on the batch's size. "
            "Call .float() before the mean, or use bfloat16."
        )
    return _FIXED * (examples.count if is_mean else 1)


class LossScale(torch.autograd.Function):
    """A scaler's product. The recorder sets its node's `factor` to 1."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor.clone()
        return loss * factor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient * ctx.factor, None


def is_scaler(frame: FrameType | None) -> bool:
    """Whether `GradScaler.scale` is the nearest caller that isn't dispatch. Nothing on its tensors tells."""
    while frame is not None and frame.f_code.co_name in ("__torch_function__", "_fn"):
        frame = frame.f_back
    return frame is not None and frame.f_code is torch.amp.GradScaler.scale.__code__


def plant_decoy(parameters: Iterable[Tensor]) -> Tensor:
    """A scaler insists on looking at some gradient. It gets zeros, so it never skips a step."""
    smallest = min(parameters, key=Tensor.numel)
    smallest.grad = decoy = torch.zeros_like(smallest)
    return decoy


@contextmanager
def undone(inputs: list[Tensor], scale: float) -> Iterator[None]:
    """Keep the scale out of the gradients that inputs ask for."""
    with ExitStack() as hooks:
        for tensor in inputs if scale != 1 else ():
            hooks.enter_context(tensor.register_hook(lambda gradient: gradient / scale))
        yield
