"""Recording a model's forward and backward passes as per-example gradients."""

import functools
import inspect
import itertools
import operator
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from privacy.admission import require_inside
from privacy.core import nested
from privacy.core.clipping import BatchGradients
from privacy.core.model_state import StateWrittenError
from privacy.core.per_record import Point
from privacy.core.rules import Use
from privacy.core.sample_index import SampleAxis
from privacy.errors import PrivacyError
from privacy.tracing import fallback, scaling
from privacy.tracing.batches import TWO_BATCHES, IssuedBatch, IssuedBatches
from privacy.tracing.checks import layer_problems
from privacy.tracing.graph import Graph
from privacy.tracing.inputs import InputGradients
from privacy.tracing.layouts import RaggedSampleIndex
from privacy.tracing.losses import share_out
from privacy.tracing.plan import Planner
from privacy.tracing.recompute import checkpoints_followed, eagerly
from privacy.tracing.replay import Conditions
from privacy.tracing.shared import Shared, StandIn
from privacy.tracing.tape import OUTPUT, Site, retap, tap
from privacy.tracing.trace import Trace
from privacy.tracing.tracked import track, untrack
from privacy.tracing.users import require_as_given
from privacy.tracing.weight_watch import WeightWatch

_OUTSIDE = (
    "{} got a gradient from outside the model's own forward pass, which can't be clipped. For a penalty on the "
    "weights, use the optimizer's weight_decay. Otherwise call the model itself rather than its layers, and use "
    "the parameter inside forward(), outside any custom autograd.Function."
)
# By id, the live tensors that any forward pass made from a batch, `validate`'s too, each with that batch's identity.
_left_behind: dict[int, tuple[weakref.ref[Tensor], object]] = {}


@dataclass(eq=False)
class Call:
    """One forward pass on a private batch. Only its autograd graph refers to it."""

    recorder: "Recorder"
    draw: IssuedBatch
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    values: dict[Tensor, Tensor]  # parameter -> the point at which its gradient is taken
    conditions: Conditions
    widths: set[int]  # the batch's size, and that of its flattened views
    given: list[bool]  # for each input, whether it is as the loader gave it
    is_random: bool = False
    operations: frozenset[str] = frozenset()
    slow: set[Tensor] = field(default_factory=set)
    number: int = field(default_factory=itertools.count().__next__)  # in the order of all calls
    numbers: Iterator[int] = field(default_factory=itertools.count)


@dataclass
class Recording:
    """What the backward passes since the last step have gathered."""

    draw: IssuedBatch
    gradients: BatchGradients
    conditions: Conditions  # at the start of its first forward pass
    points: dict[Any, Point] = field(default_factory=dict)  # at which the gradients were taken
    is_random: bool = False  # a forward pass drew on a global generator
    is_short: bool = False  # some of it was computed in 16 bits
    loss_forms: set[str] = field(default_factory=set)
    recognised: bool = True  # each forward pass got something that the loader gave
    slow: set[Tensor] = field(default_factory=set)
    scale: float = 1.0  # of its backward passes, against underflow in float16
    decoy: Tensor | None = None  # a .grad of zeros, for a GradScaler to look at


class Recorder:
    """Takes over `module.forward`. On a batch from `draws`, `backward()` then fills `recording` instead of `.grad`."""

    def __init__(
        self,
        module: nn.Module,
        parameters: Callable[[], list[Tensor]],
        draws: IssuedBatches,
        batch_dim: int,
        reduction: str,
    ) -> None:
        self.module, self.draws, self.batch_dim, self.reduction = module, draws, batch_dim, reduction
        self.point: Callable[[Tensor], Tensor] = lambda parameter: parameter
        self.weight = 1.0  # of the next backward pass in each example's gradient
        self.recording: Recording | None = None
        self.refusal: str | None = None  # why the coming step can't be taken
        self.anchor = torch.zeros((), requires_grad=True)
        self.anchor.register_post_accumulate_grad_hook(_weakly(self._untracked_backward))
        self.planner = Planner(self.anchor, batch_dim)
        self._parameters = parameters
        self._plain: Callable[..., Any] = previous._plain if (previous := recorder_of(module)) else module.forward
        self._guards: dict[Tensor, RemovableHandle] = {}
        self._unmatched: str | None = None
        self._inside = self.trains_in_eval_mode = False
        self.weights = WeightWatch(module)
        self.void: Callable[..., None] = lambda **_: None  # the steps so far turned out to have no guarantee
        self.reads_earlier_batches = False
        self._inputs = InputGradients()

    def attach(self) -> None:
        if previous := recorder_of(self.module):
            previous.detach()
        self.module.forward = _Forward(self, self._plain)
        self.trainable()

    def detach(self) -> None:
        del self.module.forward
        if self.module.forward != self._plain:
            self.module.forward = self._plain
        while self._guards:
            self._guards.popitem()[1].remove()

    def trainable(self) -> dict[Tensor, str]:
        """The parameters in training and their names, as of now: layers can be unfrozen and groups added."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.module.named_parameters()}
        found = {}
        for parameter in self._parameters():
            if parameter.requires_grad:
                require_inside(parameter, names)
                found[parameter] = names[parameter]
                if parameter not in self._guards:
                    self._guards[parameter] = parameter.register_post_accumulate_grad_hook(
                        _weakly(self._stray_gradient)
                    )
        return found

    def clear(self) -> None:
        self.recording = self.refusal = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return self._plain(*args, **kwargs)
        if problems := list(layer_problems(self.module)):
            raise PrivacyError("\n".join(problems))
        try:
            with self.weights.forward_pass(recorded=(recorded := torch.is_grad_enabled())):
                return self._record(args, kwargs) if recorded else self._plain(*args, **kwargs)
        except StateWrittenError as error:
            if not error.undone:
                self.void(is_contaminated=True)
            raise

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The model is an ordinary one in this block."""
        self._inside = True
        try:
            yield
        finally:
            self._inside = False

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trainable, inputs = self.trainable(), nested.tensors((args, kwargs))
        draw = self.draws.match(inputs, self.batch_dim)
        if draw == TWO_BATCHES:
            raise PrivacyError(f"The model got inputs from two batches. {TWO_BATCHES}")
        self._unmatched = draw if isinstance(draw, str) else None
        if isinstance(draw, str) or not trainable:
            return self._plain(*args, **kwargs)
        if kwargs.get("num_items_in_batch") is not None:
            raise PrivacyError(
                "num_items_in_batch divides by the batch's tokens, which couples examples. Leave it out."
            )
        looks_ahead = self.module.training or self.trains_in_eval_mode
        values = {parameter: self.point(parameter) if looks_ahead else parameter for parameter in trainable}
        device = next(iter(trainable)).device.type
        arguments = nested.replace((args, kwargs), untrack)
        given = [draw.gave(tensor) for tensor in nested.tensors(arguments)]
        made = [tensor for tensor, is_given in zip(inputs, given, strict=True) if not is_given]
        if draw.users is not None:
            require_as_given(draw, made, self.batch_dim)
        self.draws.hide_generators(draw.fits(made, self.batch_dim))
        call = Call(self, draw, arguments, values, Conditions(device), draw.widths(inputs), given)
        output = self._run(call, arguments, lambda tensor, name, use=None: tap(tensor, name, use, call))
        call.is_random = draw.copy is not None and call.conditions.random.has_moved()
        if getattr(getattr(output, "aux_loss", None), "requires_grad", False) and "labels" in kwargs:
            raise PrivacyError(
                "The model's aux_loss balances experts over the whole batch, which couples examples. Set "
                "output_router_logits=False."
            )
        return nested.replace(output, track)

    def replay(self, call: Call, arguments: Any, observe: Callable[..., None], *, autocast: bool = True) -> bool:
        """Repeat `call` on other arguments, showing each site's number, name, value and inputs to `observe`.

        Returns whether it drew on a global generator.
        """
        numbers = itertools.count()

        def mark(tensor: Tensor, name: str, use: Use | None = None) -> Tensor:
            observe(next(numbers), name, tensor, use.saved if use else ())
            return tensor.detach().requires_grad_().clone()

        with call.conditions.again(autocast=autocast):
            self._run(call, nested.replace(arguments, torch.clone), mark)
            return call.conditions.random.has_moved()

    def _run(self, call: Call, arguments: Any, mark: Callable[..., Tensor]) -> Any:
        shared, frozen = {}, {}
        for name, parameter in self.module.named_parameters():
            if parameter in call.values:
                shared[id(parameter)] = Shared.of(parameter, call.values[parameter], name, call.slow)
            elif parameter.requires_grad:
                frozen[id(parameter)] = parameter.detach()
        is_graph = call.draw.examples.nodes is not None
        data = [one for one in nested.tensors(arguments) if is_graph or call.widths.intersection(one.shape)]
        earlier = {
            key: tensor for key, (tensor, batch) in _left_behind.copy().items() if batch is not call.draw.identity
        }
        trace = Trace(shared, frozen, data, mark, earlier)
        with self.suspended(), checkpoints_followed(trace, functools.partial(retap, self.anchor)), eagerly(), trace:
            output = self._plain(*arguments[0], **arguments[1])
        call.operations = call.operations or frozenset(trace.operations)
        self.reads_earlier_batches |= trace.read_earlier
        for key, tensor in trace.results().items():
            _left_behind[key] = weakref.ref(tensor, lambda _, key=key: _left_behind.pop(key, None)), call.draw.identity  # type: ignore[misc]
        return nested.replace(output, lambda tensor: mark(tensor, OUTPUT) if tensor.requires_grad else tensor)

    def backward(self, graph: Graph, gradient: Tensor | None, retain_graph: bool) -> None:
        """Whatever goes wrong, no part of this pass can reach a step."""
        try:
            draw, inputs = self._admit(graph)
            with torch.autocast(graph.loss.device.type, enabled=False):
                self._backward(graph, draw, gradient, retain_graph, inputs)
        except BaseException as error:
            self.recording, self.refusal = None, f"The backward pass failed, so there is no gradient. {error}"
            raise
        finally:
            for site in graph.sites:
                site.sink = None

    def _backward(
        self, graph: Graph, draw: IssuedBatch, gradient: Tensor | None, retain: bool, inputs: list[Tensor]
    ) -> None:
        count = draw.examples.count
        for node in graph.scales:
            node.factor = 1.0
        graph.pass_through_nan_to_num()
        rows = by_example = self.planner.sample_axes(graph, gradient, draw.examples)
        for node in graph.pooled_means(draw.examples):
            if (site := node.next_functions[0][0].site) in rows:
                share_out(node, rows[site])
        if (users := draw.users) is not None:
            joined = {
                owners: RaggedSampleIndex.joining(owners, users) for owners in {one.samples for one in rows.values()}
            }
            rows = {site: SampleAxis(one.dim, joined[one.samples]) for site, one in rows.items()}
        scale = scaling.loss_factor(graph, count, is_mean=self.reduction == "mean")
        first = min(graph.calls, key=lambda call: call.number)
        recording = self.recording or self._new_recording(draw, scale, first.conditions)
        recording.points.setdefault(self.point, Point(first.values, self.weight))
        recording.is_random |= any(call.is_random for call in graph.calls)
        recording.is_short |= draw.copy is not None and any(map(scaling.is_short, graph.nodes))
        inputs = self._inputs.admitted(inputs, graph, draw, by_example, functools.partial(self.void, "loss"))
        for site in graph.sites:
            keep = site.use is not None and site in rows and not draw.placeholder
            site.sink = functools.partial(_collect, recording.gradients, site, rows[site]) if keep else _ignore
        for parameter in graph.calls[0].values:
            parameter.grad = None  # the last step's, which is no use to this one
        if (weight := self.weight * recording.scale) != 1:
            gradient = weight * (torch.ones_like(graph.loss) if gradient is None else gradient)
        with scaling.undone(inputs, recording.scale):
            torch.autograd.backward(graph.loss, gradient, retain_graph=retain, inputs=[self.anchor, *inputs])
        recording.decoy = scaling.plant_decoy(graph.calls[0].values) if graph.scales else None
        if count > 1:
            recording.loss_forms.add(graph.loss_form(self.reduction))
        recording.recognised &= not draw.guessed and all(any(call.given) for call in graph.calls)
        recording.slow.update(*(call.slow for call in graph.calls))
        self.recording, self.trains_in_eval_mode = recording, not self.module.training

    def _new_recording(self, draw: IssuedBatch, scale: float, conditions: Conditions) -> Recording:
        """A user's gradient is the mean of their records'."""
        divisor = draw.examples.count if self.reduction == "mean" else 1
        gain = divisor / scale / (1 if draw.users is None else draw.users.bincount().double())
        return Recording(draw, BatchGradients(gain), conditions, scale=scale)

    def _admit(self, graph: Graph) -> tuple[IssuedBatch, list[Tensor]]:
        """Refuse a graph that can't be clipped. Returns its batch, and the other tensors that ask for a gradient."""
        if any(call.recorder is not self for call in graph.calls):
            raise PrivacyError(
                "This loss runs through two private models. Put both in one module, and make that private."
            )
        draws = {call.draw for call in graph.calls} | ({self.recording.draw} if self.recording else set())
        if len(draws) > 1:
            raise PrivacyError(TWO_BATCHES)
        graph.require_no_checkpoints()
        if graph.has_class_weighted_mean():
            raise PrivacyError(
                "With class weights, a mean cross-entropy divides by the weights in the batch, which couples "
                "examples. Use cross_entropy(..., weight=w, reduction='none').mean()."
            )
        for found in graph.reductions() - {self.reduction}:
            raise PrivacyError(
                f"The loss is a {found} over the batch, but loss_reduction={self.reduction!r} was declared, so each "
                f"example's gradient would depend on the batch's size. Pass loss_reduction={found!r}."
            )
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.module.named_parameters()}
        for leaf in graph.leaves:
            if isinstance(leaf, StandIn) or leaf in graph.calls[0].values:
                raise PrivacyError(_OUTSIDE.format(leaf.label if isinstance(leaf, StandIn) else names[leaf]))
            if isinstance(leaf, nn.Parameter) and not isinstance(leaf, fallback.Private):
                require_inside(leaf, names)
        plain = [leaf for leaf in graph.leaves if not isinstance(leaf, nn.Parameter) and leaf is not self.anchor]
        return draws.pop(), plain

    def _stray_gradient(self, parameter: Tensor) -> None:
        parameter.grad = None
        if self.refusal is None:
            self.refusal = self._unmatched or _OUTSIDE.format(self.trainable().get(parameter, "A parameter"))
            warnings.warn(
                f"backward() on a private model left no gradient, and step() will be refused. {self.refusal} "
                "For an ordinary model, use copy.deepcopy(model).",
                stacklevel=2,
            )

    def _untracked_backward(self, anchor: Tensor) -> None:
        if anchor.grad is None:  # only a mark that had no sink sends it a gradient
            return
        anchor.grad = None
        self.refusal = (
            "backward() was called on a tensor that doesn't come from the private model's return value, so its "
            "gradient can't be clipped. Return what the loss needs as tensors, or in tuples, dicts or dataclasses."
        )
        raise PrivacyError(self.refusal)


class _Forward:
    """The private model's `forward`. Copying or pickling the model gives back the ordinary one."""

    def __init__(self, recorder: Recorder, plain: Callable[..., Any]) -> None:
        functools.update_wrapper(self, plain, updated=())
        self.recorder, self._plain = recorder, plain

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.recorder.forward(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ([self._plain],)


def recorder_of(module: nn.Module) -> Recorder | None:
    """Accelerate, for one, wraps `forward` again to turn on autocast."""
    forward = inspect.unwrap(vars(module).get("forward", type), stop=lambda one: isinstance(one, _Forward))
    return forward.recorder if isinstance(forward, _Forward) else None


def _weakly(method: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """The garbage collector doesn't see through a tensor's hooks, so a strong one would keep the model for good."""
    reference = weakref.WeakMethod(method)
    return lambda tensor: alive(tensor) if (alive := reference()) else None


def _collect(batch: BatchGradients, site: Site, rows: SampleAxis, gradient: Tensor, *saved: Tensor) -> None:
    assert site.use is not None
    if rows.samples.complete or (rows.samples.index >= 0).any():
        for parameter, factor in site.use.contribute(gradient, rows, *saved):
            batch.add(parameter, factor)


def _ignore(*_: Tensor) -> None:
    pass
