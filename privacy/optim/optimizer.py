"""The optimizer that clips, adds noise, charges the ledger and then lets the user's optimizer step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from privacy.accounting.ledger import Ledger, Segment
from privacy.accounting.observations import Observed
from privacy.clipping.clip import ClippedSum, Clipping
from privacy.clipping.recorder import TWO_BATCHES, Recorder, Recording, recorder_of
from privacy.clipping.replay import RandomState
from privacy.errors import PrivacyError, require_positive
from privacy.optim import state
from privacy.optim.diagnostics import Diagnostics
from privacy.optim.disk import DiSK, Filter
from privacy.optim.release import Perturbation, buffer
from privacy.randomness import Randomness
from privacy.ranks import VoidedError, digest
from privacy.sampling.draws import NO_FRESH_BATCH, Place
from privacy.sampling.loader import PrivateLoader


@dataclass(frozen=True)
class Mechanism:
    """Everything that the guarantee rests on, bound together so that the parts can't drift apart."""

    loader: PrivateLoader
    recorder: Recorder
    clipping: Clipping
    randomness: Randomness
    ledger: Ledger
    charge: Callable[[Segment, Observed], None]  # raises if the step may not be taken
    note: Callable[[Observed], None]
    void: Callable[[], None]  # the steps so far turned out to mix examples
    catch_up: Callable[[], None]  # on several ranks, all must call it together
    diagnoses: bool = False


@dataclass
class _Parts:
    """The clipped sum of a split batch so far. It has no noise, and never leaves the optimizer."""

    place: Place
    bound: float = 0.0
    sums: dict[Tensor, Tensor] = field(default_factory=dict)
    observed: Observed = field(default_factory=Observed)
    norms: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # with which were clipped, for diagnostics


class PrivateOptimizer(Optimizer):
    """Steps `original_optimizer` on (Σ clipped gradients + N(0, σ²C²)) / expected_batch_size, filtered if DiSK is on.

    σ is `noise_multiplier` and C is `max_grad_norm`. Both are read, applied and charged at each step, so a scheduler
    may set them. Before a step, `.grad` is None; after it, `.grad` is the noisy gradient that was used.
    """

    def __init__(
        self,
        original: Optimizer,
        mechanism: Mechanism,
        noise_multiplier: float,
        max_grad_norm: float,
        denoiser: Filter | None,
    ) -> None:
        # Optimizer.__init__ is left out: the groups and the state stay with the original.
        self.original_optimizer, self.noise_multiplier, self.max_grad_norm = original, noise_multiplier, max_grad_norm
        self._mechanism, self._loader, self._recorder = mechanism, mechanism.loader, mechanism.recorder
        self._filter = denoiser
        self.diagnostics: Diagnostics | None = None
        self._perturbation = Perturbation(mechanism.randomness, mechanism.loader.sampling.bands)
        self._parts: _Parts | None = None
        self._loaded = True  # the ranks have yet to compare their weights
        self._last = Place(-1, -1)
        self._in_closure = self._stepping = False
        self._recorder.point = denoiser.look_ahead if denoiser else self._recorder.point
        self._recorder.planner.on_late_mixing = self._void
        original.register_step_pre_hook(self._refuse_direct_step)

    def __getattr__(self, name: str) -> Any:
        """`param_groups`, `state`, `defaults` and the hooks are the original's."""
        if name == "original_optimizer":
            raise AttributeError(name)
        return getattr(self.original_optimizer, name)

    def __reduce__(self) -> Any:
        raise PrivacyError("A private optimizer can't be copied or pickled: its ledger would fork. Use state_dict().")

    @property
    def expected_batch_size(self) -> int:
        return self._loader.sampling.batch_size

    @property
    def clipping(self) -> str:
        return self._mechanism.clipping.mode

    @property
    def denoiser(self) -> DiSK | None:
        return self._filter.settings if self._filter else None

    def signal_skip_step(self, *_: Any, **__: Any) -> None:
        raise PrivacyError("Opacus's BatchMemoryManager doesn't work here. Use: from privacy import BatchMemoryManager")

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
        return state.pack(self.original_optimizer, self._mechanism.ledger, self._filter)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state.load(self.original_optimizer, state_dict, self._mechanism.ledger, self._filter)
        self._parts, self._loaded = None, True

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one private step. With a closure, returns its value; in DiSK's two-point form, its value at x_t."""
        value = None
        if closure is not None:
            earlier = self._recorder.recording and self._recorder.recording.draw
            value = self._evaluate(closure)
            if earlier and self._recorder.recording and self._recorder.recording.draw is not earlier:
                self._recorder.refusal = TWO_BATCHES
        elif self._filter and abs(self._filter.mix - 1) > 1e-12:
            raise PrivacyError(
                "DiSK with an explicit gamma takes each gradient at two points, so it needs optimizer.step(closure), "
                "where closure() computes the loss and calls backward(). Leave gamma out to keep the loop as it is."
            )
        with self._loader.generators.stepping(), torch.no_grad():
            self._release(self._take_recording())
        return value

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        recorder, denoiser = self._recorder, self._filter
        recorder.clear()
        self._loader.generators.hide()
        ahead, self._in_closure = recorder.point, True
        try:
            with torch.enable_grad():
                if denoiser and denoiser.has_moved and abs(denoiser.mix - 1) > 1e-12:
                    before, recorder.weight = RandomState(), denoiser.mix
                    closure()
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
        self._recorder.clear()
        if recorder_of(self._recorder.module) is not self._recorder:
            raise PrivacyError("The model has been made private again. Use the optimizer from the latest call.")
        if refusal:
            raise PrivacyError(refusal)
        if recording is None or recording.draw.spent:
            raise PrivacyError(f"step() found no backward() on a new batch. {NO_FRESH_BATCH}")
        for parameter, name in self._recorder.trainable().items():
            if parameter.grad is not None and parameter.grad is not recording.decoy:
                raise PrivacyError(f"The .grad of {name} was set by hand, and can't be clipped. Put it in the loss.")
            parameter.grad = None
        return recording

    def _release(self, recording: Recording) -> None:
        mechanism, place, trainable = self._mechanism, recording.draw.place, list(self._recorder.trainable())
        bound = require_positive("max_grad_norm", self.max_grad_norm)
        sigma = require_positive("noise_multiplier", self.noise_multiplier, or_zero=True)
        with torch.autocast(trainable[0].device.type, enabled=False):
            clipped = ClippedSum(recording.gradients, mechanism.clipping, bound, trainable)
            recording.gradients.parameters.clear()
            parts = self._continue(place)
            parts.bound = max(parts.bound, bound)
            parts.observed.loss_forms |= recording.loss_forms
            parts.observed.padded |= recording.draw.padded
            parts.observed.transformed |= not recording.recognised
            parts.norms += [(clipped.norms, clipped.clipped)] * mechanism.diagnoses
            if place.part + 1 < place.parts:
                recording.draw.spend()
                for parameter in trainable:
                    if parameter not in parts.sums:
                        parts.sums[parameter] = buffer(parameter).zero_()
                    clipped.add_to(parameter, parts.sums[parameter], 1.0)
                self._parts = parts
                return
            for parameter, noisy in self._noisy_means(recording, clipped, parts, sigma, trainable):
                if self._filter:  # copy-on-write, so that whatever changes .grad leaves the filter alone
                    noisy = torch._lazy_clone(self._filter.update(parameter, noisy))
                parameter.grad = noisy.to(parameter.dtype)
        self.diagnostics = Diagnostics.of(parts.norms) if mechanism.diagnoses else None
        self._step_original(trainable)

    def _noisy_means(
        self, recording: Recording, clipped: ClippedSum, parts: _Parts, sigma: float, trainable: list[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        share, place, ranks = 1 / self.expected_batch_size, parts.place, self._loader.ranks
        std, seen = sigma * parts.bound * share, parts.observed

        def add_mean(parameter: Tensor, out: Tensor) -> None:
            clipped.add_to(parameter, out, share)
            if parameter in parts.sums:
                out.add_(parts.sums.pop(parameter), alpha=share)

        def room(parameter: Tensor) -> Tensor:
            return buffer(parameter, self._filter.lend(parameter) if self._filter else None)

        try:
            self._charge(sigma, parts, place)
        except PrivacyError:
            self._tell_ranks()
            raise
        recording.draw.spend()
        if ranks.size == 1:
            return self._perturbation.alone(trainable, add_mean, room, std, place.turn)
        terms = (sigma, parts.bound, place.epoch, place.batch, place.turn, self._loaded and digest(trainable))
        try:
            means, (padded, transformed) = self._perturbation.together(
                ranks, trainable, add_mean, room, std, place.turn, repr(terms), [seen.padded, seen.transformed]
            )
        except VoidedError:
            self._mechanism.void()
            raise
        self._mechanism.note(replace(seen, padded=padded, transformed=transformed, skipped=0))
        if self._loaded:
            self._mechanism.catch_up()
        self._loaded = False
        return means

    def _void(self) -> None:
        self._mechanism.void()
        self._tell_ranks()

    def _tell_ranks(self) -> None:
        """The others are waiting for a step that this rank refuses."""
        if (ranks := self._loader.ranks).size > 1:
            self._perturbation.refuse(ranks, list(self._recorder.trainable()), voids=self._mechanism.ledger.is_broken)

    def _continue(self, place: Place) -> _Parts:
        parts, self._parts = self._parts, None
        if place.part == 0:
            return _Parts(place)
        if parts is None or parts.place != replace(place, part=place.part - 1):
            raise PrivacyError("A part of a split batch was skipped. Call step() on every part, in order.")
        parts.place = place
        return parts

    def _charge(self, sigma: float, parts: _Parts, place: Place) -> None:
        """Runs before anything is released."""
        expected = self._last.batch + 1 if place.epoch == self._last.epoch else 0
        parts.observed.skipped, parts.observed.probed = abs(place.batch - expected), self._recorder.planner.probed
        sampling, draws = self._loader.sampling, self._loader.draws
        if sampling.bands > 1 and place.turn < draws.turn:
            raise PrivacyError(
                "Banded noise needs the batches in the order drawn, and this one's turn has passed. Step on each batch "
                "before starting another pass over the loader."
            )
        use = {"shuffle": place.epoch, "banded": place.turn // sampling.bands}.get(sampling.scheme)
        self._mechanism.charge(Segment(sigma, parts.bound, use), parts.observed)
        self._last, draws.turn = place, place.turn + 1

    def _step_original(self, trainable: list[Tensor]) -> None:
        for parameter in set(state.parameters_of(self.original_optimizer)).difference(trainable):
            parameter.grad = None
        self._stepping = True
        try:
            self.original_optimizer.step()
        finally:
            self._stepping = False
        if self._filter:
            self._filter.moved(trainable)

    def _refuse_direct_step(self, *_: Any) -> None:
        if not self._stepping and recorder_of(self._recorder.module) is self._recorder:
            raise PrivacyError("This is the original optimizer. Step the one that make_private returned.")
