"""The class of a private model's outputs, by which the engine sees the loss and runs its backward pass."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from privacy.core import nested
from privacy.errors import PrivacyError
from privacy.tracing import scaling
from privacy.tracing.graph import Graph
from privacy.tracing.losses import MEAN_LOSSES, mean_loss
from privacy.tracing.tape import tap

_AS_PLAIN = {Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__}
_LEFT_PLAIN = torch.overrides.get_default_nowrap_functions()


class Tracked(Tensor):
    """Spreads to every result that requires a gradient, and no further: `detach()` gives an ordinary tensor."""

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
            if func in _AS_PLAIN:
                return func(untrack(args[0]), *args[1:], **kwargs)
            if func is Tensor.mul and scaling.is_scaler(sys._getframe()):
                return track(scaling.LossScale.apply(*args))
            result = _apply(func, args, kwargs)
            if scaling.is_short_total(result, (args, kwargs)):
                result = _apply(func, *nested.replace((args, kwargs), scaling.widened))
            if func in _LEFT_PLAIN or not isinstance(result, Tensor | tuple):
                return result
            return nested.replace(result, track)


def _apply(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return mean_loss(func, args, kwargs, tap) if func in MEAN_LOSSES else func(*args, **kwargs)


def track(tensor: Tensor) -> Tensor:
    # Inside a custom autograd.Function, results only come to require a gradient once it returns.
    pending = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if type(tensor) is Tensor and tensor.layout == torch.strided and (tensor.requires_grad or pending):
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
    if not graph.calls:
        loss.backward(gradient, retain_graph, create_graph, inputs)
    elif create_graph or inputs is not None:
        raise PrivacyError(
            "A private model's loss can't take create_graph or inputs in backward(). Call it without them, and "
            "use torch.autograd.grad for the gradient of an input."
        )
    else:
        graph.calls[0].recorder.backward(graph, gradient, bool(retain_graph))


def _backward_of_several(tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
    losses = nested.tensors(tensors)
    gradients = grad_tensors if isinstance(grad_tensors, list | tuple) else [grad_tensors] * len(losses)
    terms = [loss if weight is None else (loss * weight).sum() for loss, weight in zip(losses, gradients, strict=True)]
    _backward(sum(terms[1:], terms[0]), **options)
