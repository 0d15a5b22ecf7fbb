"""Comparing what a loop really produced, at its real batch size, with the core's gradients of the validated loss."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from privacy import repeatability
from privacy.core import nested
from privacy.core.clipping import ClippedTotal
from privacy.core.fetch import read_records, stacked
from privacy.core.model_state import StateWrittenError
from privacy.core.per_record import PerRecordLoss, Point, as_loss
from privacy.core.randomness import TORCH_WORDS, Randomness, Source, generators_kept, seed_all
from privacy.core.step import clipped_total
from privacy.errors import PrivacyError
from privacy.run import Run
from privacy.tracing import provenance
from privacy.tracing.batches import IssuedBatch, IssuedBatches
from privacy.tracing.generators import seed_python_and_numpy_from_torch
from privacy.tracing.independence import MixingError
from privacy.tracing.loader import PrivateLoader
from privacy.tracing.observations import Doubt, Observations, Observed
from privacy.tracing.penalty import Penalty, is_same_penalty
from privacy.tracing.recorder import Recorder, Recording
from privacy.tracing.replay import Conditions, modes_kept, without_dropout

_COUPLED = (
    "The loss couples examples: in a batch of {}, their gradients aren't those that they have alone. Look for a top-k "
    "or a threshold over the batch, scaling by its statistics, or a dependence on a row's place. Use a mean of terms "
    "that each depend on one example, or train with private_steps, which shows the loss one record at a time."
)

_UNCONFIRMED = (
    "The loss has a penalty on the weights, which isn't clipped and so must depend on no record. To confirm that, the "
    "engine needs the loss as a function. Before training, call engine.validate(model, loader, loss) with a "
    "loss(model, batch) that holds the penalty, and mend any problem that it finds. Or train with private_steps."
)
_PENALTY = (
    "The penalty on the weights isn't the one that the validated loss gives beside another record, and it isn't "
    "clipped. It must not be random, or depend on the batch or its size: divide it by optimizer.expected_batch_size "
    "rather than len(x). If the loop changes or drops it, validate a function that reads the loop's variables."
)


class _Match(Enum):
    SAME = auto()
    ROUGH = auto()  # rounding could explain the difference, and so could a slight coupling
    DIFFERENT = auto()


@dataclass
class _Sentinel:
    """One record's loss just after a step. Until the next, only what the loop carries can change it."""

    loss: Callable[..., Tensor]
    batch: Any
    secret: Source
    modes: list[bool] | None = None
    value: Tensor | None = None


class SpotCheck:
    """Compares the first step, then ever fewer: every fourfold, and from the 256th on every 256th."""

    def __init__(self, run: Run, recorder: Recorder, loader: PrivateLoader, observations: Observations) -> None:
        self._run, self._recorder, self._loader, self._observations = run, recorder, loader, observations
        self._due = 0
        self._tried: set[str] = set()
        self._sentinel: _Sentinel | None = None
        self._had_penalty = False
        self._foreseen: tuple[list[int], Penalty | None] | None = None  # the weights' versions, and their penalty
        self._settled: tuple[IssuedBatch, list[int]] | None = None  # the latest batch then, and the weights' versions
        recorder.before_pass = self._settle_penalty
        loader.draws.keeps_copies = lambda: (
            bool(observations.functions)
            and (run.entry.steps >= self._due or not self._tried.issuperset(self._validated_forms()))
        )

    def add(
        self, recording: Recording, total: ClippedTotal, bound: float, trainable: list[Tensor], seen: Observed
    ) -> None:
        """Add `recording` to `total`, after comparing it if it is due. Raises `MixingError` if examples are coupled."""
        if self._sentinel and self._sentinel.value is not None:
            sentinel, self._sentinel = self._sentinel, None
            if (now := self._value(sentinel)) is not None and not repeatability.is_same_loss(sentinel.value, now):  # type: ignore[arg-type]
                seen.doubts.add(Doubt.DRIFTS)
        forms, draw = recording.loss_forms, recording.draw
        is_known = bool(forms) and all(form in self._observations.functions for form in forms)
        if draw.copy is None or draw.placeholder or not is_known:
            total.add(recording.gradients, bound, trainable)
            return
        found = ClippedTotal(self._run.mechanism.clipping)
        found.add(recording.gradients, bound, trainable)
        found.fold()
        steps, loss = self._run.entry.steps, self._observations.functions[min(forms)]
        self._due, self._tried = min(4 * steps + 3, steps + 256), self._tried | forms
        try:
            with generators_kept(), modes_kept(self._run.module), torch.enable_grad():
                doubt = self._compare(recording, loss, found, trainable)
        except MixingError:
            self._observations.verdicts |= dict.fromkeys(forms, "broken")
            raise
        except StateWrittenError:
            raise
        except Exception:  # as where the loss needs two examples
            doubt = Doubt.UNCOMPARED
        seen.doubts |= {doubt} if doubt else set()
        seen.compared |= forms
        total.absorb(found)

    def confirm_penalty(self, recording: Recording, seen: Observed) -> None:
        """Before every update: its penalty, or lack of one, must be what the validated loss gives on a fixed record.

        So the batch has no say in it, by whatever route it might have come. An earlier one could, through
        what the loss holds, so any change in the penalty since the last update is noted.
        """
        passed, foreseen, self._foreseen = self._observations.passed, self._foreseen, None
        if not (recording.penalty or self._had_penalty or (passed and passed.has_penalty)):
            return
        if passed is None:
            raise PrivacyError(_UNCONFIRMED)
        fixed = self._penalty(recording.draw, recording.conditions, passed.loss, recording.points.values())
        if not is_same_penalty(recording.penalty, fixed):
            raise PrivacyError(_PENALTY)
        if foreseen and foreseen[0] == self._versions() and not is_same_penalty(recording.penalty, foreseen[1]):
            seen.doubts.add(Doubt.REWEIGHTED)
        self._had_penalty |= recording.penalty is not None

    def after_step(self, recording: Recording) -> None:
        if self._had_penalty and (passed := self._observations.passed):
            with suppress(PrivacyError):  # the next step will meet it
                penalty = self._penalty(recording.draw, recording.conditions, passed.loss, [self._point()])
                self._foreseen = self._versions(), penalty
        if self._sentinel and self._sentinel.value is None:
            first, again = self._value(self._sentinel), self._value(self._sentinel)
            self._sentinel.value = first
            if first is None or again is None or not repeatability.is_same_loss(first, again):
                self._sentinel = None  # as with a generator of its own, which leaves the loss uncompared

    def forget_weights(self) -> None:
        """The loop is about to change them, and with them every loss."""
        self._sentinel = self._foreseen = None

    def _settle_penalty(self) -> None:
        """Take the validated penalty while no value of the batch has been read, so that the loop may go on to log."""
        passed, draws, denoiser = self._observations.passed, self._loader.draws, self._run.denoiser
        if not (passed and passed.has_penalty) or self._recorder.draws is not draws or provenance.has_read():
            return
        waiting = [draw for draw in draws.waiting() if draw.place.part == 0]
        if not waiting or self._settled == (waiting[-1], self._versions()) or (denoiser and denoiser.takes_two_points):
            return
        self._settled, penalty = (waiting[-1], self._versions()), None
        conditions = Conditions(next(iter(self._recorder.trainable())).device.type)
        with suppress(PrivacyError):  # the step will meet it
            # As another batch, so that a model that keeps something of this pass is seen to carry it.
            penalty = self._penalty(replace(waiting[-1], identity=object()), conditions, passed.loss, [self._point()])
        provenance.forget_reads()
        for draw in waiting:
            draw.penalty = penalty

    def _point(self) -> Point:
        return Point({one: self._recorder.point(one) for one in self._recorder.trainable()})

    def _validated_forms(self) -> set[str]:
        return self._observations.seen_in(self._run.entry).loss_forms & self._observations.functions.keys()

    def _compare(
        self, recording: Recording, loss: Callable[..., Tensor], found: ClippedTotal, trainable: list[Tensor]
    ) -> Doubt | None:
        """Dropout or augmentation hides the direct comparison. Then the loop must match the loss on its own batch and
        draws, and the loss on the same records, with dropout off, must match the core."""
        loader, draw = self._loader.original, recording.draw
        records = [loader.dataset[index] for index in draw.records]
        units = [loader.collate_fn([nested.copied(record)]) for record in records]
        self._sentinel = _Sentinel(loss, units[0], Randomness(int).masks(0))

        points = recording.points.values()
        if recording.penalty and any(one is not value for point in points for one, value in point.values.items()):
            return Doubt.UNCOMPARED  # the core would take the penalty at DiSK's look-ahead too

        def alone() -> ClippedTotal:
            return self._per_record(recording, loss, units, found.bound, trainable)

        def together(batch: Any) -> tuple[ClippedTotal, bool]:
            return self._replay(recording, loss, batch, found.bound, trainable)

        if not recording.is_random and _match(found, alone(), recording.is_short) is _Match.SAME:
            return None
        is_as_validated = _match(found, together(draw.copy)[0], recording.is_short) is _Match.SAME

        def steady() -> tuple[ClippedTotal, bool]:
            seed_all(Randomness(int).masks(0))
            return together(draw.copy if self._loader.reads_together else loader.collate_fn(nested.copied(records)))

        with without_dropout(self._run.module, as_loss(loss)) as loss:  # which the functions above now use
            total, is_random = steady()
            match = _Match.ROUGH if is_random else _match(total, alone(), recording.is_short)
            if match is _Match.SAME and is_as_validated:
                return None
            if is_random or _match(total, steady()[0], recording.is_short) is not _Match.SAME:
                return Doubt.UNCOMPARED  # the loss or the collator is random in some other way
        if match is _Match.DIFFERENT and not self._loader.reads_together:
            raise MixingError(_COUPLED.format(len(records)))
        return Doubt.UNCOMPARED if is_as_validated else Doubt.DIFFERS

    def _per_record(
        self, recording: Recording, loss: Callable[..., Tensor], units: list[Any], bound: float, trainable: list[Tensor]
    ) -> ClippedTotal:
        if penalty := recording.penalty:
            whole = as_loss(loss)

            def loss(module: nn.Module, batch: Any) -> Tensor:
                return penalty.taken_from(whole(module, batch))

        if (users := recording.draw.users) is not None:  # in an unchanged loop, a user's loss is their records' mean
            each, rows = as_loss(loss), torch.arange(len(units)).split(users.bincount().tolist())
            units = [[units[row] for row in own] for own in rows]

            def loss(module: nn.Module, batch: Any) -> Tensor:
                return torch.stack([each(module, record) for record in batch]).mean()

        core = PerRecordLoss(self._run.module, loss, [*recording.points.values()], Randomness(int).masks(0))
        size = max(8, len(units) // 2)  # so that this takes less memory than the step did
        parts = ((stacked(units[start : start + size]), False) for start in range(0, len(units), size))
        with self._recorder.suspended(), recording.conditions.autocast_again():
            return clipped_total(core, parts, self._run.mechanism.clipping, bound, trainable)

    def _replay(
        self, recording: Recording, loss: Callable[..., Tensor], batch: Any, bound: float, trainable: list[Tensor]
    ) -> tuple[ClippedTotal, bool]:
        """The traced sum of `loss` on `batch`, with the loop's draws. Also whether the loss draws at random."""
        recorder, module, start = self._recorder, self._run.module, recording.conditions
        batch = nested.replace(nested.copied(batch), lambda tensor: tensor.to(trainable[0].device, copy=True))
        forwards: list[None] = []

        def set_generators(_: bool) -> None:
            seed_python_and_numpy_from_torch() if forwards else start.random.restore()
            forwards.append(None)

        draws, is_random = IssuedBatches(set_generators), False
        with _reissued(recorder, draws, batch, recording.draw, recording.draw.examples.count):
            for point in recording.points.values():
                recorder.point, recorder.weight = point.values.__getitem__, point.weight
                forwards.clear()
                provenance.forget_reads()
                with start.autocast_again():
                    value = as_loss(loss)(module, nested.copied(batch))
                is_random = start.random.has_moved()
                value.backward()
            assert recorder.recording is not None
            (total := ClippedTotal(self._run.mechanism.clipping)).add(recorder.recording.gradients, bound, trainable)
        return total, is_random

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._recorder.trainable()]

    def _penalty(
        self, like: IssuedBatch, conditions: Conditions, loss: Callable[..., Tensor], points: Iterable[Point]
    ) -> Penalty | None:
        """That of `loss` on the data set's first record."""
        recorder, loader, found = self._recorder, self._loader.original, None
        with generators_kept(), modes_kept(self._run.module), torch.enable_grad():
            batch = loader.collate_fn(nested.copied(read_records(loader.dataset, [int(self._loader.records[0])])))
            batch = nested.replace(batch, lambda tensor: tensor.to(next(iter(recorder.trainable())).device, copy=True))
            with _reissued(recorder, IssuedBatches(), batch, like, 1):
                for point in points:
                    recorder.point, recorder.weight = point.values.__getitem__, point.weight
                    provenance.forget_reads()
                    with conditions.autocast_again():
                        value = as_loss(loss)(self._run.module, nested.copied(batch))
                    if (one := recorder.penalty_of(value)) is not None:
                        found = one if found is None else found + one
        return found

    def _value(self, sentinel: _Sentinel) -> Tensor | None:
        module, modes = self._run.module, [layer.training for layer in self._run.module.modules()]
        if sentinel.modes not in (None, modes):
            return None
        sentinel.modes, secret = modes, copy.deepcopy(sentinel.secret)
        core = PerRecordLoss(module, sentinel.loss, [Point({one: one for one in self._recorder.trainable()})], secret)
        try:
            with self._recorder.suspended(), core.isolated():
                return core.value(sentinel.batch, secret.words(TORCH_WORDS))
        except StateWrittenError:
            raise
        except Exception:
            return None


@contextmanager
def _reissued(recorder: Recorder, draws: IssuedBatches, batch: Any, like: IssuedBatch, count: int) -> Iterator[None]:
    """Record passes on `batch`, which pays for no step."""
    draw = draws.issue(batch, count, like.place)
    draw.users, draw.identity = like.users if count == like.examples.count else None, like.identity
    names = ("draws", "point", "weight", "trains_in_eval_mode", "reads_earlier_batches")
    before = {name: getattr(recorder, name) for name in names}
    recorder.draws, recorder.trains_in_eval_mode = draws, True
    void, recorder.planner.on_late_mixing = recorder.planner.on_late_mixing, lambda: None  # the step itself will
    try:
        with provenance.resumed():
            yield
    finally:
        vars(recorder).update(before)
        recorder.planner.on_late_mixing = void
        recorder.clear()
        draw.spend()


def _match(one: ClippedTotal, other: ClippedTotal, is_short: bool) -> _Match:
    """By the distance between the sums, in units of the largest clipped gradient, and by the examples' norms."""
    one.fold()
    other.fold()
    first, second = (torch.cat([torch.empty(0), *(part.cpu() for part, _ in side.norms)]) for side in (one, other))
    first, second = (norms[norms.isfinite() & (norms > 0)].sort().values for norms in (first, second))
    gaps = (one.sums.get(key, 0) - other.sums.get(key, 0) for key in one.sums | other.sums)
    gap = sum(float(torch.linalg.vector_norm(torch.as_tensor(part), dtype=torch.float64)) ** 2 for part in gaps) ** 0.5
    clipped = torch.cat([first, torch.tensor([1e-6 * one.bound])]).clamp(max=one.bound)
    unit, whole = float(clipped.max()), float(clipped.sum())
    common = min(len(first), len(second))
    scale = float((first[-common:] / second[-common:]).log().abs().median()) if common else 0.0
    if gap <= 0.05 * unit + 1e-4 * whole and scale <= 1e-3:
        return _Match.SAME
    rounding = 5e-2 if is_short else 2e-3
    return _Match.DIFFERENT if gap > 0.5 * unit + rounding * whole or scale > 10 * rounding else _Match.ROUGH
