"""Sending the calls of a model and of its layers to a recorder. Copies and exports of the model are ordinary."""

import functools
import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from privacy.tracing.recompute import is_tracing

if TYPE_CHECKING:
    from privacy.tracing.recorder import Recorder

# Where torch keeps what `module.compile()` makes. It takes the place of a whole call, hooks included, and isn't copied.
_CALL = "_compiled_call_impl"
_WEIGHT_HOOKS = (SpectralNorm, WeightNorm, BasePruningMethod)  # these compute a weight before forward()
_Model = TypeVar("_Model", bound=nn.Module)


class Attachment:
    def __init__(self, recorder: "Recorder", module: nn.Module) -> None:
        self._module, previous = module, recorder_of(module)
        if previous:
            previous.detach()
        self._plain = module.forward
        module.forward = _Forward(recorder, self._plain)
        layers = [one for one in module.modules() if one is not module and next(one.parameters(), None) is not None]
        if any(isinstance(hook, _WEIGHT_HOOKS) for hook in module._forward_pre_hooks.values()):
            layers.append(module)
        self._recorder, self._layers = recorder, layers
        for layer in layers:
            vars(layer)[_CALL] = _LayerCall(recorder, layer)

    def remove(self) -> None:
        del self._module.forward
        if self._module.forward != self._plain:
            self._module.forward = self._plain
        for layer in self._layers:  # `validate` may have put back a call of this recorder's earlier attachment
            if isinstance(call := vars(layer).get(_CALL), _LayerCall) and call.recorder is self._recorder:
                del vars(layer)[_CALL]
                vars(layer).update({_CALL: call.previous} if call.previous else {})


class _Intercepted(ABC):
    """A call that is recorded, except while the model is being exported."""

    _plain: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            return self._plain(*args, **kwargs)
        return self._recorded(args, kwargs)

    @abstractmethod
    def _recorded(self, args: Any, kwargs: Any) -> Any: ...


class _Forward(_Intercepted):
    """The private model's `forward`. Copying or pickling the model gives back the ordinary one."""

    def __init__(self, recorder: "Recorder", plain: Callable[..., Any]) -> None:
        functools.update_wrapper(self, plain, updated=())
        self.recorder, self._plain = recorder, plain

    @torch.compiler.disable
    def _recorded(self, args: Any, kwargs: Any) -> Any:
        return self.recorder.forward(self._plain, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """Exporters read a method's code."""
        if name in ("__code__", "__globals__", "__closure__", "__defaults__", "__kwdefaults__"):
            return getattr(self._plain, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ([self._plain],)


class _LayerCall(_Intercepted):
    """A call of a layer by the loop itself is a forward pass like the model's."""

    def __init__(self, recorder: "Recorder", layer: nn.Module) -> None:
        self.recorder, self.layer, self.previous = recorder, layer, vars(layer).get(_CALL)
        self._plain = getattr(self.previous, "_plain", self.previous) or layer._call_impl

    @torch.compiler.disable
    def _recorded(self, args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        if (
            recorder.is_inside
            or is_tracing()
            or not recorder.is_attached
            or recorder_of(self.layer) not in (None, recorder)
        ):
            return self._plain(*args, **kwargs)
        return recorder.forward(self._plain, args, kwargs, is_layer=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def to_standard_module(model: _Model) -> _Model:
    """End the private training of `model`, in place, and return it. Its ε stays in the engine.

    It is then an ordinary module: `backward()` fills `.grad`, and the private optimizer refuses to step.
    """
    for recorder in filter(None, map(recorder_of, list(model.modules()))):
        recorder.detach()
        recorder.draws.let_go()
        vars(recorder.module).pop("load_state_dict", None)
    return model


def recorder_of(module: nn.Module) -> "Recorder | None":
    """Accelerate, for one, wraps `forward` again to turn on autocast."""
    forward = inspect.unwrap(vars(module).get("forward", type), stop=lambda one: isinstance(one, _Forward))
    return forward.recorder if isinstance(forward, _Forward) else None
