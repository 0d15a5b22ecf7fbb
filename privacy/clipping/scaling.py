"""Float16, bfloat16 and `GradScaler`.

A scaler would change its scale, and skip steps, on the overflows of private examples. Here its factor never reaches the
backward pass, which runs at a fixed scale for each example instead. An example that overflows contributes zero.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from privacy.clipping import nested
from privacy.clipping.graph import Graph
from privacy.clipping.rows import Examples
from privacy.errors import PrivacyError

_FIXED = 256.0
_SHORT = (torch.float16, torch.bfloat16)


def fixed_scale(graph: Graph, examples: Examples, *, is_mean: bool) -> float:
    """The factor on the loss at which no 16-bit gradient depends on the size of the batch.

    A mean's 1/n would be rounded the same way for every example, and that adds up to many times the bound.
    """
    types = {like.dtype for node in graph.nodes for like in node._input_metadata}
    if types.isdisjoint(_SHORT):
        return 1.0
    after = (like for node in graph.frontier(examples)[1] for like in node._input_metadata if like.dtype in _SHORT)
    if is_mean and not all(examples.layouts(torch.Size(like.shape), tuple(range(len(like.shape)))) for like in after):
        raise PrivacyError(
            "The loss takes a mean over the batch in float16 or bfloat16, where rounding depends on the batch's size. "
            "Call .float() before the mean."
        )
    return (_FIXED if torch.float16 in types else 1.0) * (examples.count if is_mean else 1)


def is_short_total(result: Any, inputs: Any) -> bool:
    """Whether `result` is a 16-bit scalar that was reduced from larger tensors, as a loss is."""
    is_scalar = isinstance(result, Tensor) and result.dtype in _SHORT and result.ndim == 0 and result.requires_grad
    return is_scalar and any(tensor.ndim for tensor in nested.tensors(inputs))


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _SHORT else tensor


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
