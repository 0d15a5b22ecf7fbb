"""A tensor whose size along one dimension differs between units, and that size."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from privacy.core.pairs import RaggedSampleIndex

HIDDEN = "Under vmap, a graph's tensors and sizes can't be read in this way, or after their call of the loss."


class Units(ABC):
    """The units of one call of the loss."""

    count: int

    @abstractmethod
    def size(self, lengths: Tensor) -> "RaggedSize":
        """The same object for the same `lengths`."""

    @abstractmethod
    def common(self, values: Tensor) -> Any:
        """The value that all units have. If they differ, the units are parted by it and the loss starts again."""

    @abstractmethod
    def require_no_draw_behind(self, tensor: Tensor) -> None:
        """Units are parted by their sizes and tried again with new draws, so no size may follow a draw."""

    @abstractmethod
    def forbid_writes(self, *tensors: Tensor) -> None:
        """From now on, a write to the memory of any of these makes the loss run on one unit at a time."""

    @abstractmethod
    def refuse_reading(self) -> NoReturn:
        """Raises a `TypeError`. The loss then runs on one unit at a time, even if it catches that."""

    @abstractmethod
    def outside(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """`function`, outside `vmap`, of `tensors` with the units along a new first dimension."""

    @abstractmethod
    def mapped(self, values: Tensor) -> Tensor:
        """The tensor that is `values[i]` for unit i."""


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    def compared(self: "RaggedSize", other: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return self.units.common(compare(self.lengths, self._lengths_of(other)))

    return compared


def _arithmetic(combine: Callable[[Any, Any], Any]) -> Any:
    def combined(self: "RaggedSize", other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            return self.units.size(combine(self.lengths, self._lengths_of(other)))

    return combined


class RaggedSize(torch.SymInt):
    """A whole number for each unit. torch takes it as a size, and Python can compare it, but not read it."""

    def __init__(self, units: Units, lengths: Tensor) -> None:
        self.units, self.lengths = units, lengths  # on the host
        self.constant: int | None = None  # if this stands for an ordinary size, whatever the data

    @property
    def node(self) -> NoReturn:
        """All else that torch does with a `SymInt` goes through this."""
        self.units.refuse_reading()

    def __repr__(self) -> str:
        return "(a graph's size)"

    def __bool__(self) -> bool:
        return self != 0

    __eq__, __ne__, __lt__ = map(_comparison, (operator.eq, operator.ne, operator.lt))
    __le__, __gt__, __ge__ = map(_comparison, (operator.le, operator.gt, operator.ge))
    __add__, __sub__, __mul__ = map(_arithmetic, (operator.add, operator.sub, operator.mul))
    __radd__, __rmul__ = __add__, __mul__

    def _lengths_of(self, other: Any) -> Tensor | int:
        if type(other) is int:
            return other
        if not isinstance(other, RaggedSize) or other.units is not self.units:
            self.units.refuse_reading()
        return other.lengths

    @cached_property
    def samples(self) -> RaggedSampleIndex:
        """The unit of each row, in a tensor of this size."""
        return RaggedSampleIndex(len(self.lengths), torch.repeat_interleave(self.lengths))

    @cached_property
    def starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths


class Ragged(Tensor):
    """`rows` holds each unit's tensor in turn, along the dimension `along`. This handle itself has no values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    rows: Tensor
    along: int
    length: RaggedSize

    def __new__(cls, rows: Tensor, along: int, length: RaggedSize) -> "Ragged":
        if rows.shape[along] != length.samples.size:
            raise RuntimeError("An operation changed the number of a graph's rows.")
        outline = [2 if dim == along else size for dim, size in enumerate(rows.shape)]
        made = Tensor._make_wrapper_subclass(cls, outline, dtype=rows.dtype, device=rows.device)
        vars(made).update(rows=rows, along=along, length=length, _local_tensor=rows)  # the last for `storage_of`
        return made

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Ragged(shape={self.sizes}, dtype={self.dtype})"

    @property
    def sizes(self) -> tuple[Any, ...]:
        return tuple(self.length if dim == self.along else size for dim, size in enumerate(self.rows.shape))

    def size_along(self, dim: int | None = None) -> Any:
        return self.sizes if dim is None else self.sizes[dim]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(HIDDEN)
