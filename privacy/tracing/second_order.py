"""Per-example gradients of a penalty on the gradient of an input, as in WGAN-GP (Gulrajani et al., arXiv 1704.00028).

An operation y = f(x, W) runs with W detached. With `create_graph=True`, its backward pass computes s = (∂y/∂x)ᵀ g,
which is a second operation on W. So s is marked too, and its share of an example's gradient joins that one's clip.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from privacy.core import nested
from privacy.core.factors import precise
from privacy.core.randomness import is_torch_state, torch_state
from privacy.core.rules import Contributions, Use
from privacy.core.sample_index import SampleAxis
from privacy.errors import PrivacyError
from privacy.tracing import fallback
from privacy.tracing.rules import RULES
from privacy.tracing.shared import Shared
from privacy.tracing.tape import Site, TwiceDifferentiable, tap

_ADDITIVE = {torch.add, Tensor.add, torch.sub, Tensor.sub, torch.cat, torch.concat}  # s doesn't depend on W
# Linear in x and in W, with the place of x among the arguments. W comes next.
_BILINEAR = {
    **dict.fromkeys([F.linear, F.conv1d, F.conv2d, F.conv3d, torch.matmul, Tensor.matmul, Tensor.__matmul__], 0),
    **dict.fromkeys([F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d, torch.mm, Tensor.mm], 0),
    **dict.fromkeys([torch.addmm, Tensor.addmm], 1),
}


@dataclass
class _Operation:
    """In `arguments`, each of `blanks` stands for a data operand that has a gradient."""

    function: Callable[..., Any]
    arguments: tuple[Any, Any]
    blanks: list[Tensor]
    shared: dict[int, Shared]
    name: str
    weight: Shared | None = None  # if it is bilinear, and has a rule

    def filled(self, inputs: list[Tensor], weights: dict[int, Any]) -> tuple[Any, Any]:
        values = dict(zip(map(id, self.blanks), inputs, strict=True)) | weights
        return nested.replace(self.arguments, lambda tensor: values.get(id(tensor), tensor))


class SecondOrder:
    """For one operation on weights. Call it on `arguments`, and mark its outputs with the uses from `covering`."""

    def __init__(
        self, function: Any, ruled_as: Any, arguments: Any, shared: dict[int, Shared], name: str, has_rule: bool
    ) -> None:
        args, operands = arguments[0], nested.tensors(arguments)
        inputs = list({id(one): one for one in operands if one.requires_grad and id(one) not in shared}.values())
        self.arguments, self._outputs, self._is_random = arguments, 0, False
        self._gradients: dict[int, tuple[Site, Tensor]] = {}  # by output, during a backward pass with create_graph
        if ruled_as in _ADDITIVE or not inputs:
            return
        blanks = [torch.empty(0) for _ in inputs]
        self._operation = _Operation(function, _swapped(arguments, inputs, blanks), blanks, shared, name)
        place = _BILINEAR.get(function) if has_rule and len(inputs) == 1 else None
        if place is not None and len(args) > place + 1 and args[place] is inputs[0]:
            self._operation.weight = shared.get(id(args[place + 1]))
        self.arguments = _swapped(arguments, inputs, _Inputs.apply(self, self._operation.weight is None, *inputs))
        self._random = torch_state()

    def covering(self, use: Use) -> Use:
        if hasattr(self, "_random"):
            self._is_random = not is_torch_state(self._random)
            del self._random
        self.arguments, self._outputs = None, self._outputs + 1
        return TwiceDifferentiable(use.contribute, use.saved, use.fixed, partial(self._receive, self._outputs - 1))

    def _receive(self, output: int, site: Site, gradient: Tensor) -> None:
        if self._is_random:
            raise PrivacyError(
                f"{site.name} draws at random, so it can't be differentiated twice. Turn off that layer's dropout, "
                "or train with private_steps."
            )
        if hasattr(self, "_operation"):
            self._gradients[output] = site, gradient

    def marked(self, slopes: tuple[Tensor | None, ...], inputs: Callable[[], Any]) -> tuple[Tensor | None, ...]:
        received, self._gradients = self._gradients, {}
        if not received or not torch.is_grad_enabled():
            return slopes
        operation, (site, _) = self._operation, next(iter(received.values()))
        gradients = tuple(gradient for _, gradient in received.values())

        def use(index: int) -> Use:
            if operation.weight is not None and site.use is not None:
                return Use(partial(_by_rule, operation), gradients, site.use.fixed)
            return Use(partial(_by_autograd, operation, list(received), index), (*inputs(), *gradients))

        name = f"the gradient of the input of {operation.name}"
        return tuple(
            None if slope is None else tap(slope, name, use(index), site.call, in_forward=False)
            for index, slope in enumerate(slopes)
        )


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, second: SecondOrder, saves: bool, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.second = second
        ctx.save_for_backward(*(one.detach() for one in inputs if saves))
        ctx.set_materialize_grads(False)
        return tuple(one.detach() for one in inputs)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.second.marked(slopes, lambda: ctx.saved_tensors)


def _by_rule(operation: _Operation, upstream: Tensor, rows: SampleAxis, gradient: Tensor) -> Contributions:
    """⟨u, s⟩ = ⟨g, f(u, W)⟩, so the operation's own rule applies, with u for its input and no bias."""
    weights = {key: one if one is operation.weight else one.tensor.detach() for key, one in operation.shared.items()}
    args, kwargs = operation.filled([upstream], weights)
    use = RULES[operation.function](*args, **kwargs)
    assert use is not None
    return use.contribute(gradient, rows, upstream)


def _by_autograd(
    operation: _Operation, outputs: list[int], index: int, upstream: Tensor, rows: SampleAxis, *saved: Tensor
) -> Contributions:
    inputs = [precise(one).detach().requires_grad_() for one in saved[: len(operation.blanks)]]
    leaves = {key: fallback.Private(precise(one.tensor.detach())) for key, one in operation.shared.items()}
    with torch.enable_grad():
        args, kwargs = operation.filled(inputs, leaves)
        results = [one for one in nested.tensors(operation.function(*args, **kwargs)) if one.requires_grad]
        chosen, gradients = [results[output] for output in outputs], saved[len(inputs) :]
        (slope,) = torch.autograd.grad(chosen, inputs[index], gradients, create_graph=True, allow_unused=True)
    if slope is not None and slope.requires_grad:
        operands = [(operation.shared[key], leaf) for key, leaf in leaves.items()]
        yield from fallback.contribute(operation.name, get_gradient_edge(slope), operands, upstream, rows)


def _swapped(arguments: Any, old: list[Tensor], new: Any) -> Any:
    values = dict(zip(map(id, old), new, strict=True))
    return nested.replace(arguments, lambda tensor: values.get(id(tensor), tensor))
