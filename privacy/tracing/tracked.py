"""The class of a private model's outputs, by which the engine sees the loss and runs its backward pass."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from privacy.core import nested
from privacy.errors import PrivacyError
from privacy.tracing import provenance, scaling
from privacy.tracing.graph import Graph
from privacy.tracing.losses import MEAN_LOSSES, mean_loss
from privacy.tracing.provenance import AS_PLAIN, FromBatch
from privacy.tracing.shared import StandIn
from privacy.tracing.tape import tap

ONE_LOSS = "Add it to the loss on the batch, and call backward() on their sum."
_LEFT_PLAIN = torch.overrides.get_default_nowrap_functions()


class Tracked(FromBatch):
    """Spreads to every result that requires a gradient, and no further: after the step, the others are ordinary."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.backward:
                return _backward(*args, **kwargs)
            if func is torch.autograd.backward:
                return _backward_of_several(*args, **kwargs)
            if func in AS_PLAIN:
                return func(untrack(args[0]), *args[1:], **kwargs)
            if func is Tensor.mul and scaling.is_scaler(sys._getframe()):
                return track(scaling.LossScale.apply(*args))
            result = _apply(func, args, kwargs)
            if scaling.is_short_total(result, (args, kwargs)):
                result = _apply(func, *nested.replace((args, kwargs), scaling.widened))
            provenance.note(func, args, kwargs, result)
            if func in _LEFT_PLAIN or not isinstance(result, Tensor | tuple):
                return result
            return nested.replace(result, track)


def _apply(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return mean_loss(func, args, kwargs, tap) if func in MEAN_LOSSES else func(*args, **kwargs)


def track(tensor: Tensor) -> Tensor:
    # Inside a custom autograd.Function, results only come to require a gradient once it returns.
    pending = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if type(tensor) in (Tensor, FromBatch) and tensor.layout == torch.strided and (tensor.requires_grad or pending):
        if not (tensor.ndim or pending or tensor.is_leaf):
            tensor.__class__ = Tracked  # on an alias, `loss += term` would leave a node that hides its operation
            return tensor
        return tensor.as_subclass(Tracked)
    return tensor


def untrack(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, Tracked) else tensor


def _backward(
    loss: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    graph = Graph(loss)
    if isinstance(gradient, FromBatch):
        provenance.mark([loss])
    if not graph.calls and any(isinstance(leaf, StandIn) for leaf in graph.leaves):
        raise PrivacyError(f"backward() was called on a penalty on the weights alone. {ONE_LOSS}")
    if not graph.calls:
        loss.backward(gradient, retain_graph, create_graph, inputs)
    elif create_graph or inputs is not None:
        raise PrivacyError(
            "A private model's loss can't take create_graph or inputs in backward(). Call it without them, and "
            "use torch.autograd.grad for the gradient of an input."
        )
    else:
        with provenance.paused():
            graph.calls[0].recorder.backward(graph, gradient, bool(retain_graph))


def _backward_of_several(tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
    losses = nested.tensors(tensors)
    gradients = grad_tensors if isinstance(grad_tensors, list | tuple) else [grad_tensors] * len(losses)
    terms = [loss if weight is None else (loss * weight).sum() for loss, weight in zip(losses, gradients, strict=True)]
    provenance.mark(term for term, weight in zip(terms, gradients, strict=True) if isinstance(weight, FromBatch))
    _backward(sum(terms[1:], terms[0]), **options)
