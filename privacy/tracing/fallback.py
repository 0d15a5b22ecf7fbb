"""The slow path, for an operation with no rule: one backward pass through that operation for each example."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from privacy.core import nested
from privacy.core.factors import Dense, precise
from privacy.core.rules import Contributions, Use
from privacy.core.sample_index import SampleAxis
from privacy.errors import PrivacyError
from privacy.tracing.layouts import rows_of
from privacy.tracing.shared import Shared


class Private(torch.nn.Parameter):
    """A copy of a shared tensor that only one slow operation uses."""


def run(
    function: Callable[..., Any],
    arguments: tuple[Any, Any],
    shared: dict[int, Shared],
    name: str,
    mark: Callable[[Tensor, str, Use], Tensor],
) -> Any:
    """Call `function` on `arguments`, among which `shared` names the shared tensors by id, and mark its outputs."""
    leaves = {key: Private(operand.tensor.detach()) for key, operand in shared.items()}
    args, kwargs = nested.replace(arguments, lambda tensor: leaves.get(id(tensor), tensor))
    poison: list[Tensor] = []
    if any(tensor is not _cleaned(tensor) for tensor in nested.tensors(arguments) if id(tensor) not in shared):
        # 0 × NaN would carry one example's NaN into all the others' gradients. Run on clean inputs, and put the
        # NaNs back into the outputs, from where they reach only their own example.
        with torch.no_grad():
            poison = nested.tensors(function(*args, **kwargs))
        args, kwargs = nested.replace((args, kwargs), _cleaned)
    operands = [(shared[key], leaf) for key, leaf in leaves.items()]

    def marked(output: Tensor) -> Tensor:
        original = poison.pop(0) if poison else None
        if not output.requires_grad:
            return output
        output = mark(output, name, Use(partial(contribute, name, get_gradient_edge(output), operands)))
        return output if original is None else output + (original - original)

    return nested.replace(function(*args, **kwargs), marked)


def _cleaned(tensor: Tensor) -> Tensor:
    """Without NaN and +∞. −∞ stays, since masks use it."""
    if isinstance(tensor, Private) or not tensor.is_floating_point() or tensor.layout != torch.strided:
        return tensor
    finite = tensor < torch.inf
    return tensor if finite.all() else tensor.where(finite, 0)


def contribute(
    name: str, output: GradientEdge, operands: list[tuple[Shared, Private]], gradient: Tensor, rows: SampleAxis
) -> Contributions:
    count, leaves = rows.samples.count, [leaf for _, leaf in operands]
    stacks = [precise(leaf.new_zeros(count, *leaf.shape)) for leaf in leaves]
    spoilt = 0
    for example in range(count):
        own = rows_of(example, rows, gradient)
        parts = torch.autograd.grad([output], leaves, [own], retain_graph=True, allow_unused=True)
        for stack, part in zip(stacks, parts, strict=True):
            if part is not None:
                stack[example] = part.to_dense()
        spoilt += bool(own.isfinite().all() and not all(stack[example].isfinite().all() for stack in stacks))
    if spoilt and count > 1:
        raise PrivacyError(
            f"{name} has no rule of its own, and a NaN or infinity inside it can't be traced to one example. "
            "Clean the input, or lower the learning rate."
        )
    for (operand, _), stack in zip(operands, stacks, strict=True):
        operand.slow.update(operand.leaves)
        yield from operand.receive(Dense(stack))
