"""Recording a model's forward and backward passes as per-example gradients."""

import functools
import itertools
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
from privacy.core.pairs import RaggedSampleIndex
from privacy.core.per_record import Point
from privacy.core.rules import Use
from privacy.core.sample_index import SampleAxis
from privacy.core.spectral_norm import SpectralNorms
from privacy.errors import PrivacyError
from privacy.tracing import fakes, fallback, packed, provenance, scaling
from privacy.tracing.attachment import Attachment
from privacy.tracing.attachment import recorder_of as recorder_of
from privacy.tracing.batches import TWO_BATCHES, IssuedBatch, IssuedBatches
from privacy.tracing.checks import layer_problems
from privacy.tracing.graph import Graph
from privacy.tracing.inputs import InputGradients
from privacy.tracing.losses import share_out
from privacy.tracing.penalty import OUTSIDE, TAKEN_OUT, Penalty, Terms, settled
from privacy.tracing.plan import Planner
from privacy.tracing.recompute import checkpoints_followed, eagerly
from privacy.tracing.replay import Conditions
from privacy.tracing.shared import Shared
from privacy.tracing.tape import OUTPUT, Site, retap, tap
from privacy.tracing.trace import Trace
from privacy.tracing.tracked import ONE_LOSS, Tracked, track, untrack
from privacy.tracing.users import require_as_given
from privacy.tracing.weight_watch import WeightWatch
from privacy.tracing.weight_writes import ChangingWriteError, WeightWrites
from privacy.tracing.withheld import WithheldGradients

_UNTRACED = (
    f"Is it a penalty on the weights, with a backward() of its own? {ONE_LOSS} Otherwise, call the model or one of its "
    "layers on the batch, rather than a layer's forward(), and use the parameter inside forward()."
)
# By id, the live tensors that any forward pass made from a batch, `validate`'s too, each with that batch's identity.
_left_behind: dict[int, tuple[weakref.ref[Tensor], object]] = {}


@dataclass(eq=False)
class Call:
    """One forward pass on a private batch. Only its autograd graph refers to it."""

    recorder: "Recorder"
    function: Callable[..., Any]  # the model's forward, or the call of one of its layers
    draw: IssuedBatch
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    values: dict[Tensor, Tensor]  # parameter -> the point at which its gradient is taken
    conditions: Conditions
    widths: set[int]  # the batch's size, and that of its flattened views
    given: list[bool]  # for each input, whether it is as the loader gave it
    continues: bool  # an input is an earlier call's output
    generator: list[Tensor]  # if its inputs owe nothing to the batch, the parameters of any model that made them
    from_batch: list[Tensor]  # what the loop holds of the batch, until the call has run
    is_random: bool = False
    operations: frozenset[str] = frozenset()
    slow: set[Tensor] = field(default_factory=set)
    number: int = field(default_factory=itertools.count().__next__)  # in the order of all calls
    numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def packs(self) -> bool:
        given = packed.sequences(self.arguments, self.draw.examples.count)
        return bool(given) or "_pack_padded_sequence" in self.operations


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
    penalty: Penalty | None = None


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
        self._attachment: Attachment | None = None
        self._guards: dict[Tensor, RemovableHandle] = {}
        self._unmatched: str | None = None  # why the latest forward pass had no batch
        self._serves_generator = False  # and whether its inputs came from another model
        self.is_inside = self._is_nested = self.is_public = self.trains_in_eval_mode = False
        self.weights, self.writes = WeightWatch(module), WeightWrites(module)
        self.spectral_norms, self.generator_passes = SpectralNorms(module), fakes.GeneratorPasses()
        self.applies_writes = True
        self.void: Callable[..., None] = lambda **_: None  # the steps so far turned out to have no guarantee
        self.before_pass: Callable[[], None] = lambda: None  # the first of a step
        self.reads_earlier_batches = False
        self._inputs, self._withheld = InputGradients(), WithheldGradients()

    @property
    def is_attached(self) -> bool:
        return self._attachment is not None

    def attach(self) -> None:
        self._attachment = Attachment(self, self.module)
        self.trainable()

    def detach(self) -> None:
        self.settle()
        if self._attachment:
            self._attachment.remove()
        self._attachment = None
        self._withheld.remove()
        while self._guards:
            self._guards.popitem()[1].remove()

    def trainable(self) -> dict[Tensor, str]:
        """The parameters in training and their names, as of now: layers can be unfrozen and groups added."""
        names, found = self._names(), {}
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
        self.generator_passes.note([])
        self._withheld.remove()

    def forward(self, function: Callable[..., Any], args: Any, kwargs: Any, *, is_layer: bool = False) -> Any:
        """A call of the model's `forward`, or of a layer by the loop."""
        if self.is_inside:
            return (function if self._is_nested else self.writes.without(function, None, may_learn=False))(
                *args, **kwargs
            )
        if self.is_public:
            self._require_public(nested.tensors((args, kwargs)))
            return function(*args, **kwargs)
        if is_layer and not (torch.is_grad_enabled() and nested.tensors((args, kwargs))):
            return self._run_plain(function, args, kwargs, may_learn=False)
        if problems := list(layer_problems(self.module)):
            raise PrivacyError("\n".join(problems))
        if torch.is_grad_enabled() and self.recording is None and self.refusal is None:
            self.before_pass()
        output = self._watched(function, args, kwargs)
        if self.writes.new:  # so that this pass sees the weights that all the others of its step will
            if self.applies_writes:
                with self.weights.changed_by_engine():
                    self.writes.apply(only_new=True)
            self.writes.new = []
            output = self._watched(function, args, kwargs)
        return output

    @contextmanager
    def suspended(self, *, is_nested: bool = False) -> Iterator[None]:
        """The model is an ordinary one in this block, except that it doesn't write to itself."""
        before, self.is_inside, self._is_nested = (self.is_inside, self._is_nested), True, is_nested
        try:
            with self.spectral_norms.held():
                yield
        finally:
            self.is_inside, self._is_nested = before

    def update_from_weights(self) -> None:
        """Once for each update, make the writes that were taken out of the forward passes."""
        with torch.no_grad():
            self.writes.apply()
        self.is_inside = True
        try:
            self.spectral_norms.iterate()
        finally:
            self.is_inside = False

    def settle(self) -> None:
        """On an accelerator, a pass that no step has followed may have written to the model unnoticed so far."""
        with self._voiding_on_writes():
            self.weights.readback.settle()

    def _watched(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._voiding_on_writes(), self.weights.forward_pass(recorded=(recorded := torch.is_grad_enabled())):
            return (self._record if recorded else self._run_plain)(function, args, kwargs)

    @contextmanager
    def _voiding_on_writes(self) -> Iterator[None]:
        try:
            yield
        except ChangingWriteError as error:
            if error.was_applied:  # with numbers that may have come from the data too
                self.void(is_contaminated=True)
            raise
        except StateWrittenError as error:
            if not error.undone:
                self.void(is_contaminated=True)
            raise

    def _run_plain(self, function: Callable[..., Any], args: Any, kwargs: Any, *, may_learn: bool = True) -> Any:
        with self.suspended(is_nested=True):
            return self._without_writes(function, may_learn=may_learn)(*args, **kwargs)

    def _without_writes(self, function: Callable[..., Any], *, may_learn: bool) -> Callable[..., Any]:
        kind = function, torch.is_grad_enabled(), self.module.training
        return self.writes.without(function, kind, may_learn=may_learn and not provenance.has_read())

    def _require_public(self, inputs: list[Tensor]) -> None:
        if any(self.draws.gave_only_once(one) or provenance.is_followed(one) for one in inputs):
            raise PrivacyError(
                "The model got a private batch inside `with optimizer.public():`, where nothing is clipped or "
                "noised. Use only public data there."
            )

    def _record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        trainable, inputs = self.trainable(), nested.tensors((args, kwargs))
        generator = (origin := fakes.Origin.of(inputs, self._names, self.draws)).generator
        with provenance.paused() as from_batch:
            draw = self.draws.match(inputs, self.batch_dim)
            if not isinstance(draw, str) and trainable:
                self._unmatched, self._serves_generator = None, False
                call = self._new_call(function, draw, (args, kwargs), generator, from_batch)
                output, made = self._run(call, call.arguments, lambda one, name, use=None: tap(one, name, use, call))
        if draw == TWO_BATCHES:
            raise PrivacyError(f"The model got inputs from two batches. {TWO_BATCHES}")
        if isinstance(draw, str) or not trainable:
            self._unmatched, self._serves_generator = draw if isinstance(draw, str) else None, bool(origin.parameters)
            if self._serves_generator:
                self.generator_passes.saw(
                    batch=origin.has_batch, size=self.draws.size_shared_by(inputs, self.batch_dim)
                )
            self.generator_passes.note(generator if trainable and self.draws.waiting() else [])
            output = self._run_plain(function, args, kwargs)
            provenance.mark(nested.tensors(output) if self._unmatched else (), provenance.Unmatched(draw))
            return output
        call.is_random, call.from_batch = draw.copy is not None and call.conditions.random.has_moved(), []
        if getattr(getattr(output, "aux_loss", None), "requires_grad", False) and "labels" in kwargs:
            raise PrivacyError(
                "The model's aux_loss balances experts over the whole batch, which couples examples. Set "
                "output_router_logits=False."
            )
        output = nested.replace(output, track)
        draw.followed.add(() if generator else made)
        return output

    def _new_call(
        self, function: Any, draw: IssuedBatch, given: Any, generator: list[Tensor], from_batch: list[Tensor]
    ) -> Call:
        if given[1].get("num_items_in_batch") is not None:
            raise PrivacyError(
                "num_items_in_batch divides by the batch's tokens, which couples examples. Leave it out."
            )
        trainable, looks_ahead = self.trainable(), self.module.training or self.trains_in_eval_mode
        values = {parameter: self.point(parameter) if looks_ahead else parameter for parameter in trainable}
        arguments, continues = (
            nested.replace(given, untrack),
            any(isinstance(one, Tracked) for one in nested.tensors(given)),
        )
        inputs = nested.tensors(arguments)
        are_given = [draw.gave(tensor) for tensor in inputs]
        made = [tensor for tensor, is_given in zip(inputs, are_given, strict=True) if not is_given]
        unfollowed = [tensor for tensor in inputs if not provenance.is_followed(tensor)]
        draw.followed.reached_model |= len(unfollowed) < len(inputs)
        draw.followed.was_lost |= any(map(self.draws.gave_only_once, unfollowed))
        if draw.users is not None:
            require_as_given(draw, made, self.batch_dim)
        self.draws.hide_generators(draw.fits(made, self.batch_dim) and not continues)
        conditions = Conditions(next(iter(trainable)).device.type)
        widths = draw.widths(inputs)
        return Call(
            self, function, draw, arguments, values, conditions, widths, are_given, continues, generator, from_batch
        )

    def _names(self) -> dict[Tensor, str]:
        return {parameter: name for name, parameter in self.module.named_parameters()}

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

    def _run(self, call: Call, arguments: Any, mark: Callable[..., Tensor]) -> tuple[Any, list[Tensor]]:
        """The output, and all that the pass has left behind of the batch."""
        shared, frozen = {}, {}
        for name, parameter in self.module.named_parameters():
            if parameter in call.values:
                shared[id(parameter)] = Shared.of(parameter, call.values[parameter], name, call.slow)
            elif parameter.requires_grad:
                frozen[id(parameter)] = parameter.detach()
        is_graph = call.draw.examples.nodes is not None
        inputs = nested.tensors(arguments)
        data = [one for one in inputs if is_graph or call.widths.intersection(one.shape)]
        data += [one.data for one in packed.sequences(arguments, call.draw.examples.count)]
        earlier = {
            key: tensor for key, (tensor, batch) in _left_behind.copy().items() if batch is not call.draw.identity
        }
        trace = Trace(shared, frozen, data, mark, earlier, call.from_batch, any(one.requires_grad for one in inputs))
        function = self._without_writes(call.function, may_learn=arguments is call.arguments)
        again = functools.partial(retap, self.anchor)
        with self.suspended(is_nested=True), checkpoints_followed(trace, again), eagerly(), trace:
            output = function(*arguments[0], **arguments[1])
        call.operations = call.operations or frozenset(trace.operations)
        self.reads_earlier_batches |= trace.read_earlier
        for key, tensor in trace.results().items():
            _left_behind[key] = weakref.ref(tensor, lambda _, key=key: _left_behind.pop(key, None)), call.draw.identity  # type: ignore[misc]

        def marked(tensor: Tensor) -> Tensor:
            return mark(tensor, OUTPUT) if tensor.requires_grad and not trace.is_penalty(tensor) else tensor

        return nested.replace(output, marked), trace.made_from_batch()

    def backward(self, graph: Graph, gradient: Tensor | None, retain_graph: bool) -> None:
        """Whatever goes wrong, no part of this pass can reach a step."""
        try:
            with torch.autocast(graph.loss.device.type, enabled=False), self.spectral_norms.held():
                if self.recording is None and fakes.is_of_fakes_alone(graph):
                    for site in graph.sites:
                        site.sink = _ignore
                    self.generator_passes.backward(graph, gradient, retain_graph)
                else:
                    self._backward(graph, gradient, retain_graph)
        except BaseException as error:
            self.recording, self.refusal = None, f"The backward pass failed, so there is no gradient. {error}"
            raise
        finally:
            for site in graph.sites:
                site.sink = None

    def penalty_of(self, loss: Tensor) -> Penalty | None:
        """What `backward()` would find, without a pass through the model."""
        autocast = torch.autocast(loss.device.type, enabled=False)
        with torch._C.DisableTorchFunctionSubclass(), provenance.paused(), autocast, self.spectral_norms.held():
            graph = Graph(loss)
            if not graph.calls:
                return None
            if (terms := self._admit(graph)[2]).follow_a_read:
                raise PrivacyError(TAKEN_OUT)
            return terms.gradient(None, self.weight)

    def _backward(self, graph: Graph, gradient: Tensor | None, retain: bool) -> None:
        draw, inputs, terms = self._admit(graph)
        count = draw.examples.count
        for node in graph.scales:
            node.factor = 1.0
        penalty = terms.gradient(gradient, self.weight)
        if penalty and terms.follow_a_read and draw.place.part == 0:  # that of a later part is never used
            penalty = settled(penalty, draw.penalty)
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
        if penalty is not None:
            recording.penalty = penalty if recording.penalty is None else recording.penalty + penalty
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
        self._withheld.plant(scaling.to_unscale(first.values) if graph.scales else first.values)
        if count > 1:
            recording.loss_forms.add(graph.loss_form(self.reduction))
        recording.recognised &= not draw.guessed and all(call.continues or any(call.given) for call in graph.calls)
        recording.slow.update(*(call.slow for call in graph.calls))
        self.recording, self.trains_in_eval_mode = recording, not self.module.training

    def _new_recording(self, draw: IssuedBatch, scale: float, conditions: Conditions) -> Recording:
        """A user's gradient is the mean of their records'."""
        divisor = draw.examples.count if self.reduction == "mean" else 1
        gain = divisor / scale / (1 if draw.users is None else draw.users.bincount().double())
        return Recording(draw, BatchGradients(gain), conditions, scale=scale)

    def _admit(self, graph: Graph) -> tuple[IssuedBatch, list[Tensor], Terms]:
        """Refuse a graph that can't be clipped. Returns its batch, the other tensors that ask for a gradient, and the
        terms that depend on the weights alone, which the graph no longer holds."""
        if any(call.recorder is not self for call in graph.calls):
            raise PrivacyError(
                "This loss runs through two private models. Put both in one module, such as an nn.ModuleList, and make "
                "that private. To keep an optimizer for each, pass optimizer=[first, second]."
            )
        draws = {call.draw for call in graph.calls} | ({self.recording.draw} if self.recording else set())
        if len(draws) > 1:
            raise PrivacyError(TWO_BATCHES)
        graph.require_no_checkpoints()
        draw, names = draws.pop(), self._names()
        terms = Terms(graph, {parameter: names[parameter] for parameter in graph.calls[0].values}, draw.followed)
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
        generators = {parameter for call in graph.calls for parameter in call.generator}  # which get no gradient
        for leaf in graph.leaves:
            is_outside = isinstance(leaf, nn.Parameter) and not isinstance(leaf, fallback.Private) and leaf not in names
            if is_outside and leaf not in generators:
                raise PrivacyError(fakes.OUTSIDE_PARAMETER.format(tuple(leaf.shape)))
        plain = [leaf for leaf in graph.leaves if not isinstance(leaf, nn.Parameter) and leaf is not self.anchor]
        return draw, plain, terms

    def _stray_gradient(self, parameter: Tensor) -> None:
        if self.is_public:
            return
        parameter.grad = None
        if self.refusal is None and not (self._serves_generator and self.recording is None):
            self.refusal = self._unmatched or OUTSIDE.format(self.trainable().get(parameter, "A parameter"), _UNTRACED)
            warnings.warn(
                f"backward() on a private model left no gradient, and step() will be refused. {self.refusal} "
                "Once private training is over, privacy.to_standard_module(model) makes the model an ordinary one.",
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
