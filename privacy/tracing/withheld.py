"""What `.grad` holds between `backward()` and `step()`, while the gradient has no noise yet.

Were it None, a loop that edits the gradients it finds would be passed over in silence.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from privacy.core import nested
from privacy.core.guard import METADATA, written_by
from privacy.errors import PrivacyError

BY_HAND = (
    "{} was set by hand before step(), where it can't be clipped. Put it in the loss: for FedProx, add "
    "mu / 2 * (p - q).square().sum() for each parameter, and call engine.validate with that loss."
)
_NO_EFFECT = (
    "Before step(), .grad reads as zeros, since the gradient has no noise yet. Scaling, masking or clipping it has no "
    "effect: each example is clipped to max_grad_norm. To read or edit the noisy gradient before the weights move, use "
    "optimizer.attach_step_hook."
)
_ITSELF = {"data", "detach", "detach_", "requires_grad_", "zero_"}
_WITHOUT_RESULT = {"_foreach_zero_", "_amp_foreach_non_finite_check_and_unscale_"}  # so a GradScaler skips no step
_DESCRIBES = {"requires_grad", "grad_fn", "is_leaf", "is_cpu", "is_meta", "element_size"}


class Withheld(Tensor):
    """Reads as zeros, with a warning, and takes no memory. A write that would leave anything else is refused."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name  # type: ignore[attr-defined]
        if name in _ITSELF or name in _WITHOUT_RESULT:
            return args[0] if name in _ITSELF else None
        with torch._C.DisableTorchFunctionSubclass():
            if func in METADATA or name in _DESCRIBES:
                return func(*args, **kwargs)
            values, named = nested.replace((args, kwargs), _as_zeros)
        result = func(*values, **named)
        written = zip(written_by(func, args, kwargs), written_by(func, values, named), strict=True)
        own = [(given, zeros) for given, zeros in written if isinstance(given, Withheld)]
        if any(zeros.nan_to_num(0).any() for _, zeros in own):
            raise PrivacyError(BY_HAND.format("A .grad"))
        warnings.warn(_NO_EFFECT, stacklevel=1)
        return next((given for given, zeros in own if zeros is result), result)


class WithheldGradients:
    def __init__(self) -> None:
        self._hooks: dict[Tensor, RemovableHandle] = {}

    def plant(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            parameter.grad = parameter.new_zeros(()).expand(parameter.shape).as_subclass(Withheld)
            if parameter not in self._hooks:  # autograd can't add to one
                self._hooks[parameter] = parameter.register_hook(partial(_make_way, weakref.ref(parameter)))

    def remove(self) -> None:
        while self._hooks:
            parameter, hook = self._hooks.popitem()
            hook.remove()
            _make_way(weakref.ref(parameter))


def _make_way(reference: "weakref.ref[Tensor]", *_: Tensor) -> None:
    if (parameter := reference()) is not None and isinstance(parameter.grad, Withheld):
        parameter.grad = None


def _as_zeros(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device) if type(tensor) is Withheld else tensor
