"""Float16, bfloat16 and `GradScaler`.

A scaler would change its scale, and skip steps, on the overflows of private examples. Here its factor never reaches the
backward pass, which runs at a fixed scale for each example instead. An example that overflows contributes zero.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from privacy.core import nested
from privacy.core.per_record import FLOAT16_SCALE
from privacy.errors import PrivacyError
from privacy.tracing.graph import Graph

_SHORT = (torch.float16, torch.bfloat16)


def loss_factor(graph: Graph, count: int, *, is_mean: bool) -> float:
    """The factor on the loss at which no 16-bit gradient depends on the size of the batch.

    A mean's 1/n would be rounded the same way for every example, and that adds up to many times the bound. Even n/n
    isn't always 1 in float32, which decides a tie. Rounding repeats in every octave, so a secret factor from a whole
    octave makes each outcome as likely at any n.
    """
    types = {like.dtype for node in graph.nodes for like in node._input_metadata}
    factor = FLOAT16_SCALE if torch.float16 in types else 1.0
    if not is_mean:
        return factor
    if types.isdisjoint(_SHORT):
        return count  # for TF32, which rounds inside a product and doesn't show in a type
    if count > 1 and any(map(_works_in_16_bits, graph.until(lambda node: _divides(node, count)))):
        raise PrivacyError(
            "The loss doesn't plainly divide by the batch's size in float32, and in float16 or bfloat16 rounding would "
            "depend on that size. Call .float() on the examples' losses, then .mean(). If the model takes the mean "
            "itself, compute the loss from its outputs instead."
        )
    return factor * count * 2 ** -float(torch.rand((), dtype=torch.float64, device="cpu"))


def is_short(node: Any) -> bool:
    return any(like.dtype in _SHORT for like in node._input_metadata)


def _works_in_16_bits(node: Any) -> bool:
    """A criterion may take its gradient in its input's type, though its target widens its value."""
    inputs = [child for child, _ in node.next_functions if child is not None and hasattr(node, "_saved_reduction")]
    return any(map(is_short, [node, *inputs]))


def _divides(node: Any, count: int) -> bool:
    """Whether this is a mean over the batch, or a division by a multiple of its size."""
    name = type(node).__name__
    if name.startswith("MeanBackward"):
        return node._saved_self_sym_numel // max(1, math.prod(node._input_metadata[0].shape)) % count == 0
    if name.startswith("DivBackward"):
        return bool((torch.as_tensor(node._saved_other) % count == 0).all())
    return name == "RowMeanBackward" or getattr(node, "_saved_reduction", 0) == 1


def is_short_total(result: Any, inputs: Any) -> bool:
    """Whether `result` is a scalar that was reduced from larger 16-bit tensors, as a loss is."""
    is_scalar = isinstance(result, Tensor) and result.ndim == 0 and result.requires_grad
    if not is_scalar or type(result.grad_fn).__name__ == "RowMeanBackward":  # which works in float32
        return False
    return any(tensor.ndim and tensor.dtype in _SHORT for tensor in nested.tensors(inputs))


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


def to_unscale(parameters: Collection[Tensor]) -> Collection[Tensor]:
    """A scaler insists on looking at some gradient, and refuses one in float16."""
    return [one for one in parameters if one.dtype != torch.float16] or parameters


@contextmanager
def undone(inputs: list[Tensor], scale: float) -> Iterator[None]:
    """Keep the scale out of the gradients that inputs ask for."""
    with ExitStack() as hooks:
        for tensor in inputs if scale != 1 else ():
            hooks.enter_context(tensor.register_hook(lambda gradient: gradient / scale))
        yield
