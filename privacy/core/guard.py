"""Watching each operation of the user's loss, to refuse a write that would outlast the record before it is made."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from privacy.core import nested, sharding
from privacy.core.decompositions import OPENED
from privacy.core.model_state import MAX_NORM, RUNNING_STATS, StateWrittenError
from privacy.errors import PrivacyError

METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_sparse")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point),
    *(Tensor.is_nested.__get__, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty),  # type: ignore[attr-defined]
}
_ASSIGNMENTS = {"__setitem__", "__set__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}
_ASSIGNMENTS |= {
    "__iadd__",
    "__isub__",
    "__imul__",
    "__idiv__",
    "__itruediv__",
    "__ifloordiv__",
    "__imod__",
    "__ipow__",
}
_EXPORTS = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_SET_REQUIRES_GRAD = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]


class Guard(TorchFunctionMode):
    """For one call of the loss.

    Args:
        stand_ins: by the id of each trainable parameter, the tensor that takes its place.
        protected: by address, the name of the memory of each tensor that the model holds.
        written: the memory that earlier calls wrote and that is still alive, with the call that wrote it.
    """

    def __init__(self, stand_ins: dict[int, Tensor], protected: dict[int, str], written: WeakIdKeyDictionary) -> None:
        super().__init__()
        self.stand_ins, self._protected, self._written, self._call = stand_ins, protected, written, object()
        self.saw_float16 = self.saw_weight_without_gradient = False
        self._has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA:
            return func(*args, **kwargs)
        if func in OPENED:
            with self:
                return OPENED[func](*args, **kwargs)
        require_no_hidden_write(func, args, kwargs)
        if self._has_peers:
            _require_no_collective(func, args, kwargs)
        for target in () if func in _SET_REQUIRES_GRAD else written_by(func, args, kwargs):  # a flag is put back
            self._admit_write(target)
        if func in (Tensor.backward, torch.autograd.backward):
            raise PrivacyError("The loss calls backward(), whose gradients nothing clips. Return the loss instead.")
        if kwargs.get("generator") is not None:
            raise PrivacyError(
                "The loss draws from a generator of its own, so a record's draws would depend on its place in the "
                "batch. Leave generator= out: the engine seeds the global one in secret."
            )
        if func in (F.cross_entropy, F.nll_loss) and kwargs["weight"] is not None and kwargs["reduction"] == "mean":
            _warn_of_cancelled_weights(args[1])
        if any(id(one) in self.stand_ins for one in nested.operands((*args, *kwargs.values()))):  # held by a closure
            args, kwargs = nested.replace((args, kwargs), lambda tensor: self.stand_ins.get(id(tensor), tensor))
        if not torch.is_grad_enabled() and not self.saw_weight_without_gradient:
            used = {*map(id, nested.operands((*args, *kwargs.values())))}
            self.saw_weight_without_gradient = not used.isdisjoint(map(id, self.stand_ins.values()))
        if func in _EXPORTS and address(args[0]) in self._protected:
            args = (args[0].clone(), *args[1:])
        result = self.run(func, args, kwargs)
        self.saw_float16 |= isinstance(result, Tensor) and result.dtype == torch.float16
        return result

    def receive(self, batch: Any) -> Any:
        """What the loss is to be called on."""
        return batch

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _admit_write(self, target: Tensor) -> None:
        if not (place := address(target)):
            return
        if place in self._protected:
            raise StateWrittenError(self._protected[place])
        if self._written.setdefault(debug_unwrap(target).untyped_storage(), self._call) is not self._call:
            raise PrivacyError(
                f"The loss writes to a tensor of shape {tuple(target.shape)} that it also wrote for another record, as "
                "with a memory bank, a carried state or a running total. That lets records reach each other, and gets "
                "no noise. Make the tensor anew in each call."
            )


def storage_of(tensor: Tensor) -> Any:
    """One object for all views of the same memory, under `vmap` too, however few values it holds."""
    plain = sharding.local(debug_unwrap(tensor))
    return plain.untyped_storage() if plain.layout == torch.strided else plain


def address(tensor: Tensor) -> int:
    """Of the memory behind `tensor`. It is 0 where there is none to speak of."""
    return 0 if isinstance(storage := storage_of(tensor), Tensor) else storage.data_ptr()


def written_by(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that this call writes to, going by torch's naming."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        return nested.operands(args[:1] or [*kwargs.values()][:1])
    return nested.operands([kwargs["out"]]) if "out" in kwargs else []


def require_no_hidden_write(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    """These write without saying so in their names. torch hands their options to a mode by keyword."""
    if func is F.batch_norm and kwargs["training"] and args[1] is not None:
        raise PrivacyError(f"batch_norm in training mode {RUNNING_STATS}")
    if func is F.instance_norm and kwargs["use_input_stats"] and kwargs["running_mean"] is not None:
        raise PrivacyError(f"instance_norm {RUNNING_STATS} Set track_running_stats=False.")
    if (func is F.embedding or func is F.embedding_bag) and kwargs["max_norm"] is not None:
        raise PrivacyError(f"An embedding {MAX_NORM}")


def _require_no_collective(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    origin = getattr(func, "__module__", None) or ""
    if "c10d" in origin:
        raise PrivacyError(
            f"The loss calls the collective {func.__name__}, through which records on other ranks would reach this "
            "one. Compute it from the model and its own batch alone."
        )
    if any(map(sharding.is_sharded, nested.operands((*args, *kwargs.values())))):
        raise PrivacyError(
            "The loss uses a sharded tensor that it didn't get from the model during the call, such as a parameter "
            "that was looked up beforehand, or one of a second sharded model. Take parameters from the model inside "
            "the loss, and keep any other model whole."
        )


def _warn_of_cancelled_weights(target: Tensor) -> None:
    if target.numel() == 1 and not target.is_floating_point():
        warnings.warn("Class weights cancel out of the mean over one record. Pass reduction='sum'.", stacklevel=1)
