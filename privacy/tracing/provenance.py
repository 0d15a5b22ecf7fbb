"""Following a batch through the loop's own code, from its fetch to its step.

Meanwhile its tensors, and all that are computed from them, have the class `FromBatch`. That shows which terms of a loss
depend on no record. A number that Python reads from one can't be followed, so the time of the first reading is noted.
A few routes, such as `torch.tensor(x)`, tell a tensor's class nothing. The validated loss is compared for those.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privacy.core import nested
from privacy.core.guard import METADATA, written_by

_READS = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__contains__),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__complex__),
    *(Tensor.equal, torch.equal, Tensor.allclose, torch.allclose, Tensor.is_nonzero, torch.is_nonzero),
}
AS_PLAIN = {Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__}
VALUES_OF_FIRST = {Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as}
_MOVES = {Tensor.to, Tensor.cuda}
_SHAPE_OF_FIRST = {
    *(torch.zeros_like, torch.ones_like, torch.full_like, torch.empty_like, torch.rand_like, torch.randn_like),
    *(torch.randint_like, Tensor.new_tensor, Tensor.new),
}
# These leave values of their operands elsewhere than in their results.
_ESCAPES = {Tensor.__reduce_ex__, Tensor.backward, torch.autograd.backward}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
_MARK = "privacy"  # the key in an autograd node's metadata
USES_BATCH = (
    "The loop uses it outside the model together with a private batch, this one or an earlier one, or with the model's "
    "output. Move that into forward(), outside any custom autograd.Function. A penalty on the weights must be a term "
    "of its own that depends on no record, added after the batch's mean."
)


class Unmatched(str):
    """A mark that says why a call of the model had no batch, which is all that there is to say."""


class FromBatch(Tensor):
    """Behaves as an ordinary tensor, and becomes one again after its batch's step, unless `follow_past_steps`."""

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
        reached_model: the model got a tensor that was followed from this batch.
        was_lost: the model got one of the batch's by a route that wasn't followed.
    """

    def __init__(self) -> None:
        self.is_whole = self.reached_model = self.was_lost = False
        self.first_read: int | None = None
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._copies: list[tuple[weakref.ref[Tensor], int, weakref.ref[Tensor]]] = []  # with version and original

    def begin(self, batch: Any) -> None:
        self.is_whole = _holds_only_tensors(batch)
        forget_reads()  # a loop that fetches ahead has been logging the step before
        _open[id(self)] = self
        self.add(nested.tensors(batch))

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if type(tensor) in (Tensor, FromBatch):
                tensor.__class__, self._tensors[id(tensor)] = FromBatch, tensor

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors

    def note_copy(self, copy: Tensor, original: Tensor) -> None:
        self._copies.append((weakref.ref(copy), copy._version, weakref.ref(original)))

    def with_copies(self, tensors: list[Tensor]) -> list[Tensor]:
        """`tensors`, and their unchanged copies on other devices, which are thus known without comparing values."""
        found = list(tensors)
        for copy, version, original in self._copies:
            if (alive := copy()) is not None and alive._version == version and any(original() is one for one in found):
                found.append(alive)
        return found

    def end(self) -> None:
        _open.pop(id(self), None)
        self.is_whole, others = False, _alive(_open)
        while self._tensors:
            tensor = self._tensors.popitem()[1]
            if type(tensor) in (Tensor, FromBatch) and not any(other.holds(tensor) for other in others):
                tensor.__class__ = FromBatch if _process.follows_past_steps else Tensor


@dataclass
class _Process:
    follows_past_steps: bool = False


class _Thread(threading.local):
    pauses = 0


_open: weakref.WeakValueDictionary[int, Followed] = weakref.WeakValueDictionary()
_process, _thread = _Process(), _Thread()


def follow_past_steps(follows: bool) -> None:
    """Whether what a batch leaves behind keeps its class. It must if the loop has an unclipped use for it."""
    _process.follows_past_steps = follows


def note(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """`func` gave `result`, and an operand was from a batch. Those of a subclass of `FromBatch` have a gradient that
    leads to the model, so autograd knows of them already."""
    if func in METADATA or _thread.pauses or not (_open or _process.follows_past_steps):
        return
    given = (*args[func in _SHAPE_OF_FIRST :], *kwargs.values())
    operands = nested.operands(args[:1] if func in VALUES_OF_FIRST else given)
    if not (sources := [one for one in operands if isinstance(one, FromBatch)]):
        return
    written = written_by(func, args, kwargs)
    if func is F.batch_norm and kwargs.get("training"):
        written = nested.operands(args[1:3])
    made = [*nested.operands([result]), *written]
    # Whatever shares its memory with a tensor that is written to, or is of another class, is out of sight.
    is_out_of_sight = not all(isinstance(one, FromBatch) or _is_own_term(one) for one in written) or any(
        type(one) is not Tensor and not isinstance(one, FromBatch) for one in made
    )
    if is_out_of_sight or func in _ESCAPES or reads(func, args):
        note_read()
    if is_direct := any(type(one) is FromBatch for one in sources):
        mark(made)
    made = [one for one in made if is_direct or not one.requires_grad or any(one is it for it in written)]
    for followed in _alive(_open):
        if any(type(one) is not FromBatch or followed.holds(one) for one in sources):
            followed.add(made)
            if func in _MOVES and result.device != args[0].device and not result.is_inference():
                followed.note_copy(result, args[0])
    for tensor in made if _process.follows_past_steps else ():
        tensor.__class__ = FromBatch if type(tensor) is Tensor else type(tensor)


def reads(func: Callable[..., Any], args: Any) -> bool:
    """Whether Python can learn values from this call, as numbers or as the size of its result."""
    if func is Tensor.__getitem__:
        return any(index.dtype == torch.bool for index in nested.operands(args[1:]))
    return func in _READS or getattr(func, "__name__", "") in _SIZED_BY_VALUES or (func is torch.where and not args[1:])


def mark(tensors: Iterable[Tensor], cause: str = USES_BATCH) -> None:
    """Say why no weight may get an unclipped gradient through the operations that made `tensors`."""
    for tensor in tensors:
        if tensor.grad_fn is not None:
            tensor.grad_fn.metadata[_MARK] = cause  # type: ignore[index]


def mark_on(node: Any) -> str | None:
    return node.metadata.get(_MARK)


def note_read() -> None:
    for followed in _alive(_open):
        if followed.first_read is None:
            followed.first_read = torch.autograd._get_sequence_nr()


def is_followed(tensor: Tensor) -> bool:
    """Whether it is from a batch, also during a pause."""
    return isinstance(tensor, FromBatch) or any(followed.holds(tensor) for followed in _alive(_open))


def has_read() -> bool:
    return any(followed.first_read is not None for followed in _alive(_open))


def forget_reads() -> None:
    for followed in _alive(_open):
        followed.first_read = None


@contextmanager
def paused() -> Iterator[list[Tensor]]:
    """For the engine's own code and traced passes. Gives the tensors that are ordinary ones meanwhile."""
    held = weakref.WeakValueDictionary[int, Tensor]()  # or a backward pass could free no activation
    held.update(
        (id(one), one) for followed in _alive(_open) for one in _alive(followed._tensors) if type(one) is FromBatch
    )
    _set_class(_alive(held), Tensor)
    _thread.pauses += 1
    try:
        yield _alive(held)
    finally:
        _thread.pauses -= 1
        still = _alive(_open)
        _set_class([one for one in _alive(held) if any(followed.holds(one) for followed in still)], FromBatch)


def _set_class(tensors: list[Tensor], kind: type[Tensor]) -> None:
    for tensor in tensors:
        tensor.__class__ = kind


@contextmanager
def resumed() -> Iterator[None]:
    """Within a pause, for running the user's loss on a batch that is issued in there."""
    pauses, _thread.pauses = _thread.pauses, 0
    try:
        yield
    finally:
        _thread.pauses = pauses


def _alive(members: weakref.WeakValueDictionary[int, Any]) -> list[Any]:
    """Safe while another thread fetches, as iterating over them wouldn't be."""
    return [member for reference in members.valuerefs() if (member := reference()) is not None]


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
