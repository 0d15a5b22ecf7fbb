"""Following a batch through the loop's own code, from its fetch to its step.

Meanwhile its tensors, and all that are computed from them, have the class `FromBatch`. That shows which terms of a loss
depend on no record. A number that Python reads from one can't be followed, so the time of the first reading is noted.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from privacy.core import nested
from privacy.core.guard import METADATA, written_by

READS = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__contains__),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__complex__),
    *(Tensor.equal, torch.equal, Tensor.allclose, torch.allclose, Tensor.is_nonzero, torch.is_nonzero),
}
AS_PLAIN = {Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__}
VALUES_OF_FIRST = {Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as}
_MARK = "privacy"  # the key in an autograd node's metadata
_USES_BATCH = (
    "The loop uses it together with the batch, or with the model's output, outside the model. Move that into forward(), "
    "outside any custom autograd.Function. A penalty on the weights must be a term of its own that depends on no "
    "record, added after the batch's mean."
)


class FromBatch(Tensor):
    """Behaves as an ordinary tensor, and becomes one again when its batch's step is taken."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in AS_PLAIN or not all(kind is Tensor or issubclass(kind, FromBatch) for kind in types):
            with torch._C.DisableTorchFunctionSubclass():
                values, named = nested.replace((args, kwargs), _plain)
            result = func(*values, **named)  # another subclass gets its turn
        else:
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            note(func, args, kwargs, result)
        return result


class Followed:
    """The tensors that come from one batch.

    Attributes:
        is_whole: all that the batch holds is being followed, as a text or a NumPy array can't be.
        first_read: autograd's number for the first operation after Python read a value, if it has.
    """

    def __init__(self) -> None:
        self.is_whole = False
        self.first_read: int | None = None
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def begin(self, batch: Any) -> None:
        self.is_whole = _holds_only_tensors(batch)
        forget_reads()  # a loop that fetches ahead has been logging the step before
        _open.add(self)
        self.add(nested.tensors(batch))

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if type(tensor) in (Tensor, FromBatch):
                tensor.__class__, self._tensors[id(tensor)] = FromBatch, tensor

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors

    def end(self) -> None:
        _open.discard(self)
        self.is_whole, others = False, list(_open)
        while self._tensors:
            tensor = self._tensors.popitem()[1]
            if not any(other.holds(tensor) for other in others):
                tensor.__class__ = Tensor


_open: weakref.WeakSet[Followed] = weakref.WeakSet()


def note(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """`func` gave `result`, and an operand was from a batch. Those of a subclass of `FromBatch` have a gradient that
    leads to the model, so autograd knows of them already."""
    if func in METADATA or not _open:
        return
    operands = nested.operands(args[:1] if func in VALUES_OF_FIRST else (*args, *kwargs.values()))
    if not (sources := [one for one in operands if isinstance(one, FromBatch)]):
        return
    written = written_by(func, args, kwargs)
    made = [*nested.operands([result]), *written]
    # Whatever shares its memory with a tensor that is written to, or is of another class, is out of sight.
    if func in READS or not all(isinstance(one, FromBatch) or _is_own_term(one) for one in written):
        note_read()
    if any(type(one) is not Tensor and not isinstance(one, FromBatch) for one in made):
        note_read()
    if is_direct := any(type(one) is FromBatch for one in sources):
        mark(made)
    for followed in list(_open):
        if any(type(one) is not FromBatch or followed.holds(one) for one in sources):
            followed.add(one for one in made if is_direct or not one.requires_grad or any(one is it for it in written))


def mark(tensors: Iterable[Tensor], cause: str = _USES_BATCH) -> None:
    """Say why no weight may get an unclipped gradient through the operations that made `tensors`."""
    for tensor in tensors:
        if tensor.grad_fn is not None:
            tensor.grad_fn.metadata[_MARK] = cause  # type: ignore[index]


def mark_on(node: Any) -> str | None:
    return node.metadata.get(_MARK)


def note_read() -> None:
    for followed in list(_open):
        if followed.first_read is None:
            followed.first_read = torch.autograd._get_sequence_nr()


def has_read() -> bool:
    return any(followed.first_read is not None for followed in list(_open))


def may_reach(tensors: list[Tensor]) -> bool:
    """Whether a batch that awaits its step may have gone into any of `tensors`."""
    is_lost = has_read() or not all(followed.is_whole for followed in list(_open))
    return is_lost or any(isinstance(tensor, FromBatch) for tensor in tensors)


def forget_reads() -> None:
    for followed in list(_open):
        followed.first_read = None


@contextmanager
def paused() -> Iterator[list[Tensor]]:
    """For the engine's own code and traced passes. Gives the tensors that are ordinary ones meanwhile."""
    tensors = [one for followed in list(_open) for one in list(followed._tensors.values()) if type(one) is FromBatch]
    for tensor in tensors:
        tensor.__class__ = Tensor
    try:
        yield tensors
    finally:
        still = list(_open)
        for tensor in tensors:
            if any(followed.holds(tensor) for followed in still):
                tensor.__class__ = FromBatch


def _plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, FromBatch):
        return tensor
    return tensor.detach().requires_grad_(tensor.requires_grad) if tensor.is_leaf else tensor.as_subclass(Tensor)


def _is_own_term(tensor: Tensor) -> bool:
    """As in `penalty += loss`, where autograd has the history."""
    return tensor.grad_fn is not None and not tensor._is_view()


def _holds_only_tensors(value: Any) -> bool:
    if isinstance(value, Mapping) or nested.is_graph(value):
        value = list((value if isinstance(value, Mapping) else value.to_dict()).values())
    if isinstance(value, list | tuple):
        return all(map(_holds_only_tensors, value))
    return value is None or type(value) in (Tensor, FromBatch)
