"""Marks in the autograd graph, at which the gradient of an operation's output is read as it passes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from privacy.core.rules import Use
from privacy.errors import PrivacyError

if TYPE_CHECKING:
    from privacy.tracing.recorder import Call

OUTPUT = "the model's output"
LOSS_ROWS = "the input of cross_entropy"


@dataclass(frozen=True)
class TwiceDifferentiable(Use):
    """`receive` is shown the gradient of a backward pass with `create_graph=True`."""

    receive: Callable[["Site", Tensor], None] = lambda site, gradient: None


@dataclass(eq=False)
class Site:
    """One marked tensor: the output of an operation on parameters (with a `use`), a model output, or a loss's rows."""

    name: str
    shape: torch.Size
    use: Use | None = None
    call: "Call | None" = None
    number: int = -1  # its place in the order of the call's sites, if the forward pass made it
    sink: Callable[..., None] | None = None  # set for the length of a backward pass: sink(gradient, *saved)

    @property
    def dims(self) -> tuple[int, ...]:
        """The dimensions along which examples may lie."""
        fixed = {dim % len(self.shape) for dim in self.use.fixed} if self.use else ()
        return tuple(dim for dim in range(len(self.shape)) if dim not in fixed)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor | None, site: Site, saved: tuple[Tensor, ...]) -> Tensor:
        ctx.site, ctx.anchored = site, anchor is not None
        ctx.save_for_backward(*(part.detach() for part in saved))
        ctx.set_materialize_grads(False)
        return tensor.detach()  # not a view, so that a later in-place change can't go around the mark

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.site.sink is None:
            if torch.is_grad_enabled() and (use := ctx.site.use) is not None:
                if not isinstance(use, TwiceDifferentiable):
                    raise PrivacyError(
                        "With create_graph=True, a private model can give only the first derivative by an input that "
                        "required a gradient when the model was called. Call x.requires_grad_() before model(x), and "
                        "torch.autograd.grad after it. For anything else, train with private_steps."
                    )
                if gradient is not None:
                    use.receive(ctx.site, gradient)
            return gradient, torch.zeros(()) if ctx.anchored else None, None, None
        if gradient is not None:
            ctx.site.sink(gradient, *ctx.saved_tensors)
        return gradient, None, None, None


def tap(
    tensor: Tensor, name: str, use: Use | None = None, call: "Call | None" = None, *, in_forward: bool = True
) -> Tensor:
    """`tensor`, marked. Weights enter the graph detached, so the call's anchor is what makes it require a gradient."""
    saved: tuple[Tensor, ...] = ()
    if use is not None:
        saved, use = use.saved, replace(use, saved=())  # from here on, autograd decides their lifetime
    site = Site(name, tensor.shape, use, call, next(call.numbers) if call and in_forward else -1)
    return _Tap.apply(tensor, call.recorder.anchor if call and use else None, site, saved)


def retap(anchor: Tensor, tensor: Tensor, name: str, use: Use | None = None) -> Tensor:
    """For a repeated forward pass: it saves what `tap` saved, and no backward pass will reach it."""
    return _Tap.apply(tensor, anchor if use else None, Site(name, tensor.shape), use.saved if use else ())
