"""Writes to the model that its forward pass computes from the model alone, as when it normalises a weight in place.

The number of passes can depend on the data. So such a write is taken out of the pass, and the engine repeats its
operations once for each update. No record can reach those: their operands are parameters, buffers and fixed numbers.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from privacy.core import nested
from privacy.core.guard import METADATA, written_by
from privacy.errors import PrivacyError
from privacy.tracing.provenance import reads

_SAME_MEMORY = {Tensor.data.__get__, Tensor.detach, torch.detach}  # type: ignore[attr-defined]
_VIEWS = {"__getitem__", "view", "reshape", "flatten", "t", "transpose", "narrow", "select", "squeeze", "unsqueeze"}
_WATCHED_PASSES = 2  # of each kind, unless a write is found


class ChangingWriteError(PrivacyError):
    """The numbers in a write differ from one pass to another."""

    was_applied = False  # the model holds the result of an earlier pass's numbers


@dataclass(frozen=True)
class _Value:
    """A parameter or buffer by its name, or a result by its number. `memory` is the key of what it is a view of."""

    key: str | int
    memory: str | int

    def __repr__(self) -> str:
        return self.memory if isinstance(self.memory, str) else "a result"


@dataclass(frozen=True)
class _Operation:
    function: Callable[..., Any]
    arguments: Any  # with a `_Value` for each tensor
    operands: list[_Value]
    results: list[_Value]
    written: list[_Value]


class WeightWrites:
    """All that the forward passes of `module` were found to make."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._programs: dict[frozenset[Any], list[_Operation]] = {}  # by the names that each writes to
        self._passes = Counter[Any]()
        self.new: list[list[_Operation]] = []  # which have yet to be applied for the first time

    def without(self, function: Callable[..., Any], kind: Any, *, may_learn: bool = True) -> Callable[..., Any]:
        """`function`, less its writes. Those that are new are added to `new`."""
        if not self._programs:
            if not may_learn or self._passes[kind] >= _WATCHED_PASSES:
                return function
            self._passes[kind] += 1

        def call(*args: Any, **kwargs: Any) -> Any:
            with _Recording(self._module) as recording:
                output = function(*args, **kwargs)
            if program := recording.program():
                self._learn(program, may_learn)
            return output

        return call

    @torch.no_grad()
    def apply(self, *, only_new: bool = False) -> None:
        programs, self.new = self.new if only_new else list(self._programs.values()), []
        for program in programs:
            values: dict[Any, Tensor] = _state(self._module)
            for operation in program:
                args, kwargs = _filled(operation.arguments, values)
                results = nested.operands([operation.function(*args, **kwargs)])
                values.update({one.key: result for one, result in zip(operation.results, results, strict=False)})

    def _learn(self, program: list[_Operation], may_learn: bool) -> None:
        names = frozenset(one.memory for step in program for one in step.written if isinstance(one.memory, str))
        if names not in self._programs and may_learn:
            self._programs[names] = program
            self.new.append(program)
        if _form(program) != _form(self._programs.get(names, [])):
            error = ChangingWriteError(
                f"The forward pass changes {', '.join(sorted(names))} by numbers that differ from one pass to another, "
                "or that came from the loop, so they may depend on the data. Make that change between steps, inside "
                "`with optimizer.public():`."
            )
            error.was_applied = names in self._programs
            raise error


class _Recording(TorchFunctionMode):
    """Notes each operation on the model's own tensors alone, and skips those that write to one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._known = {id(one): (weakref.ref(one), _Value(name, name)) for name, one in _state(module).items()}
        self._operations: list[_Operation] = []
        self._numbers, self._has_read = itertools.count(), False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self._has_read |= reads(func, args)  # from here on, Python's numbers and branches may depend on the data
        if func in METADATA or self._has_read:
            return func(*args, **kwargs)
        operands = [self._value(one) for one in nested.operands((*args, *kwargs.values()))]
        targets = written_by(func, args, kwargs) if _sets_values(func) else []
        written = [value for value in map(self._value, targets) if value]
        if not operands or None in operands:
            spoilt = {value.memory for value in written}
            if spoilt:
                self._known = {key: one for key, one in self._known.items() if one[1].memory not in spoilt}
            return func(*args, **kwargs)
        arguments = nested.replace((args, kwargs), self._value)
        if any(isinstance(value.memory, str) for value in written):
            result = None if func.__name__ in ("__set__", "__setitem__") else targets[0]
        else:
            result = func(*args, **kwargs)
        results = [self._learn(one, func, operands[0]) for one in nested.operands([result])]
        self._operations.append(_Operation(func, arguments, operands, results, written))  # type: ignore[arg-type]
        return result

    def program(self) -> list[_Operation]:
        """The writes, and the operations that they need."""
        kept, needed = [], set[Any]()
        for step in reversed(self._operations):
            writes = any(isinstance(one.memory, str) or one.memory in needed for one in step.written)
            if writes or any(one.key in needed for one in step.results):
                kept.append(step)
                needed |= {part for one in step.operands for part in (one.key, one.memory) if isinstance(part, int)}
        return kept[::-1]

    def _value(self, tensor: Tensor) -> _Value | None:
        reference, value = self._known.get(id(tensor), (None, None))
        return value if reference is not None and reference() is tensor else None

    def _learn(self, result: Tensor, func: Callable[..., Any], first: Any) -> _Value:
        if known := self._value(result):
            return known
        with torch._C.DisableTorchFunction():
            is_view, base = result._is_view(), result._base
        number, parent = next(self._numbers), None if base is None else self._value(base)
        if func in _SAME_MEMORY or (is_view and func.__name__ in _VIEWS):
            parent = first
        self._known[id(result)] = weakref.ref(result), (value := _Value(number, parent.memory if parent else number))
        return value


def _sets_values(func: Callable[..., Any]) -> bool:
    if getattr(func, "__name__", "") == "__set__":
        return func == Tensor.data.__set__  # type: ignore[attr-defined]
    return func not in (Tensor.requires_grad_, Tensor.detach_)


def _state(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def _filled(value: Any, tensors: dict[Any, Tensor]) -> Any:
    if isinstance(value, _Value):
        return tensors[value.key]
    if isinstance(value, dict):
        return {key: _filled(item, tensors) for key, item in value.items()}
    return type(value)(_filled(item, tensors) for item in value) if type(value) in (list, tuple) else value


def _form(program: list[_Operation]) -> list[tuple[Any, str]]:
    return [(step.function, repr(step.arguments)) for step in program]
