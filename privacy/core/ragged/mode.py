"""`Vectorized`, for batches that hold graphs."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import debug_unwrap
from torch.utils.weak import WeakIdKeyDictionary

from privacy.core import nested
from privacy.core.guard import storage_of, written_by
from privacy.core.ragged.batches import Joined
from privacy.core.ragged.operations import OPERATIONS, require
from privacy.core.ragged.tensors import HIDDEN, Ragged, RaggedSize, Units
from privacy.core.vectorized import ANY_RANK, Regroup, Vectorized, name_of

_DESCRIPTIONS: dict[Any, Callable[..., Any]] = {
    Tensor.shape.__get__: lambda tensor: tensor.sizes,  # type: ignore[attr-defined]
    Tensor.size: Ragged.size_along,
    Tensor.numel: lambda tensor: math.prod(tensor.sizes),
    Tensor.requires_grad.__get__: lambda tensor: tensor.rows.requires_grad,  # type: ignore[attr-defined]
}
_SIZED = {Tensor.__len__, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty}
_READS = {Tensor.__int__, Tensor.__index__, Tensor.item}


class OnGraphs(Vectorized, Units):
    def receive(self, batch: Any) -> Any:
        self.count, self._sizes, device = self._count, dict[tuple[int, ...], RaggedSize](), self._mapped.device
        self._read_only = WeakIdKeyDictionary()
        return super().receive(nested.replace(batch, lambda one: one.finish(one.stacked, self, device), Joined))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIPTIONS and isinstance(args[0], Ragged):
            return _DESCRIPTIONS[func](*args, **kwargs)
        if func in _SIZED and _lengths_in((*args, *kwargs.values())):
            return self.run(func, args, kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    def _run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if any(storage_of(one) in self._read_only for one in written_by(func, args, kwargs)):
            raise Regroup("It writes to a tensor that it has given to, or got from, expand, reshape or contiguous.")
        if not (lengths := _lengths_in((*args, *kwargs.values()))):
            if func in _READS and not args[0].is_floating_point() and debug_unwrap(args[0]) is not args[0]:
                args[0].reshape(())  # which refuses any other size
                value = self._common_value(args[0], Tensor.detach)
                return value if func is Tensor.item else int(value)
            return super()._run(func, args, kwargs)
        if any(one.units is not self for one in lengths):
            raise RuntimeError(HIDDEN)
        if not torch._C._is_fwd_grad_enabled():  # autograd would see the handles, and lose the gradient
            raise Regroup("It gives a graph's tensors to a custom autograd function.")
        operands = nested.operands((*args, *kwargs.values()))
        if func in ANY_RANK:
            return self._on_each_row(func, args, kwargs, operands)
        if func not in OPERATIONS or kwargs.get("out") is not None:
            raise Regroup(f"{name_of(func)} has no batched form for graphs.")
        self._limit_formed([self._weights[id(one)] for one in operands if id(one) in self._weights])
        try:
            return OPERATIONS[func](self, func, *args, **kwargs)
        except (TypeError, AttributeError, AssertionError):  # arguments of a kind that it doesn't take
            raise Regroup(f"This call of {name_of(func)} has no batched form for graphs.") from None

    def _on_each_row(self, func: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Tensor:
        """A layer with weights that all units share."""
        data, others = args[0], operands[1:]
        require(isinstance(data, Ragged) and data.along == 0 and _lengths_in((*args[1:], *kwargs.values())) == [])
        rule = self._rule(func, args, kwargs, operands)
        require(rule and data.ndim > len(rule.use.fixed) - (func is F.embedding))
        assert rule is not None
        if not any(id(one) in self._weights for one in others):
            return Ragged(func(data.rows, *args[1:], **kwargs), 0, data.length)
        return Ragged(self.outside(lambda: rule.apply(data.rows, data.length.samples)), 0, data.length)

    def _is_settled(self, tensor: Tensor) -> bool:
        if isinstance(tensor, Ragged):
            return self._settled.get(id(tensor), lambda: None)() is tensor
        return super()._is_settled(tensor)

    def size(self, lengths: Tensor) -> RaggedSize:
        if (key := tuple(lengths.tolist())) not in self._sizes:
            self._sizes[key] = RaggedSize(self, lengths)
        return self._sizes[key]

    def forbid_writes(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self._read_only[storage_of(tensor)] = None

    def refuse_reading(self) -> NoReturn:
        self.failure = self.failure or Regroup(HIDDEN)
        raise TypeError(HIDDEN)

    def outside(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        found = []

        def keep(mapped: Tensor, *values: Tensor) -> Tensor:
            found.append(function(*values))
            return mapped

        self._physically(keep, self._mapped, *tensors)
        return found.pop()

    def mapped(self, values: Tensor) -> Tensor:
        return self._physically(lambda: values)


def _lengths_in(values: Iterable[Any]) -> list[RaggedSize]:
    found = []
    for value in values:
        if isinstance(value, Ragged | RaggedSize):
            found.append(value if isinstance(value, RaggedSize) else value.length)
        elif isinstance(value, list | tuple):
            found += _lengths_in(value)
        elif isinstance(value, slice):
            found += _lengths_in((value.start, value.stop, value.step))
    return found
