"""The loss of many units at once, under `torch.vmap`, which gives no way for one to reach another.

Each trainable parameter is replaced by a view that repeats it for every unit, so autograd gives per-sample gradients
for any operation. That is slow for large layers, so those with a rule run once on the weight itself, as in ordinary
training, and keep only the factors of their gradients. Which rows are whose is known from `vmap`, and never inferred.
"""

import functools
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import debug_unwrap

from privacy.core import nested
from privacy.core.aliases import VIEW_OR_COPY, Aliases
from privacy.core.clipping import BatchGradients
from privacy.core.decompositions import embedding_bag
from privacy.core.gathering import loaded
from privacy.core.guard import Guard, storage_of, written_by
from privacy.core.randomness import is_torch_state, torch_state
from privacy.core.recurrent import LAYERS, Recurrence
from privacy.core.rules import RULES, Use, Weight
from privacy.core.sample_index import SampleAxis, SampleIndex

_MOST_FORMED = 1 << 28  # values of per-sample gradients that autograd may form at once
_OF_VMAP = re.compile("vmap|functorch|Batching rule|doesn't have storage|does(n't| not) require grad")
_TRANSPOSES = {Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_DETACHES = {Tensor.detach, torch.detach, Tensor.data.__get__}  # type: ignore[attr-defined]
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
ANY_RANK = {F.linear, F.embedding, F.layer_norm, F.rms_norm, torch.matmul, Tensor.matmul, Tensor.__matmul__}
_MAY_SKIP_DRAWS = {torch.poisson, torch.binomial}  # for some values, so whether they drew depends on all units
_INDEX_TYPES = (torch.int64, torch.int32)
# An index that is out of one unit's range is an error in each of these, as a test shows.
CHECK_THEIR_INDICES = {"getitem", "setitem", "gather", "index_select", "scatter", "scatter_add", "take_along_dim"}
CHECK_THEIR_INDICES |= {"cross_entropy", "nll_loss"}
_ON_VALUES = {"cat", "stack", "to", "type_as", "expand_as", "view_as", "reshape_as", "copy", "where", "masked_fill"}
_ON_VALUES |= {"and", "or", "xor", "rsub", "rdiv", "floordiv", "floor_divide", "mod", "max", "min", "broadcast_tensors"}


class Regroup(BaseException):
    """These units can't be computed together. Try each of `parts`, which index them, or if None leave `vmap`."""

    def __init__(self, why: str = "", parts: list[Tensor] | None = None) -> None:
        super().__init__(why)
        self.parts = parts


def is_limit_of_vmap(error: BaseException) -> bool:
    """Whether the operation has no form under `vmap`, so that each unit would meet the same error by itself."""
    return (isinstance(error, Regroup) and error.parts is None) or bool(_OF_VMAP.search(str(error)))


@dataclass(frozen=True)
class _Rule:
    """`apply(rows, samples)` runs the operation on the physical rows of `data`, and keeps the factors."""

    data: Tensor
    use: Use
    apply: Callable[[Tensor, SampleIndex], Tensor]


class Vectorized(Guard):
    """For one call of the loss under `vmap`. The backward pass to `anchor` then adds the factors to `gradients`."""

    def begin(
        self, values: dict[Tensor, Tensor], count: int, gradients: BatchGradients, anchor: Tensor, made: Any
    ) -> None:
        self._count, self._gradients, self._anchor, self._made = count, gradients, anchor, made
        self._mapped = next(iter(self.stand_ins.values()))
        self._weights = {id(self.stand_ins[id(one)]): Weight(value, one) for one, value in values.items()}
        self._alive: list[Tensor] = []  # what `_weights` knows by id
        self._formed: dict[int, int] = {}
        self._random, self._seeds, self.has_drawn = torch_state(), _seeds(), False
        self._settled: dict[int, weakref.ref[Tensor]] = {}
        self._aliases = Aliases()
        self.failure: BaseException | None = None  # the first, which counts even if the loss catches it

    def receive(self, batch: Any) -> Any:
        self._settled = {id(tensor): weakref.ref(tensor) for tensor in nested.tensors(batch)}
        return batch

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        operands, written = nested.operands((*args, *kwargs.values())), written_by(func, args, kwargs)
        if not self._aliases.are_readable(operands):
            why = "It reads a tensor after a write that reaches it only if reshape, flatten or contiguous gave a view."
            self.failure = self.failure or Regroup(why)
            raise Regroup(why)
        is_settled = all(map(self._is_settled, operands))
        before = torch_state() if is_settled and self.has_drawn else self._random
        result = self._run_or_fail(func, args, kwargs)
        if func in VIEW_OR_COPY and debug_unwrap(first := operands[0]) is not first and id(first) not in self._weights:
            result = self._aliases.link(first, result)
        self._aliases.note(written, results := nested.operands([result]))
        # The generator is compared at once, as the loss may put it back.
        if func in _MAY_SKIP_DRAWS or ((is_settled or not self.has_drawn) and not is_torch_state(before)):
            self.has_drawn, is_settled = True, False
        if self._made is not None:
            self._made += [weakref.ref(one) for one in results if debug_unwrap(one) is not one]
        if is_settled:
            self._settled |= {id(tensor): weakref.ref(tensor) for tensor in results}
        elif changed := {id(storage_of(one)) for one in written}:
            alive = ((key, one, kept) for key, one in self._settled.items() if (kept := one()) is not None)
            self._settled = {key: one for key, one, kept in alive if id(storage_of(kept)) not in changed}
        return result

    def _run_or_fail(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            if _seeds() != self._seeds:  # known draws would be dealt out by each unit's place
                raise Regroup("It sets a seed.")
            return self._run(func, args, kwargs)
        except (Exception, Regroup) as error:
            self.failure = self.failure or error
            raise

    def _run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func is Tensor.__bool__:
            is_shared = debug_unwrap(args[0]) is args[0] or args[0].numel() != 1
            return bool(args[0]) if is_shared else self._common_value(args[0], Tensor.bool)
        if func == _REQUIRES_GRAD:
            return debug_unwrap(args[0]).requires_grad
        if func is F.scaled_dot_product_attention and (result := self._attention(*args, **kwargs)) is not None:
            return result
        if func is F.embedding_bag:
            with self:
                if (result := embedding_bag(*args, **kwargs)) is not None:
                    return result
        if func in LAYERS and (result := self._recurrent(func, args, kwargs)) is not None:
            return result
        operands = nested.operands((*args, *kwargs.values()))
        if not (weights := [self._weights[id(one)] for one in operands if id(one) in self._weights]):
            return self._generic(func, args, kwargs)
        if func in _DETACHES:
            return weights[0].tensor.detach()
        if func in _TRANSPOSES and weights[0].tensor.ndim == 2 and torch.is_grad_enabled():
            self._alive.append(result := func(*args))
            self._weights[id(result)] = Weight(weights[0].tensor.T, weights[0].parameter, not weights[0].transposed)
            return result
        if func in RULES and (result := self._by_rule(func, args, kwargs, operands)) is not None:
            return result
        if (result := self._generic(func, args, kwargs)) is not args[0] and nested.operands([result]):
            self._limit_formed(weights)
        return result

    def _limit_formed(self, weights: list[Weight]) -> None:
        """Autograd will form each unit's gradient of these."""
        self._formed |= {id(one.parameter): one.tensor.numel() for one in weights}
        if self._count > (most := max(1, _MOST_FORMED // max(1, sum(self._formed.values())))):
            raise Regroup(parts=[*torch.arange(self._count).split(most)])

    def _generic(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Two kinds of `vmap`'s own rules let units meet, so neither is used unless it is known not to. Some join the
        units' tensors and shift their indices, so that one out of range lands in the next unit. And some, made for
        assertions, reduce over all units."""
        name, operands = name_of(func), nested.operands((*args, *kwargs.values()))
        mapped = [debug_unwrap(one) is not one for one in operands]
        if name in ("is_all_true", "is_any_true"):
            return operands[0].all() if name == "is_all_true" else operands[0].any()
        is_shared_table = func is F.embedding and not mapped[1]
        has_indices = len(operands) > 1 and any(mapped) and any(one.dtype in _INDEX_TYPES for one in operands)
        if has_indices and not (is_shared_table or name in CHECK_THEIR_INDICES or _takes_no_indices(name)):
            raise Regroup(f"{name} might let one record's indices reach another.")
        result = func(*args, **kwargs)
        is_pooled = isinstance(result, Tensor) and debug_unwrap(result) is result and mapped and all(mapped)
        if is_pooled and name != "new_tensor":
            raise Regroup(f"{name} gives one result for all records.")
        return result

    def _common_value(self, tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Any:
        self.require_no_draw_behind(tensor)
        return self.common(debug_unwrap(self._physically(lambda values: convert(values).flatten(), tensor)).cpu())

    def common(self, values: Tensor) -> Any:
        """The value that all units have. Units that differ in it may take different branches, so they are parted."""
        with torch._C.DisableTorchFunction():
            if len(found := values.unique()) == 1:
                return found.item()
            self.failure = self.failure or Regroup(parts=[(values == one).nonzero()[:, 0] for one in found])
        raise self.failure

    def require_no_draw_behind(self, tensor: Tensor) -> None:
        """Parted units are tried again with new draws. If their branch depended on the draws, that would favour the one
        that the others take, so such a loss leaves `vmap`."""
        if self.has_drawn and not self._is_settled(tensor):
            raise Regroup("It branches on a value that may depend on a random draw.")

    def _is_settled(self, tensor: Tensor) -> bool:
        """Whether it is known to follow from the batch and from constants alone, with no weight and no draw."""
        return debug_unwrap(tensor) is tensor or self._settled.get(id(tensor), lambda: None)() is tensor

    def _by_rule(self, func: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Tensor | None:
        joins = func not in ANY_RANK  # it takes exactly one leading dimension, so the units' rows are joined in it
        rule = self._rule(func, args, kwargs, operands)
        if rule is None or rule.data.ndim < len(rule.use.fixed) + joins - (func is F.embedding):
            return None

        def on_rows(values: Tensor) -> Tensor:
            rows = values.flatten(0, 1) if joins else values
            output = rule.apply(rows, SampleIndex(self._count, len(rows)))
            return output.unflatten(0, values.shape[:2]) if joins else output

        return self._physically(on_rows, rule.data)

    def _rule(self, func: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> _Rule | None:
        """None unless one operand is data, and all units share the others."""
        place = int(func in (torch.addmm, Tensor.addmm))
        if len(args) <= place or id(data := args[place]) in self._weights or kwargs.get("scale_grad_by_freq"):
            return None
        others = [one for one in operands if one is not data]
        are_shared = all(id(one) in self._weights or debug_unwrap(one) is one for one in others)
        if not are_shared or len(others) + 1 != len(operands) or sum(one.ndim > 1 for one in others) > 1:
            return None

        def with_weights(change: Callable[[Weight], Any]) -> Callable[[Any, Tensor], Any]:
            rest, named = nested.replace((args, kwargs), lambda t: change(w) if (w := self._weights.get(id(t))) else t)
            return lambda function, data: function(*rest[:place], data, *rest[place + 1 :], **named)

        on_weights, on_values = with_weights(lambda weight: weight), with_weights(lambda weight: weight.tensor)
        try:
            use = on_weights(RULES[func], data)
        except TypeError:  # an overload or keyword that the rule doesn't know
            return None

        def apply(rows: Tensor, samples: SampleIndex) -> Tensor:
            return self._tapped(samples, on_values(func, rows), on_weights(RULES[func], rows))

        return use and _Rule(data, use, apply)

    def _tapped(self, samples: SampleIndex, output: Tensor, use: Use) -> Tensor:
        """`output` is a physical tensor, and `samples` indexes its first dimension."""
        collect = partial(_collect, self._gradients, use.contribute, samples)
        return _Tap.apply(output, self._anchor, collect, use.saved)

    def _recurrent(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A recurrence keeps its sequences apart, so those of all units are joined in one batch."""
        if len(args) != 9 or not isinstance(args[3], bool):  # the sequences are packed
            return None
        weights = [self._weights.get(id(one), one) for one in args[2]]
        recurrence = Recurrence.of(func, (*args[:2], weights, *args[3:]), kwargs)
        if not recurrence or any(isinstance(one, Tensor) and debug_unwrap(one) is not one for one in weights):
            return None

        def joined(inputs: Tensor, *initial: Tensor) -> tuple[Tensor, ...]:
            inputs = inputs.transpose(1, 2 - recurrence.time_dim)
            units, states = inputs.shape[:2], [one.transpose(0, 1).flatten(1, 2) for one in initial]
            together = replace(recurrence, inputs=inputs.flatten(0, 1), initial=states, time_dim=1)
            output, *finals = together.run(partial(self._tapped, SampleIndex(self._count, units.numel())))
            output = output.unflatten(0, units).transpose(1, 2 - recurrence.time_dim)
            return output, *(one.unflatten(1, units).transpose(0, 1) for one in finals)

        return self._physically(joined, recurrence.inputs, *recurrence.initial)

    def _attention(self, *args: Any, attn_mask: Tensor | None = None, **options: Any) -> Tensor | None:
        """Attention keeps the rows of its first dimension apart, and its fused kernels have no form under `vmap`."""
        given = [*args, *([] if attn_mask is None else [attn_mask])]
        if len(args) < 3 or any(one.ndim != 4 or len(one) != len(args[0]) for one in nested.operands(given)):
            return None

        def joined(*tensors: Tensor) -> Tensor:
            *inputs, mask = nested.filled([*args, attn_mask], (one.flatten(0, 1) for one in tensors))
            named = options if mask is None else options | {"attn_mask": mask}
            return F.scaled_dot_product_attention(*inputs, **named).unflatten(0, tensors[0].shape[:2])

        return self._physically(joined, *nested.operands(given))

    def _physically(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """`function` of the tensors as they are stored, with the units along the first dimension."""
        return _Physical.apply(function, self._refuse_nesting, self._mapped, *tensors)

    def _refuse_nesting(self) -> NoReturn:
        self.failure = self.failure or Regroup("It applies a transform of torch.func itself.")
        raise self.failure


class _Physical(torch.autograd.Function):
    """Only its `vmap` rule should run. Anything else means that the loss applies a transform of its own."""

    @staticmethod
    def forward(function: Any, refuse: Any, mapped: Tensor, *tensors: Tensor) -> Tensor:
        return refuse()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        inputs[1]()

    @staticmethod
    def vmap(info: Any, dims: Any, function: Any, refuse: Any, mapped: Tensor, *tensors: Tensor) -> tuple[Tensor, int]:
        if dims[2] is None:
            refuse()
        led = (
            one.expand(info.batch_size, *one.shape) if dim is None else one.movedim(dim, 0)
            for one, dim in zip(tensors, dims[3:], strict=True)
        )
        return function(*led), 0


class _Tap(torch.autograd.Function):
    """Shows `collect` the gradient of `output`. Weights are detached, so it is `anchor` that asks for one."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor, collect: Any, saved: tuple[Tensor, ...]) -> Tensor:
        ctx.collect = collect
        ctx.save_for_backward(*(part.detach() for part in saved))
        return output.detach()  # not a view, so that a later in-place change can't go around it

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.collect(gradient, *ctx.saved_tensors)
        return gradient, None, None, None


def _collect(
    gradients: BatchGradients, contribute: Any, samples: SampleIndex, gradient: Tensor, *saved: Tensor
) -> None:
    if gradient.numel():
        for parameter, factor in contribute(gradient, SampleAxis(0, samples), *map(loaded, saved)):
            gradients.add(parameter, factor)


def name_of(func: Callable[..., Any]) -> str:
    return getattr(func, "__name__", "").partition(".")[0].strip("_")


@functools.cache
def _takes_no_indices(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, one) for one in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    return name in _ON_VALUES or any(torch.Tag.pointwise in one.tags for one in overloads)


def _seeds() -> tuple[int, int]:
    return torch.initial_seed(), torch.cuda.initial_seed() if torch.cuda.is_initialized() else 0
