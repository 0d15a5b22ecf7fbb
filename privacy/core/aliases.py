"""Keeping the loss from finding out, by a write, whether torch gave it a view or a copy.

That follows from the layout of a tensor's memory, and under `vmap` the layout follows from the number of units. So once
the loss has written to memory that such an operation may have shared, it can read that memory only through the tensor
that it wrote to, and through what it makes from that one. Those have the same values either way.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from privacy.core.guard import storage_of

_NAMES = ("contiguous", "flatten", "ravel", "reshape", "reshape_as")  # see "Tensor Views" in torch's manual
VIEW_OR_COPY = {getattr(owner, name) for owner in (torch, Tensor) for name in _NAMES if hasattr(owner, name)}


@dataclass
class _Memory:
    """Storages that would be one if every operation had given a view."""

    readable: WeakIdKeyDictionary | None = None  # the tensors on it that may be read. Until it is written, all may.


class Aliases:
    """For one call of the loss. No answer depends on which operations gave views."""

    def __init__(self) -> None:
        self._memory, self._has_written = WeakIdKeyDictionary(), False

    def link(self, operand: Tensor, result: Tensor) -> Tensor:
        """What the loss gets for this `result` of a function in `VIEW_OR_COPY`, which is never `operand` itself."""
        self._memory[storage_of(result)] = self._memory.setdefault(storage_of(operand), _Memory())
        return result.view_as(result) if result is operand else result

    def are_readable(self, tensors: list[Tensor]) -> bool:
        return not self._has_written or all((known := self._readable(one)) is None or one in known for one in tensors)

    def note(self, written: list[Tensor], results: list[Tensor]) -> None:
        """After an operation whose operands were readable."""
        for tensor in written:
            if memory := self._memory.get(storage_of(tensor)):
                memory.readable, self._has_written = WeakIdKeyDictionary({tensor: None}), True
        for tensor in results if self._has_written else ():
            if (known := self._readable(tensor)) is not None:
                known[tensor] = None

    def _readable(self, tensor: Tensor) -> WeakIdKeyDictionary | None:
        memory = self._memory.get(storage_of(tensor))
        return memory and memory.readable
