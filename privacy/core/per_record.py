"""Each unit's gradient, from a loss that is never shown another unit.

A unit goes through `vmap` if it would by itself, and otherwise through plain autograd. So the way that it takes, like
its gradient, depends on no other unit, even where the loss behaves differently under `vmap`.
"""

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.weak import WeakIdKeyDictionary

from privacy.core import nested
from privacy.core.clipping import BatchGradients
from privacy.core.devices import Readback
from privacy.core.factors import Dense, precise
from privacy.core.fetch import GraphStack, Stack
from privacy.core.guard import Guard, address
from privacy.core.model_state import Attributes, StateWrittenError, Values, layer_problems
from privacy.core.ragged.mode import OnGraphs
from privacy.core.ragged.tensors import Ragged
from privacy.core.randomness import (
    PYTHON_WORDS,
    TORCH_WORDS,
    Source,
    generators_kept,
    seed_python_and_numpy,
    seed_torch,
)
from privacy.core.vectorized import Regroup, Vectorized, is_limit_of_vmap
from privacy.errors import PrivacyError

Loss = Callable[[nn.Module, Any], Tensor]
FLOAT16_SCALE = 256.0  # on the backward pass, against underflow. It is fixed, so it tells nothing of the data.
_STACKED = 1 << 22  # values of formed gradients that are clipped at once
_ONE_RECORD = (
    "The engine calls loss(model, batch) on one record at a time, so each tensor's first dimension is 1. The loss must "
    "keep no tensor from one call for later, as a metric or a log would."
)
_LOST = (
    "The loss uses a tensor that was computed from the weights outside it, or gives a custom function a parameter that "
    "it didn't get from the model. That part of the gradient would be lost. Take it from the model inside the loss, or "
    "detach it."
)


@dataclass(frozen=True)
class Point:
    """A unit's gradient is the sum, over points, of `weight` times its gradient where the parameters have `values`."""

    values: dict[Tensor, Tensor]
    weight: float = 1.0


def as_loss(loss: Callable[..., Tensor]) -> Loss:
    """From a function `loss(model, batch)` or `loss(batch)`, or a criterion for batches of (inputs, target)."""
    if not callable(loss):
        raise PrivacyError(f"loss must be a function loss(model, batch), or a criterion; got {type(loss).__name__}.")
    if not isinstance(loss, nn.Module) and getattr(loss, "__module__", "") != "torch.nn.functional":
        required = [one for one in inspect.signature(loss).parameters.values() if one.default is one.empty]
        takes_batch_alone = len(required) == 1 and required[0].kind != inspect.Parameter.VAR_POSITIONAL
        return (lambda _, batch: loss(batch)) if takes_batch_alone else loss

    def criterion(module: nn.Module, batch: Any) -> Tensor:
        if nested.is_graph(batch):
            return loss(module(batch.x, batch.edge_index, batch.batch), batch.y)
        if not isinstance(batch, list | tuple):
            raise TypeError("A criterion needs batches of (inputs, target). Pass a function loss(model, batch).")
        return loss(module(*batch[:-1]), batch[-1])

    return criterion


class PerRecordLoss:
    """`loss` on `module`, for one step. Use it inside `isolated`. `values` saves taking the module's again."""

    def __init__(
        self,
        module: nn.Module,
        loss: Callable[..., Tensor],
        points: list[Point],
        secret: Source,
        values: Values | None = None,
    ) -> None:
        if problems := list(layer_problems(module)):
            raise PrivacyError("\n".join(problems))
        self._module, self._loss, self._secret = module, as_loss(loss), secret
        self._points = [Point({key: one.detach() for key, one in at.values.items()}, at.weight) for at in points]
        self._parameters = list(points[0].values)
        self._device, self._caller = self._parameters[0].device, _Caller(module)
        self._names = [
            (f"{prefix}.{name}", parameter)
            for prefix, layer in self._caller.named_modules()
            for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in points[0].values
        ]
        self._values = values or Values(module)
        self._attributes = Attributes(module, loss) if isinstance(loss, nn.Module) else Attributes(module)
        self._slots = [
            (f"{prefix}.{name}".lstrip("."), layer, name, tensor)
            for prefix, layer in module.named_modules()
            for name, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        ]
        self._flags = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
        self._protected = {
            address(one): name for name, one in (*self._attributes.tensors, *self._values.tensors.items())
        }
        for label, parameter in self._names:
            self._protected |= {address(at.values[parameter]): label.partition(".")[2] for at in self._points}
        self._written = WeakIdKeyDictionary()
        # vmap calls the loss once for many units, so Python's and NumPy's draws are the same for all, on either path.
        self._shared_seed = secret.words(PYTHON_WORDS)
        self.losses: list[Tensor] = []  # of the units so far, at the last point. They carry no noise.
        self.why_slow: str | None = None
        self._differentiates = True
        self.made: list[weakref.ref[Tensor]] | None = None  # if a list, it gets what the loss makes under vmap

    @contextmanager
    def isolated(self, readback: Readback | None = None) -> Iterator[None]:
        """On leaving, the model and the global generators are as they were, or this or `readback` raises."""
        try:
            with generators_kept(), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
                yield
        except BaseException:
            readback = None  # which no step will read
            raise
        finally:
            torch.clear_autocast_cache()
            self._values.require_unchanged(readback)

    def gradients(self, stacks: list[Stack]) -> Iterator[tuple[BatchGradients, bool]]:
        """The gradients of some units at a time, and whether they are the last. Each unit is in exactly one."""
        waiting = [stack for stack in stacks if stack.count is not None]
        singles = [stack.batch for stack in stacks if stack.count is None]
        if len(waiting) >= 8 and sum(stack.count or 0 for stack in waiting) < 4 * len(waiting):
            self.why_slow = (
                "The records have many shapes, or differ in a value that isn't a tensor, such as a string id. Only "
                "those that are alike are computed together."
            )
        while waiting:
            stack = waiting.pop()
            try:
                found = [self._together(stack)]
            except Regroup as regroup:
                waiting += map(stack.take, regroup.parts or [])
                singles += stack.units() if regroup.parts is None else []
                continue
            yield found.pop(), not waiting and not singles
        if singles:
            self.why_slow = self.why_slow or "A batch holds more than tensors, plain values and homogeneous graphs."
        size = max(1, _STACKED // sum(parameter.numel() for parameter in self._parameters))
        for start in range(0, len(singles), size):
            yield self._one_by_one(singles[start : start + size]), start + size >= len(singles)

    def values(self, stacks: list[Stack]) -> list[Tensor]:
        """Each unit's loss, with no gradient. This isolates itself, and is the object's only use."""
        self._differentiates = False
        with self.isolated():
            for _ in self.gradients(stacks):
                pass
        return self.losses

    def value(self, batch: Any, seed: Any) -> Tensor:
        """The loss of one unit at the first point, with the `TORCH_WORDS` of `seed` behind its draws."""
        leaves = self._leaves(self._points[0])
        seed_torch(seed)
        return self._call(Guard(leaves, self._protected, self._written), batch, Tensor.detach)

    def _together(self, stack: Stack) -> BatchGradients:
        count = stack.count or 1
        gradients, seed, losses = BatchGradients(1.0), self._secret.words(TORCH_WORDS), torch.empty(0)
        kind, batch = (OnGraphs, stack.joined()) if isinstance(stack, GraphStack) else (Vectorized, stack.batch)
        modes = list[Vectorized]()
        try:
            for point in self._points:
                seed_torch(seed)  # every point sees the same dropout masks
                losses = self._at_point(point, batch, count, gradients, modes, kind)
        except PrivacyError:
            raise
        except (Exception, Regroup) as error:
            cause = (modes and modes[-1].failure) or error
            if isinstance(cause, Regroup) and cause.parts:
                raise Regroup(parts=cause.parts) from None
            if count > 1 and not is_limit_of_vmap(cause):
                raise Regroup(parts=[*torch.arange(count)[:, None]]) from None
            self.why_slow = (
                f"torch.vmap can't run the loss, or a layer in it. {str(cause).partition(chr(10))[0]}".strip()
            )
            raise Regroup from None
        finally:
            modes.clear()
        self.losses.append(losses.detach())
        return gradients

    def _at_point(
        self,
        point: Point,
        batch: Any,
        count: int,
        gradients: BatchGradients,
        modes: list[Vectorized],
        kind: type[Vectorized],
    ) -> Tensor:
        """The losses of the `count` units in `batch`. Adds their factors to `gradients`, and its mode to `modes`."""
        anchor = torch.zeros((), requires_grad=True)

        def one_unit(stand_ins: list[Tensor], tensors: list[Tensor]) -> Tensor:
            by_id = dict(zip(map(id, self._parameters), stand_ins, strict=True))
            modes.append(mode := kind(by_id, self._protected, self._written))
            mode.begin(point.values, count, gradients, anchor, self.made)
            try:
                loss = self._call(mode, nested.filled(batch, tensors), lambda loss: loss)
                if mode.failure is None:
                    return loss
            except (Exception, Regroup) as error:  # unless it is the first failure itself, the loss has caught that
                if mode.failure is None or error is mode.failure or isinstance(error, PrivacyError):
                    raise
            if mode.has_drawn and not isinstance(mode.failure, Regroup) and not is_limit_of_vmap(mode.failure):
                raise PrivacyError(
                    "The loss catches an error after a random draw, so one record's failure would change the others' "
                    f"draws. Test for the condition instead, as with torch.linalg.cholesky_ex. It was: {mode.failure}"
                ) from mode.failure
            raise mode.failure

        leaves = [point.values[one].expand(count, *one.shape).requires_grad_() for one in self._parameters]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            losses = torch.vmap(one_unit, randomness="different")(leaves, nested.tensors(batch))
        if modes[0].saw_float16:
            gradients.gain = 1 / FLOAT16_SCALE
        weight, if_lost = point.weight / float(gradients.gain), Regroup("It hides a use of a parameter.")
        formed = self._backward(losses, weight, [*leaves, anchor], if_lost)
        for parameter, values in zip(self._parameters, formed, strict=False):
            if values is not None:
                gradients.add(parameter, Dense(precise(values.to_dense())))
        return losses

    def _one_by_one(self, batches: list[Any]) -> BatchGradients:
        formed: dict[Tensor, Tensor] = {}
        for row, batch in enumerate(batches):
            seed = self._secret.words(TORCH_WORDS)
            for point in self._points:
                seed_torch(seed)
                loss, scale, parts = self._alone(batch, point)
                for parameter, part in zip(self._parameters, parts, strict=False):
                    if part is not None:
                        if parameter not in formed:
                            formed[parameter] = precise(parameter.new_zeros(len(batches), *parameter.shape))
                        formed[parameter][row].add_(part.to_dense(), alpha=point.weight / scale)
            self.losses.append(loss[None])
        gradients = BatchGradients(1.0)
        for parameter, values in formed.items():
            gradients.add(parameter, Dense(values))
        return gradients

    def _alone(self, batch: Any, point: Point) -> tuple[Tensor, float, tuple[Tensor | None, ...]]:
        guard = Guard(leaves := self._leaves(point), self._protected, self._written)

        def differentiate(loss: Tensor) -> Any:  # with the stand-ins still in place, for activation checkpointing
            if guard.saw_weight_without_gradient:
                _require_no_reentrant_checkpoint(loss)
            scale = FLOAT16_SCALE if guard.saw_float16 else 1.0
            return loss.detach(), scale, self._backward(loss, scale, [*leaves.values()], PrivacyError(_LOST))

        return self._call(guard, batch, differentiate)

    def _leaves(self, point: Point) -> dict[int, Tensor]:
        return {id(parameter): nn.Parameter(point.values[parameter]) for parameter in self._parameters}

    def _backward(
        self, losses: Tensor, weight: float, leaves: list[Tensor], if_lost: BaseException
    ) -> tuple[Tensor | None, ...]:
        """Raises `if_lost` where a gradient goes around the stand-ins, to a parameter itself."""
        if not self._differentiates:
            return ()
        if not losses.requires_grad:
            warnings.warn(
                "A record's loss doesn't depend on the weights, so it adds nothing to the step.", stacklevel=1
            )
            return ()
        with torch.autocast(self._device.type, enabled=False):
            inputs, weights = [*leaves, *self._parameters], torch.ones_like(losses).mul_(weight)
            try:
                found = torch.autograd.grad(losses, inputs, weights, allow_unused=True)
            except RuntimeError as error:  # a graph from outside the loss is freed by the first pass through it
                raise (if_lost if "graph a second time" in str(error) else error) from None
        if any(one is not None for one in found[len(leaves) :]):
            raise if_lost
        return found[: len(leaves)]

    def _call(self, guard: Guard, batch: Any, then: Callable[[Tensor], Any]) -> Any:
        """The only place where the user's loss runs: on a copy of one unit, with stand-ins for the parameters.

        The guard puts those into each operation. Outside `vmap` they also go into the module, for what it can't see.
        """
        swapped = {} if isinstance(guard, Vectorized) else guard.stand_ins
        batch = nested.replace(nested.copied(batch), lambda tensor: tensor.to(self._device, copy=True))

        def call() -> Any:
            given = guard.receive(batch)
            with guard:
                try:
                    loss = self._loss(self._module, given)
                except Exception as error:
                    if not isinstance(error, PrivacyError) and _ONE_RECORD not in getattr(error, "__notes__", ()):
                        error.add_note(_ONE_RECORD)
                    raise
            self._require_slots(swapped)
            for stand_in in swapped.values():  # the loss may have frozen it for a while, as switching adapters does
                stand_in.requires_grad_()
            if isinstance(loss, Ragged):
                raise Regroup("The loss has a value for each node or edge.")
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
                raise PrivacyError(f"The loss must be a tensor of one number, such as a .mean(); got {got}.")
            with guard:  # which must see this last read too
                loss = loss.reshape(())
            return then(loss)

        seed_python_and_numpy(self._shared_seed)
        stand_ins = {name: swapped[id(parameter)] for name, parameter in self._names if swapped}
        try:
            return functional_call(self._caller, stand_ins, (call,), tie_weights=False)
        finally:
            self._attributes.restore()
            for parameter, requires_grad in self._flags:
                parameter.requires_grad = requires_grad

    def _require_slots(self, stand_ins: dict[int, Tensor]) -> None:
        """An assignment to a parameter or a saved buffer is undone in any case, which shouldn't go unsaid."""
        for label, layer, name, tensor in self._slots:
            if getattr(layer, name, None) is not stand_ins.get(id(tensor), tensor) and name in layer.state_dict():
                raise StateWrittenError(label)


def _require_no_reentrant_checkpoint(loss: Tensor) -> None:
    """Its node hides the weights inside it, so `autograd.grad` may pass it by and give them no gradient."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        if "Checkpoint" in type(node).__name__:
            raise PrivacyError(
                "The loss uses reentrant activation checkpointing, which hides a record's gradient for the weights "
                "inside it. Pass use_reentrant=False, to checkpoint() or in a trainer's checkpointing kwargs."
            )
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]


class _Caller(nn.Module):
    """Lets `functional_call` run any function, rather than the model's `forward` alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()
