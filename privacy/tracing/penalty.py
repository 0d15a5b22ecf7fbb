"""Terms of a loss that depend on the weights alone, such as FedProx's or an L1 penalty.

The weights are private already, so their gradient joins the step's after the noise, as weight decay does. Nothing clips
it, so a term counts only where the whole batch was followed and none of it was seen to come near. What can't be
followed, such as its size, is left to `SpotCheck.confirm_penalty`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from privacy.core import nested
from privacy.core.factors import precise
from privacy.core.mechanism import Means
from privacy.errors import PrivacyError
from privacy.tracing import provenance
from privacy.tracing.graph import Graph, inputs_of, operation, saved_by
from privacy.tracing.shared import StandIn

OUTSIDE = "{} got a gradient from outside the model's forward pass, which can't be clipped. {}"
_NOT_A_TERM = (
    "Use it inside forward(), and outside any custom autograd.Function. A penalty on the weights must be a term of its "
    "own, added after the batch's mean: loss + 0.1 * penalty."
)
TAKEN_OUT = (
    "The loss has a penalty on the weights, which isn't clipped and so must depend on no record. Before it was added, "
    "the loop took values out of the batch or the loss, as .item(), .numpy(), an `if`, a mask or a running total does. "
    "That is allowed after the model's first call on the batch, if the penalty stays what the function given to "
    "engine.validate made of it before that call, and that function takes no values out itself. Otherwise do it after "
    "backward(), or train with private_steps."
)
_SUMS = {"Add", "Sub", "Rsub", "Neg", "Alias", "Clone", "ToCopy", "Mean", "Sum", "Squeeze", "View", "LossScale", "_Tap"}


@dataclass
class Penalty:
    """The gradient of a loss's weight-only terms, and their `form`: the operations and the numbers in them."""

    gradients: dict[Tensor, Tensor]
    form: tuple[Any, ...]

    def __add__(self, other: "Penalty") -> "Penalty":
        both = {key: self.gradients[key] + other.gradients[key] for key in self.gradients.keys() & other.gradients}
        return Penalty(self.gradients | other.gradients | both, self.form + other.form * (other.form != self.form))

    def added_to(self, means: Means, weight: float) -> Means:
        for parameter, noisy in means:
            yield (
                parameter,
                noisy.add_(self.gradients[parameter], alpha=weight) if parameter in self.gradients else noisy,
            )

    def taken_from(self, loss: Tensor) -> Tensor:
        """`loss`, less a linear term that has this gradient."""
        return loss - sum((parameter * gradient).sum() for parameter, gradient in self.gradients.items())


class Coefficients:
    """A run's penalties from step to step. Python's numbers can't be followed, so only a change in them shows."""

    def __init__(self) -> None:
        self._last: tuple[Any, ...] | None = None
        self.have_changed = False

    def note(self, penalty: Penalty | None) -> None:
        form = penalty.form if penalty else ()
        self.have_changed |= self._last not in (None, form)
        self._last = form


def is_same_penalty(one: Penalty | None, other: Penalty | None) -> bool:
    first, second = (side.gradients if side else {} for side in (one, other))
    return first.keys() == second.keys() and all(
        (first[key] - second[key]).nan_to_num(0).norm() <= 1e-5 * first[key].nan_to_num(0).norm() for key in first
    )


class Terms:
    """The weight-only terms in `graph`, which is left without them. Any other path to a weight is refused.

    `follow_a_read` says that Python had read values of the batch before they joined the loss.
    """

    def __init__(self, graph: Graph, names: dict[Tensor, str], followed: provenance.Followed) -> None:
        self._loss, self._form, self.follow_a_read = graph.loss, tuple[Any, ...](), False
        ends = [node for node in graph.nodes if _is_weight(getattr(node, "variable", None), names)]
        self._leaves = [node.variable for node in ends]
        if not ends:
            return
        users = defaultdict(list)
        for node in graph.nodes:
            for child, _ in node.next_functions:
                users[child].append(node)
        private = _above((node for node in graph.nodes if hasattr(node, "site") or provenance.mark_on(node)), users)
        weighted = _above(ends, users)
        trunk = [node for node in graph.nodes if node in weighted and node in private]
        own = [node for node in graph.nodes if node in weighted and node not in private]
        if faulty := [node for node in trunk if provenance.mark_on(node) or not _only_adds_up(node)]:
            deepest = min(faulty, key=lambda node: (not provenance.mark_on(node), node._sequence_nr()))
            if isinstance(cause := provenance.mark_on(deepest), provenance.Unmatched):
                raise PrivacyError(cause)
            leaf = next(end.variable for end in ends if deepest in _above([end], users))
            raise PrivacyError(OUTSIDE.format(_name(leaf, names), cause or _NOT_A_TERM))
        inside = set(own)
        for node in (node for node in own if _is_opaque(node)):
            leaf = next(end.variable for end in ends if node in _above([end], users))
            raise PrivacyError(OUTSIDE.format(_name(leaf, names), provenance.USES_BATCH))
        joins = (node for node in trunk if not _is_plain_sum(node) or any(at.node in inside for at in inputs_of(node)))
        _require_followed(followed)
        if (read := followed.first_read) is not None:
            self.follow_a_read = any(node._sequence_nr() >= read for node in (*inside.difference(ends), *joins))
        self._form = tuple(part for node in (*trunk, *own) for part in _numbers(node))
        graph.leave_out(inside)

    def gradient(self, gradient: Tensor | None, weight: float) -> Penalty | None:
        if not self._leaves:
            return None
        found: dict[Tensor, Tensor] = {}
        parts = torch.autograd.grad(self._loss, self._leaves, gradient, retain_graph=True, allow_unused=True)
        for leaf, part in zip(self._leaves, parts, strict=True):
            if part is not None:
                parameter = leaf.parameter if isinstance(leaf, StandIn) else leaf
                found[parameter] = weight * precise(part.to_dense()) + found.get(parameter, 0)
        return Penalty(found, self._form)


def settled(found: Penalty, beforehand: Penalty | None) -> Penalty:
    """For a penalty that follows a read, the gradient from before it, which not even rounding ties to the batch."""
    if beforehand is None or not is_same_penalty(found, beforehand):
        raise PrivacyError(TAKEN_OUT)
    return Penalty(beforehand.gradients, found.form)


def _require_followed(followed: provenance.Followed) -> None:
    if not followed.is_whole:
        raise PrivacyError(
            "The loss has a penalty on the weights, which isn't clipped and so must depend on no record. That can be "
            "seen only for one of the loader's two latest batches, and if it holds only tensors. Have collate_fn "
            "leave out texts and arrays, or train with private_steps, which clips the penalty with each record."
        )
    if followed.was_lost or not followed.reached_model:
        raise PrivacyError(
            "The loss has a penalty on the weights, which isn't clipped and so must depend on no record. That can't be "
            "seen, since the batch reached the model by a route that hides it, such as Variable(x), torch.tensor(x), "
            "torch.as_tensor(x) or TorchScript. Use x.to(...), or convert it in the data set."
        )


def _is_weight(leaf: Tensor | None, names: dict[Tensor, str]) -> bool:
    return isinstance(leaf, StandIn) or leaf in names


def _name(leaf: Tensor, names: dict[Tensor, str]) -> str:
    return leaf.label if isinstance(leaf, StandIn) else names[leaf]


def _is_opaque(node: Any) -> bool:
    """Custom and compiled functions can take in the batch with no operation that shows it."""
    is_custom = isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"
    return is_custom or any(map(provenance.is_followed, nested.operands(saved_by(node))))


def _above(nodes: Iterable[Any], users: dict[Any, list[Any]]) -> set[Any]:
    """`nodes`, and all that lie between them and the loss."""
    waiting = list(found := set(nodes))
    while waiting:
        new = [user for user in users[waiting.pop()] if user not in found]
        found.update(new)
        waiting += new
    return found


def _only_adds_up(node: Any) -> bool:
    """Whether it passes a constant multiple of its gradient on, whatever the values."""
    name = operation(node)
    if any(size != 1 for like in node._input_metadata for size in like.shape) or (name == "_Tap" and node.site.use):
        return False
    if name == "Div":
        return all(child is None for child, _ in node.next_functions[1:])
    return name in _SUMS or (name == "Mul" and len(inputs_of(node)) == 1)


def _is_plain_sum(node: Any) -> bool:
    """Whether no number that the loop chose shows in the gradient that it passes on."""
    return operation(node) in _SUMS and getattr(node, "_saved_alpha", 1) == 1


def _numbers(node: Any) -> Iterator[Any]:
    name = operation(node)
    yield name, *(tuple(like.shape) for like in node._input_metadata)
    yield from (float(one) for one in saved_by(node) if isinstance(one, int | float))
    if name in ("Mul", "Div") and len(inputs_of(node)) == 1:
        is_first = node.next_functions[0][0] is None
        if (constant := torch.as_tensor(node._saved_self if is_first else node._saved_other)).numel() == 1:
            yield float(constant)
