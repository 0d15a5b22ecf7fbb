"""Catching every operation on a parameter during a forward pass."""

import copy
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from privacy.core import nested
from privacy.core.decompositions import OPENED
from privacy.core.guard import METADATA
from privacy.core.recurrent import LAYERS, Recurrence
from privacy.core.rules import Use
from privacy.errors import PrivacyError
from privacy.tracing import fallback, provenance
from privacy.tracing.checks import check_operation
from privacy.tracing.losses import MEAN_LOSSES, mean_loss
from privacy.tracing.provenance import VALUES_OF_FIRST, FromBatch
from privacy.tracing.rules import RULES
from privacy.tracing.second_order import SecondOrder
from privacy.tracing.shared import Shared, StandIn

_NO_VALUES = {*METADATA, Tensor.requires_grad.__get__}  # type: ignore[attr-defined]
_SUMS = {torch.add, Tensor.add, Tensor.add_, torch.sub, Tensor.sub, Tensor.sub_}
_MAY_USE_BATCH = (
    "forward() computes a penalty from it after reading values of the batch, or with some of them, so the penalty may "
    "depend on the records. Compute it in the loop, and add it to the loss there."
)


class Trace(TorchFunctionMode):
    """Sorts tensors into shared ones, data and constants, and marks each operation in which the first two meet.

    That operation gets its weights detached, so autograd computes no ordinary weight gradient. Mistaking data for a
    constant costs time, and the reverse is refused by the probe; neither can give a wrong gradient.
    """

    def __init__(
        self,
        shared: dict[int, Shared],
        frozen: dict[int, Tensor],
        data: list[Tensor],
        mark: Callable[..., Tensor],
        earlier: dict[int, weakref.ref[Tensor]],
        from_batch: list[Tensor],
        differentiates: bool,
    ) -> None:
        super().__init__()
        self._shared, self._frozen, self._mark = shared, frozen, mark
        self._shared.update({id(known.tensor): known for known in shared.values()})
        self._data = {id(tensor): weakref.ref(tensor) for tensor in data}
        self.operations: set[str] = set()  # that were applied to data, with a gradient or without
        self._earlier, self._arguments = earlier, set(self._data)  # `earlier` were computed from other batches
        self.read_earlier = False
        # Of the batch, but with no rows for its examples. They count as constants, except in a penalty on the weights.
        self._from_batch = {id(tensor): weakref.ref(tensor) for tensor in from_batch}
        self._has_read, self._differentiates = False, differentiates  # the loop may take the gradient of an input
        self._with_gradient: list[weakref.ref[Tensor]] = []

    def made_from_batch(self) -> list[Tensor]:
        """All that is still alive, as where a hook has kept an activation."""
        found = (one() for one in (*self._data.values(), *self._from_batch.values(), *self._with_gradient))
        return [tensor for tensor in found if tensor is not None]

    def is_penalty(self, tensor: Tensor) -> bool:
        """Whether this is one number that was computed from many weights, and from no data."""
        known = self._shared.get(id(tensor))
        return known is not None and tensor.ndim == 0 and sum(map(Tensor.numel, known.leaves)) > 1

    def results(self) -> dict[int, Tensor]:
        """The tensors without a gradient that were computed from the data, and are still alive."""
        found = {key: one() for key, one in self._data.items() if key not in self._arguments}
        return {key: tensor for key, tensor in found.items() if tensor is not None}

    def fork(self, mark: Callable[..., Tensor] | None = None) -> "Trace":
        """A trace that sorts tensors as this one does now, for repeating what comes next."""
        twin = copy.copy(self)
        twin._shared, twin._data, twin.operations = dict(self._shared), dict(self._data), set()
        twin._from_batch, twin._with_gradient = dict(self._from_batch), []
        twin._mark = mark or self._mark
        return twin

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _NO_VALUES:
            return func(*args, **kwargs)
        if func in OPENED:
            with self:
                return OPENED[func](*args, **kwargs)
        check_operation(func, args, kwargs)
        if func is Tensor.__getitem__ and id(args[0]) in self._shared and _is_number(args[1]):
            args = (args[0], int(args[1]))  # picks one expert's weights, whichever rows then meet them
        if self._frozen:
            args, kwargs = nested.replace((args, kwargs), lambda tensor: self._frozen.get(id(tensor), tensor))
        operands = nested.operands(args[:1]) if func in VALUES_OF_FIRST else nested.operands((*args, *kwargs.values()))
        shared = {id(tensor): self._shared[id(tensor)] for tensor in operands if id(tensor) in self._shared}
        if self._earlier:
            self.read_earlier |= any(self._earlier.get(id(one), lambda: None)() is one for one in operands)
        has_data = any(self._is_data(tensor) for tensor in operands if id(tensor) not in shared)
        self._has_read |= provenance.reads(func, args)
        if not shared:
            result = mean_loss(func, args, kwargs, self._mark) if func in MEAN_LOSSES else func(*args, **kwargs)
            if has_data and isinstance(result, Tensor) and result.numel() == 1 and self._may_scale(func, operands):
                provenance.mark([result], _MAY_USE_BATCH)
        elif has_data and func in _SUMS and self._adds_penalty(operands, shared):
            result = func(*args, **kwargs)
            self._shared.pop(id(result), None)
        elif _in_place(func, args, kwargs):
            result = self._mutate(func, args, kwargs, shared, has_data)
        elif has_data and torch.is_grad_enabled():
            result = self._meet(func, func, args, kwargs, shared)
        else:
            result = self._derive(func, args, kwargs, shared)
        if has_data:
            self.operations.add(getattr(func, "__name__", ""))
            for tensor in nested.operands([args[0] if result is None else result]):
                self._taint(tensor)
        else:
            self._follow(operands, nested.operands([args[0] if result is None and args else result]))
        return result

    def _may_scale(self, func: Any, operands: list[Tensor]) -> bool:
        """Whether the batch may have a say in a factor on a loss, and so on any penalty in it."""
        constants = [one for one in operands if not one.requires_grad]
        is_known = (self._is_data(one) or self._is_from_batch(one) for one in constants)
        return any(is_known) or (self._has_read and func not in _SUMS)

    def _adds_penalty(self, operands: list[Tensor], shared: dict[int, Shared]) -> bool:
        is_term = (self.is_penalty(one) if id(one) in shared else one.requires_grad for one in operands)
        return all(is_term) and not any(one.ndim for one in operands)

    def _follow(self, operands: list[Tensor], results: list[Tensor]) -> None:
        if is_from_batch := any(map(self._is_from_batch, operands)):
            self._from_batch.update({id(one): weakref.ref(one) for one in results if id(one) not in self._shared})
        if is_from_batch or self._has_read:
            provenance.mark((one for one in results if id(one) in self._shared), _MAY_USE_BATCH)

    def _is_from_batch(self, tensor: Tensor) -> bool:
        return type(tensor) is FromBatch or self._from_batch.get(id(tensor), lambda: None)() is tensor

    def _is_data(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or ((known := self._data.get(id(tensor))) is not None and known() is tensor)

    def _taint(self, tensor: Tensor) -> None:
        if tensor.requires_grad:
            self._with_gradient.append(weakref.ref(tensor))
        else:
            self._data[id(tensor)] = weakref.ref(tensor)
            if tensor._base is not None:
                self._data[id(tensor._base)] = weakref.ref(tensor._base)

    def _meet(self, func: Any, ruled_as: Any, args: Any, kwargs: Any, shared: dict[int, Shared]) -> Any:
        name, use, mark = _describe(ruled_as, shared), None, self._mark
        rule_args, rule_kwargs = nested.replace((args, kwargs), lambda t: shared.get(id(t), t))
        if func in LAYERS and not self._differentiates and (recurrence := Recurrence.of(func, rule_args, rule_kwargs)):
            return recurrence.run(lambda output, use: self._mark(output, name, use))
        if rule := RULES.get(ruled_as):
            with suppress(TypeError):  # an overload or keyword that the rule doesn't know
                use = rule(*rule_args, **rule_kwargs)
        if self._differentiates:
            second = SecondOrder(func, ruled_as, (args, kwargs), shared, name, has_rule=use is not None)
            args, kwargs = second.arguments

            def mark(output: Tensor, name: str, use: Use) -> Tensor:
                return self._mark(output, name, second.covering(use))

        if use is None:
            return fallback.run(func, (args, kwargs), shared, name, mark)
        args, kwargs = _substitute(args, kwargs, {key: one.tensor.detach() for key, one in shared.items()})
        return mark(func(*args, **kwargs), name, use)

    def _derive(self, func: Any, args: Any, kwargs: Any, shared: dict[int, Shared]) -> Any:
        values, named = _substitute(args, kwargs, {key: one.tensor for key, one in shared.items()})
        result = func(*values, **named)
        for tensor in nested.operands([result]):
            if tensor.requires_grad and id(tensor) not in self._shared:
                self._shared[id(tensor)] = Shared.derived(tensor, func, args, kwargs, shared)
        return result

    def _mutate(self, func: Any, args: Any, kwargs: Any, shared: dict[int, Shared], has_data: bool) -> Any:
        """An in-place operation: run it on a copy, which can be marked, and write that back."""
        target = args[0]
        before = shared.get(id(target))
        if before is not None and (isinstance(before.tensor, StandIn) or target._is_view()):
            raise PrivacyError(
                f"The forward pass changes a parameter, or a view of one, in place ({_describe(func, shared)}). "
                "Such a change carries no noise, and this one may depend on the data. Compute the new weight without "
                "storing it, or change it between steps from public values, inside `with optimizer.public():`."
            )
        if not torch.is_grad_enabled():
            return self._derive(func, args, kwargs, shared)
        draft, others = target.clone(), {key: one for key, one in shared.items() if one is not before}
        if before is not None:
            before.tensor = target.clone()  # earlier uses keep the history that they saw
            others[id(draft)] = Shared(draft.clone(), leaves=before.leaves, slow=before.slow, looks_up=before.looks_up)
            del self._shared[id(target)]
            target.detach_()

        def on_copy(first: Tensor, *rest: Any, **named: Any) -> Tensor:
            func(copy := first.clone(), *rest, **named)
            return copy

        if has_data:
            twin = getattr(Tensor, func.__name__.removesuffix("_"), func)
            target.copy_(self._meet(on_copy, twin, (draft, *args[1:]), kwargs, others))
        else:
            changed = self._derive(on_copy, (draft, *args[1:]), kwargs, others)
            self._shared[id(target)] = Shared(target.copy_(changed), leaves=self._shared[id(changed)].leaves)
        return None if func is Tensor.__setitem__ else target


def _is_number(index: Any) -> bool:
    return isinstance(index, Tensor) and index.ndim == 0 and index.dtype == torch.int64


def _substitute(args: Any, kwargs: Any, values: dict[int, Tensor]) -> tuple[Any, Any]:
    def swap(tensor: Tensor) -> Tensor:
        return values.get(id(tensor), tensor)

    return nested.replace(args, swap), nested.replace(kwargs, swap) if kwargs else kwargs


def _in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    mutates = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
    return bool(args) and isinstance(args[0], Tensor) and (mutates or bool(kwargs.get("inplace")))


def _describe(func: Any, shared: dict[int, Shared]) -> str:
    names = dict.fromkeys(leaf.label for one in shared.values() for leaf in one.leaves.values())
    return f"{getattr(func, '__name__', 'an operation')}({', '.join(names)})"
