"""Tensors that every example shares: parameters, and whatever is computed from them without any data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privacy.core.factors import Dense, Factor, Outer, precise
from privacy.core.rules import Contributions, Weight
from privacy.core.sample_index import SampleAxis
from privacy.tracing.layouts import rows_of

_COPIES = {Tensor.to, Tensor.type_as, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.contiguous, Tensor.clone}
_BROADCASTS = {Tensor.expand, Tensor.expand_as, Tensor.broadcast_to, torch.broadcast_to, Tensor.repeat}


class StandIn(torch.nn.Parameter):
    """What the forward pass gets in place of the parameter named `label`: its value, or DiSK's look-ahead."""

    label: str
    parameter: Tensor


@dataclass(eq=False)
class Shared(Weight):
    """`tensor` has an autograd graph of its own, which leads to a stand-in leaf for each parameter in `leaves`.

    That graph can carry any per-example gradient back to the parameters. The optional fields are short cuts that
    avoid it, and with it the need to form the gradients.
    """

    leaves: dict[Tensor, StandIn] = field(default_factory=dict)  # parameter -> its stand-in
    expands: "Shared | None" = None  # `tensor` is this one, broadcast
    looks_up: "tuple[Shared, Tensor, int | None] | None" = None  # table, ids and padding id
    slow: set[Tensor] = field(default_factory=set)  # the step's parameters that took a slow path

    @classmethod
    def of(cls, parameter: Tensor, value: Tensor, label: str, slow: set[Tensor]) -> "Shared":
        leaf = StandIn(value.detach())
        leaf.label, leaf.parameter = label, parameter
        return cls(leaf, parameter, leaves={parameter: leaf}, slow=slow)

    @classmethod
    def derived(cls, tensor: Tensor, func: Any, args: Any, kwargs: Any, operands: dict[int, "Shared"]) -> "Shared":
        """`tensor` came from `func(*args, **kwargs)`, whose shared arguments are `operands`, by id."""
        source = next(iter(operands.values()))
        leaves = {parameter: leaf for one in operands.values() for parameter, leaf in one.leaves.items()}
        made, origin = cls(tensor, leaves=leaves, slow=source.slow), source.tensor
        if len(operands) > 1:
            return made
        if func is F.embedding and tensor.ndim > 1:
            made.looks_up = (source, args[0], kwargs.get("padding_idx"))
        elif func in _COPIES:
            made.parameter, made.transposed, made.looks_up = source.parameter, source.transposed, source.looks_up
        elif func in _BROADCASTS:
            if all(old in (1, new) for old, new in zip(origin.shape[::-1], tensor.shape[::-1], strict=False)):
                made.expands = source
        elif origin.ndim == 2 and tensor._is_view() and _geometry(tensor) == _geometry(origin.T):
            made.parameter, made.transposed = source.parameter, not source.transposed
        return made

    def receive(self, factor: Factor) -> Contributions:
        """Turn per-example gradients of `tensor` into those of the parameters."""
        if self.parameter is not None and (not self.transposed or isinstance(factor, Outer)):
            yield from super().receive(factor)
        else:
            if not isinstance(factor, Dense):
                self.slow.update(self.leaves)
                factor = factor.dense()
            pulled = self._pull(factor.values, batched=True)
            yield from ((parameter, Dense(precise(values))) for parameter, values in pulled.items())

    def receive_each(self, count: int, gradient_of: Callable[[int], Tensor]) -> Contributions:
        """The slow path: `gradient_of(i)` is example i's gradient of `tensor`."""
        self.slow.update(self.leaves)
        each = [self._pull(gradient_of(example), batched=False) for example in range(count)]
        yield from ((name, Dense(precise(torch.stack([one[name] for one in each])))) for name in each[0])

    def receive_broadcast(self, gradient: Tensor, rows: SampleAxis, shape: tuple[int, ...] = ()) -> Contributions:
        """`gradient` is that of `tensor` after it was viewed as `shape`, if given, and broadcast."""
        if self.expands is not None and not shape:
            yield from self.expands.receive_broadcast(gradient, rows)
            return
        if self.looks_up is not None and not shape and gradient.shape[-1] == self.tensor.shape[-1]:
            table, ids, padding = self.looks_up
            if rows.dim != gradient.ndim - 1:
                yield from table.receive_lookup(ids.expand(gradient.shape[:-1]), gradient, rows, padding)
                return
        own, count = self.tensor.shape, rows.samples.count
        shape = (1,) * (gradient.ndim - len(shape or own)) + (shape or tuple(own))
        if rows.dim is not None and shape[rows.dim] > 1:  # it has rows for each example, rather than one for all
            yield from self.receive_each(count, lambda i: rows_of(i, rows, gradient).sum_to_size(shape).reshape(own))
            return
        yield from super().receive_broadcast(gradient, rows, shape)

    def _pull(self, gradient: Tensor, *, batched: bool) -> dict[Tensor, Tensor]:
        pulled = torch.autograd.grad(
            self.tensor,
            list(self.leaves.values()),
            gradient.to(self.tensor.dtype),
            retain_graph=True,
            allow_unused=True,
            is_grads_batched=batched,
        )
        return {name: values for name, values in zip(self.leaves, pulled, strict=True) if values is not None}


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
