"""The optimizer that clips, adds noise, charges the ledger and then lets the user's optimizer step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from privacy import _opacus_names, admission, repeatability
from privacy.core.clipping import ClippedTotal
from privacy.core.fetch import fetch
from privacy.core.mechanism import Release
from privacy.core.model_state import StateWrittenError
from privacy.core.randomness import RandomState
from privacy.core.ranks import VoidedError
from privacy.core.sampler import BatchPosition
from privacy.errors import PrivacyError, require_positive
from privacy.joined_optimizer import JoinedOptimizer
from privacy.optim import state, update
from privacy.optim.diagnostics import Diagnostics
from privacy.optim.disk import DiSK
from privacy.run import Run
from privacy.tracing import provenance
from privacy.tracing.batches import NO_FRESH_BATCH, TWO_BATCHES
from privacy.tracing.independence import MixingError
from privacy.tracing.loader import PrivateLoader
from privacy.tracing.observations import Doubt, Observations, Observed
from privacy.tracing.penalty import Coefficients, Penalty
from privacy.tracing.recorder import Recorder, Recording, recorder_of
from privacy.tracing.spot_check import SpotCheck
from privacy.tracing.withheld import BY_HAND

_ORIGINALS = ("param_groups", "state", "defaults")
_FIXED = ("expected_batch_size", "clipping", "denoiser", "loss_reduction", "secure_mode", "generator")


@dataclass
class _PendingStep:
    """What the physical batches of one step have given so far."""

    place: BatchPosition
    total: ClippedTotal
    settings: list[Any]  # at its first part
    penalty: Penalty | None = None  # of its first part, which every batch has
    observed: Observed = field(default_factory=Observed)


class PrivateOptimizer(Optimizer):
    """Steps `original_optimizer` on (Σ clipped gradients + N(0, σ²C²)) / expected_batch_size, filtered if DiSK is on.

    σ is `noise_multiplier` and C is `max_grad_norm`. Both are read, applied and charged at each step, so a scheduler
    may set them. Before a step, `.grad` reads as zeros; after it, `.grad` is the noisy gradient that was used.
    `step_was_skipped` says that the latest `step()` took in a part of a split batch, and left the weights as they were.
    """

    noise_multiplier: float
    max_grad_norm: float
    accumulated_iterations = 1  # Opacus's accountants multiply the sample rate by this

    def __init__(self, run: Run, loader: PrivateLoader, observations: Observations) -> None:
        # Optimizer.__init__ is left out: the groups and the state stay with the original.
        self.original_optimizer = original = run.optimizer
        self._run, self._loader, self._observations, self._filter = run, loader, observations, run.denoiser
        self._schedule = state.Schedule(
            self, run.bookkeeper.plan.noise_multiplier, run.max_grad_norm, run.adaptive_bound
        )
        self._resume(state.adopt(original, run.ledger, run.denoiser))
        observations.entries.append(
            (run.entry, Observed(doubts={Doubt.INDEXED} if run.data_lies_outside_records else set()))
        )
        batch_dim, parameters = int(not run.options.batch_first), partial(state.parameters_of, original)
        self._recorder = Recorder(run.module, parameters, loader.draws, batch_dim, run.options.loss_reduction)
        self._recorder.attach()
        self._recorder.update_from_weights()
        self._recorder.point = run.denoiser.look_ahead if run.denoiser else self._recorder.point
        self._recorder.void = self._recorder.planner.on_late_mixing = self._void
        self._recorder.generator_passes.settings = run.entry.settings
        self._recorder.generator_passes.sizes_are_secret = loader.sampling.scheme != "shuffle"
        self._spot_check = SpotCheck(run, self._recorder, loader, observations)
        self._watch = repeatability.WatchedMeans(run.means, run.module)
        self.diagnostics: Diagnostics | None = None
        self._pending: _PendingStep | None = None
        self._loaded = True  # the ranks have yet to compare their weights
        self._last = BatchPosition(-1, -1)
        self._coefficients, self._first_settings = Coefficients(), list[Any]()
        self._in_closure = self._stepping = self._has_public_steps = self.step_was_skipped = False
        self._step_hooks: list[Callable[[PrivateOptimizer], Any]] = []
        for one in (original, *(original.optimizers if isinstance(original, JoinedOptimizer) else ())):
            one.register_step_pre_hook(self._refuse_direct_step)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:
            raise PrivacyError(
                f"optimizer.{name} can't be changed: the ledger was told of it. Call make_private again."
            )
        object.__setattr__(self.original_optimizer if name in _ORIGINALS else self, name, value)

    def __getattr__(self, name: str) -> Any:
        """`param_groups`, `state`, `defaults` and the hooks are the original's."""
        if name == "original_optimizer":
            raise AttributeError(name)
        if name in _opacus_names.OPTIMIZER:
            raise _opacus_names.missing(_opacus_names.OPTIMIZER, self, name)
        return getattr(self.original_optimizer, name)

    def __reduce__(self) -> Any:
        raise PrivacyError("A private optimizer can't be copied or pickled: its ledger would fork. Use state_dict().")

    @property
    def expected_batch_size(self) -> int:
        return self._loader.sampling.batch_size

    @property
    def clipping(self) -> str:
        return self._run.entry.clipping

    @property
    def denoiser(self) -> DiSK | None:
        return self._filter.settings if self._filter else None

    @property
    def band_coefficients(self) -> list[float]:
        return list(self._run.mechanism.band_coefficients)

    @property
    def means(self) -> dict[str, float]:
        """The latest value of each of `noisy_means`. ε covers them."""
        return self._run.means.latest()

    @property
    def params(self) -> list[Tensor]:
        return list(self._recorder.trainable())

    @property
    def loss_reduction(self) -> str:
        return self._recorder.reduction

    @property
    def secure_mode(self) -> bool:
        return self._run.sampler.randomness.secure

    @property
    def _is_last_step_skipped(self) -> bool:
        """Opacus has no public name for this."""
        return self.step_was_skipped

    def attach_step_hook(self, function: Callable[["PrivateOptimizer"], Any]) -> None:
        """Call `function(optimizer)` in each update, once `.grad` is the noisy gradient and before the weights move."""
        self._step_hooks.append(function)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)
        try:
            self._recorder.trainable()
        except PrivacyError:
            self.param_groups.pop()
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.original_optimizer.zero_grad(set_to_none=True)
        if not self._in_closure:
            self._recorder.clear()

    def state_dict(self) -> dict[str, Any]:
        """The original's, with the ledger and DiSK's state. It holds no noise and no generator."""
        self._recorder.settle()
        return state.pack(
            self.original_optimizer,
            self._run.ledger,
            self._filter,
            schedule=self._schedule.stored(),
            **self._run.stored(),
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resume(state.load(self.original_optimizer, state_dict, self._run.ledger, self._filter))
        self._pending, self._loaded = None, True
        self._run.finish_if_over(self._run.steps_left)
        self._recorder.weights.forget()

    def _resume(self, stored: dict[str, Any]) -> None:
        self._schedule.resume(stored)
        self._run.continues(stored)

    @contextmanager
    def public(self) -> Iterator[None]:
        """In this block the model is an ordinary one, for training on public data or for changing its weights.

        Nothing is clipped, noised or charged, and `step()` is the original optimizer's. The report says that it was
        used. The engine refuses this loader's batches there, but can't know other private data when it sees it.
        """
        recorder = self._recorder
        if recorder.is_public:
            yield
            return
        if self._pending or recorder.recording:
            raise PrivacyError(
                "A private step is under way, and its weights must hold still. Enter optimizer.public() after step(), "
                "and with split batches only `if not optimizer.step_was_skipped`."
            )
        if recorder.draws.has_issued():  # even before the first step, the loop then holds private data
            self._observations.seen_in(self._run.entry).doubts.add(Doubt.PUBLIC)
        self._note(Doubt.PUBLIC)
        self._spot_check.forget_weights()
        recorder.settle()
        recorder.is_public = self._loaded = self._has_public_steps = True
        try:
            with recorder.weights.changed_by_engine():
                self.zero_grad()
                yield
        finally:
            recorder.is_public = False
            self.zero_grad()

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one private step. With a closure, returns its value; in DiSK's two-point form, its value at x_t."""
        value = None
        if self._recorder.is_public:
            return self.original_optimizer.step(closure)
        if closure is not None:
            earlier = self._recorder.recording and self._recorder.recording.draw
            value = self._evaluate(closure)
            if earlier and self._recorder.recording and self._recorder.recording.draw is not earlier:
                self._recorder.refusal = TWO_BATCHES
        elif self._filter and self._filter.takes_two_points:
            raise PrivacyError(
                "DiSK with an explicit gamma takes each gradient at two points, so it needs optimizer.step(closure), "
                "where closure() computes the loss and calls backward(). Leave gamma out to keep the loop as it is."
            )
        with self._loader.generators.stepping(), torch.no_grad(), provenance.paused():
            self._release(self._take_recording())
        return value

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        recorder, denoiser = self._recorder, self._filter
        recorder.clear()
        self._loader.generators.hide()
        ahead, self._in_closure = recorder.point, True
        try:
            with torch.enable_grad():
                if denoiser and denoiser.has_moved and denoiser.takes_two_points:
                    before, recorder.weight = RandomState(), denoiser.mix
                    closure()
                    provenance.forget_reads()
                    before.restore()  # both points see the same dropout masks
                    recorder.weight, recorder.point = 1 - denoiser.mix, lambda parameter: parameter
                return closure()
        except BaseException:
            recorder.clear()
            raise
        finally:
            recorder.weight, recorder.point, self._in_closure = 1.0, ahead, False

    def _take_recording(self) -> Recording:
        recording, refusal = self._recorder.recording, self._recorder.refusal
        try:
            self._recorder.generator_passes.require_stepped()
        finally:
            self._recorder.clear()
        if recorder_of(self._recorder.module) is None:
            raise PrivacyError("The model has been made an ordinary one again. Call make_private to go on training.")
        if recorder_of(self._recorder.module) is not self._recorder:
            raise PrivacyError(
                "The model has been made private again. Use the optimizer from the latest call. For two optimizers, "
                "make one call with optimizer=[first, second]."
            )
        if refusal:
            raise PrivacyError(refusal)
        if recording is None or recording.draw.spent:
            raise PrivacyError(f"step() found no backward() on a new batch. {NO_FRESH_BATCH}")
        for parameter, name in self._recorder.trainable().items():
            if parameter.grad is not None:
                raise PrivacyError(BY_HAND.format(f"The .grad of {name}"))
        return recording

    def _release(self, recording: Recording) -> None:
        place, trainable = recording.draw.place, list(self._recorder.trainable())
        bound = require_positive("max_grad_norm", self.max_grad_norm)
        require_positive("noise_multiplier", self.noise_multiplier, or_zero=True)
        step = self._continue(place)
        if recording.draw.parts_tell_size:
            self._require_uncounted(step, trainable)
        step.penalty = recording.penalty if place.part == 0 else step.penalty
        provenance.follow_past_steps(
            bool(recording.penalty) or self._has_public_steps or self._recorder.generator_passes.were_seen
        )
        try:
            if place.part == 0 and self.noise_multiplier:  # without noise, there is no ε to protect
                self._spot_check.confirm_penalty(recording, step.observed)
            self._coefficients.note(recording.penalty)
            self._observe(recording, step.observed)
            self._observations.admit(step.observed)
            self._recorder.weights.look()
            self._spot_check.add(recording, step.total, bound, trainable, step.observed)
            self._recorder.weights.readback.settle()
        except MixingError:
            self._void("loss")
            raise
        except PrivacyError as error:
            if isinstance(error, StateWrittenError) and not error.undone:
                self._void(is_contaminated=True)
            else:
                self._run.mechanism.refuse(trainable)
            raise
        if self._recorder.weights.were_rewritten:
            step.observed.doubts.add(Doubt.REWRITTEN)
        self._measure(recording, trainable)
        self.step_was_skipped = place.part + 1 < place.parts
        if self.step_was_skipped:
            recording.draw.spend()
            step.total.fold()
            self._pending = step
            return
        self._take(step, recording, trainable)
        self._recorder.update_from_weights()
        self._recorder.weights.remember()
        if self._run.means:
            with self._recorder.suspended():
                self._watch.look_again_later()
        self._spot_check.after_step(recording)

    def _require_uncounted(self, step: _PendingStep, trainable: list[Tensor]) -> None:
        self._first_settings = self._first_settings or step.settings
        if step.settings == self._settings():
            return
        if step.settings == self._first_settings:
            self._run.mechanism.refuse(trainable)
        else:  # the same schedule has had a say in earlier updates
            self._void("sampling")
        raise PrivacyError(
            "The learning rate or another setting changed between two parts of one batch. The number of parts follows "
            "the batch's secret size, so a schedule that counts them would put that size into the weights. Step the "
            "scheduler only `if not optimizer.step_was_skipped`, or split with padded=True."
        )

    def _measure(self, recording: Recording, trainable: list[Tensor]) -> None:
        """For the noisy means, the engine reads the batch's records again, each unit's alone."""
        run, draw, loader = self._run, recording.draw, self._loader.original
        if draw.place.part == 0:
            run.means.start_step([])
        if run.means and not draw.placeholder:
            sizes = 1 if draw.users is None else draw.users.bincount().tolist()
            units = [unit.tolist() for unit in torch.tensor(draw.records).split(sizes)]
            secret = run.sampler.randomness.masks(run.sampler.ranks.rank, draw.place.turn, draw.place.part)
            try:
                with self._recorder.suspended():
                    stacks = fetch(loader.dataset, loader.collate_fn, units, secret)
                    for _ in self._watch.measuring([(stacks, True)], trainable, run.entry.steps, secret):
                        pass
            except Exception as error:
                if isinstance(error, StateWrittenError) and not error.undone:
                    self._void(is_contaminated=True)
                elif isinstance(error, repeatability.StatefulLossError):
                    self._void("loss")
                else:
                    run.mechanism.refuse(trainable)
                raise

    def _observe(self, recording: Recording, seen: Observed) -> None:
        place, draw = recording.draw.place, recording.draw
        expected = self._last.batch + 1 if place.epoch == self._last.epoch else 0
        found = {
            Doubt.REWEIGHTED: self._coefficients.have_changed,
            Doubt.COUNTED: draw.parts_tell_size,
            Doubt.PADDED: draw.padded,
            Doubt.TRANSFORMED: not recording.recognised,
            Doubt.SKIPPED: place.batch != expected or self._loader.draws.has_companion(draw),
            Doubt.CARRIED: self._recorder.reads_earlier_batches,
            Doubt.UNDECIDED: self._recorder.planner.undecided,
        }
        seen.doubts |= {doubt for doubt, is_found in found.items() if is_found}
        seen.loss_forms |= recording.loss_forms
        seen.probed = self._recorder.planner.probed

    def _take(self, step: _PendingStep, recording: Recording, trainable: list[Tensor]) -> None:
        run, seen = self._run, step.observed
        if step.penalty:
            run.entry.settings["Penalty on the weights"] = "added after the noise, so it must depend on no record"
        self._observations.note(run.entry, seen)  # first, so that the marks reach the ledger file with the charge
        flags = [doubt in seen.doubts for doubt in Doubt]
        release = Release(step.place, trainable, self.noise_multiplier, self.max_grad_norm, self._loaded, flags)
        charged = run.entry.steps
        run.announce_step(run.steps_left)
        recording.points.clear()
        try:
            means = run.mechanism.release(step.total, release)
        except VoidedError:
            run.bookkeeper.mark("model", "broken")
            raise
        finally:
            if run.entry.steps > charged:
                self._last = step.place
                recording.draw.spend()
        if run.sampler.ranks.size > 1:
            seen.doubts |= {doubt for doubt, is_set in zip(Doubt, flags, strict=True) if is_set}
            self._observations.note(run.entry, seen)
            if self._loaded:
                run.catch_up()
        self._loaded = False
        if step.penalty:  # on the scale of the loss that it was added to
            means = step.penalty.added_to(
                means, 1 if self._recorder.reduction == "mean" else 1 / self.expected_batch_size
            )
        update.set_gradients(self.original_optimizer, means, self._filter, release.max_grad_norm, run.adaptive_bound)
        self.diagnostics = Diagnostics.of(step.total.norms) if run.options.diagnostics else None
        for hook in self._step_hooks:
            hook(self)
        self._stepping = True
        try:
            self.original_optimizer.step()
        finally:
            self._stepping = False
        if self._filter:
            self._filter.moved(trainable)

    def _note(self, doubt: Doubt) -> None:
        """Between steps. Before the first, there is nothing to doubt."""
        if self._run.entry.steps:
            self._observations.note(self._run.entry, Observed(doubts={doubt}, probed=self._recorder.planner.probed))
            self._run.bookkeeper.catch_up()

    def _void(self, assumption: str = "model", *, is_contaminated: bool = False) -> None:
        """The steps so far turned out to have no guarantee."""
        if is_contaminated:
            admission.contaminated.add(self._run.module)
        self._run.bookkeeper.mark(assumption, "broken")
        self._run.mechanism.refuse(list(self._recorder.trainable()), voids=self._run.ledger.is_broken)

    def _continue(self, place: BatchPosition) -> _PendingStep:
        step, self._pending = self._pending, None
        if place.part == 0:
            total = ClippedTotal(self._run.mechanism.clipping, self._recorder.weights.readback)
            return _PendingStep(place, total, self._settings())
        if step is None or step.place != replace(place, part=place.part - 1):
            raise PrivacyError("A part of a split batch was skipped. Call step() on every part, in order.")
        step.place = place
        return step

    def _settings(self) -> list[Any]:
        """All that a scheduler may set."""
        values = [value for group in self.param_groups for key, value in group.items() if key != "params"]
        plain = [value.tolist() if isinstance(value, Tensor) else value for value in values]
        return [self.noise_multiplier, self.max_grad_norm, *plain]

    def _refuse_direct_step(self, *_: Any) -> None:
        if not (self._stepping or self._recorder.is_public) and recorder_of(self._recorder.module) is self._recorder:
            raise PrivacyError(
                "This is the original optimizer. Step the one that make_private returned, or for public data step "
                "inside `with optimizer.public():`."
            )
