"""Making a mean cross-entropy per-example.

PyTorch divides by the number of tokens in the whole batch, so one long example changes every other's gradient.
Here the value stays as it is, and the gradient is that of the mean, over examples, of each one's own mean.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from privacy.core.sample_index import SampleAxis
from privacy.tracing.tape import LOSS_ROWS

MEAN_LOSSES = {function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)}
_WIDE = 1000  # classes, from which the loss sets the peak of memory


class RowMean(torch.autograd.Function):
    """Σ losses / Σ weights, in float32 or better. Its gradient is the ordinary one until `share_out`."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, weights: Tensor, class_weighted: bool) -> Tensor:
        ctx.counted, ctx.class_weighted = weights != 0, class_weighted
        ctx.slopes = (ctx.counted / weights.sum()).nan_to_num(0)
        return losses.sum(dtype=weights.dtype).div(weights.sum())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient * ctx.slopes, None, None


class _WideCrossEntropy(torch.autograd.Function):
    """Each row's cross-entropy. Its backward pass fills one [rows, classes] tensor where PyTorch's fills two."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
        logs, counted = logits.log_softmax(1), target != ignore_index
        ctx.save_for_backward(logs, target.where(counted, 0), counted)
        return F.nll_loss(logs, target, ignore_index=ignore_index, reduction="none")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logs, target, counted = ctx.saved_tensors
        slopes = gradient.where(counted, 0)[:, None]
        return logs.exp().mul_(slopes).scatter_add_(1, target[:, None], -slopes), None, None


def _row_losses(function: Any, given: dict[str, Any]) -> Tensor:
    logits, target = given["input"], given["target"]
    is_plain = function is F.cross_entropy and given["weight"] is None and not given["label_smoothing"]
    is_wide = logits.ndim == 2 and logits.shape[1] >= _WIDE and logits.element_size() >= 4
    if is_plain and is_wide and target.dtype == torch.int64:
        return _WideCrossEntropy.apply(logits, target, given["ignore_index"])
    return function(**given | {"size_average": None, "reduce": None, "reduction": "none"})


def share_out(node: Any, rows: SampleAxis) -> None:
    """Give each example the same weight in the mean at `node`, whatever the number of its rows."""
    counted = node.counted.to(node.slopes.dtype)
    each = rows.samples.total(rows.lead(counted).reshape(rows.samples.size, -1).sum(1))
    node.slopes = counted * rows.spread(1 / (each.clamp(min=1) * rows.samples.count), counted.ndim)


def mean_loss(function: Any, args: Any, kwargs: Any, mark: Callable[[Tensor, str], Tensor]) -> Tensor:
    """Call `function`, one of `MEAN_LOSSES`; a mean over rows is taken through `RowMean`."""
    bound = MEAN_LOSSES[function].bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    legacy = given["size_average"] is not None or given["reduce"] is not None
    is_mean = given["size_average"] is not False and given["reduce"] is not False
    if not (is_mean if legacy else given["reduction"] == "mean"):
        return function(*args, **kwargs)
    losses = _row_losses(function, given)
    if losses.ndim == 0 or not losses.requires_grad:
        return function(*args, **kwargs)
    target, class_weights = given["target"], given["weight"]
    weights = torch.ones_like(losses, dtype=torch.promote_types(losses.dtype, torch.float32))
    class_weighted = class_weights is not None and not target.is_floating_point()
    if not target.is_floating_point():
        counted = target != given["ignore_index"]
        weights *= counted * class_weights[target.where(counted, 0).long()] if class_weighted else counted
    return RowMean.apply(mark(losses, LOSS_ROWS), weights, class_weighted)
