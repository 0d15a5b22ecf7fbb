"""The loop of `PrivacyEngine.private_steps`: counting its steps, resuming them, and handing each to the optimizer."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor
from torch.optim import Optimizer

from privacy import admission, quantized, repeatability, resuming
from privacy.core import compiled, sharding
from privacy.core.clipping import ClippedTotal
from privacy.core.devices import Readback
from privacy.core.gathering import Shards
from privacy.core.mechanism import Means, Release
from privacy.core.model_state import StateWrittenError, Values
from privacy.core.per_record import PerRecordLoss, Point
from privacy.core.ranks import VoidedError
from privacy.core.spectral_norm import SpectralNorms
from privacy.core.step import private_gradient, sampled_batches, stopping_all_ranks
from privacy.errors import BudgetExceededError, PrivacyError
from privacy.optim import state, update
from privacy.optim.diagnostics import Diagnostics
from privacy.optim.disk import DiSK
from privacy.run import Account, Budget, Run

_LATEST = "_private_steps"  # the attribute under which an optimizer knows its latest run


@dataclass(frozen=True)
class Step:
    """A private step that has been taken.

    Attributes:
        number: from 1, counting the steps before a resume.
        epoch: from 1. An epoch has as many steps as the loader has batches.
        ends_epoch: whether this is the last step of its epoch, or of the run.
        diagnostics: with `diagnostics=True`, what clipping did. It is not private.
        means: the latest value of each of `noisy_means`. ε covers them.
    """

    number: int
    epoch: int
    ends_epoch: bool
    diagnostics: Diagnostics | None = None
    means: dict[str, float] = field(default_factory=dict)


class PrivateSteps:
    """Iterate over this to train. Its length is the number of steps left, of `total`.

    `noise_multiplier` and `max_grad_norm` are read, applied and charged at each step. They may be set here or on the
    optimizer, so a scheduler can be given either. `why_slow` says why records were computed one at a time, if any were.
    """

    def __init__(
        self,
        run: Run,
        account: Account,
        budget: Budget,
        loss: Callable[..., Tensor],
        most: int | None,
        progress: bool | str | None,
        backend: str | None = None,
    ) -> None:
        quantized.require_supported(run.module)
        self._run, self._account, self._budget, self._loss, self._progress = run, account, budget, loss, progress
        self.optimizer, self.total = run.optimizer, budget.length(run.sampler)
        self.why_slow: str | None = None
        self._batches = sampled_batches(run.sampler, most)
        self._graphs = compiled.Graphs(run.sampler, most, backend) if backend else None
        self._spectral_norms = SpectralNorms(run.module)  # whose power iteration runs once for each step
        self._schedule = state.Schedule(
            run.optimizer, run.bookkeeper.plan.noise_multiplier, run.max_grad_norm, run.adaptive_bound
        )
        self._filter, self._entries = run.denoiser, {run.entry.id}  # those whose steps are this run's
        self._most = self.total  # steps in all, which is fewer where a resume has lost part of an epoch
        self._loaded = True  # the ranks have yet to compare their weights
        self._failed = self._awaits_optimizer = self._is_iterating = False
        self._weights: Values | None = None  # as the last step left them
        self._readback = Readback()
        self._losses: list[Tensor] = []  # of the last step's units, without noise
        earlier = self.detach_from(run.optimizer)
        if earlier is not None and earlier._run.options.denoiser == run.options.denoiser:
            self._filter = earlier._filter  # a loop may call private_steps once for each epoch
        self._unhook = [
            run.optimizer.register_state_dict_post_hook(self._add_state).remove,
            state.after_loading(run.optimizer, self._take_state),
            run.optimizer.register_step_pre_hook(self._admit_optimizer_step).remove,
            run.optimizer.register_step_post_hook(self._remember_weights).remove,
        ]
        setattr(run.optimizer, _LATEST, self)
        if state.waiting_in(run.optimizer):
            self._take_state(run.optimizer)
        self._spectral_norms.iterate()

    @staticmethod
    def detach_from(optimizer: Optimizer) -> "PrivateSteps | None":
        """End the run that `optimizer` was last given to, and return it."""
        earlier = vars(optimizer).pop(_LATEST, None)
        for remove in earlier._unhook if earlier is not None else ():
            remove()
        return earlier

    @property
    def noise_multiplier(self) -> float:
        return vars(self.optimizer)["noise_multiplier"]

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        vars(self.optimizer)["noise_multiplier"] = value

    @property
    def max_grad_norm(self) -> float:
        return vars(self.optimizer)["max_grad_norm"]

    @max_grad_norm.setter
    def max_grad_norm(self, value: float) -> None:
        vars(self.optimizer)["max_grad_norm"] = value

    @property
    def clipping(self) -> str:
        return self._run.entry.clipping

    @property
    def denoiser(self) -> DiSK | None:
        return self._filter.settings if self._filter else None

    @property
    def sample_rate(self) -> float:
        return self._run.sampler.sampling.rate

    @property
    def band_coefficients(self) -> list[float]:
        return list(self._run.mechanism.band_coefficients)

    def __len__(self) -> int:
        return max(0, self._most - self._done())

    def __iter__(self) -> Iterator[Step]:
        if not len(self):
            warnings.warn("This run has taken all of its steps, so the loop takes none.", stacklevel=2)
        title, console = self._progress if isinstance(self._progress, str) else "Private steps", Console(stderr=True)
        is_shown = console.is_terminal if self._progress is None else bool(self._progress)
        is_hidden, columns = not is_shown or self._run.sampler.ranks.rank > 0, Progress.get_default_columns()
        with Progress(*columns, MofNCompleteColumn(), console=console, disable=is_hidden) as bar:
            task, self._is_iterating = bar.add_task(escape(title), total=self._most, completed=self._done()), True
            try:
                for step in iter(lambda: next(self, None), None):
                    bar.update(task, completed=step.number)
                    yield step
            finally:
                self._is_iterating = False

    def __next__(self) -> Step:
        if not len(self):
            self._look_at_weights()
            self._readback.settle()
            raise StopIteration
        step = self._set_gradients()
        self.optimizer.step()
        return step

    def _set_gradients(self) -> Step:
        """All of a step but `optimizer.step()`."""
        with self._spectral_norms.held():
            return self._take_step()

    def _take_step(self) -> Step:
        run, denoiser = self._run, self._filter
        if getattr(self.optimizer, _LATEST, None) is not self or self._failed:
            cause = "An earlier step failed" if self._failed else "The optimizer has been given to another run"
            raise PrivacyError(f"{cause}, so these steps have ended. Call private_steps again.")
        if not len(self):
            raise PrivacyError("This run has taken all of its steps.")
        run.announce_step(self.__len__)
        parameters = admission.trainable_in(run.module, self.optimizer)
        self.optimizer.zero_grad(set_to_none=True)
        bound, values = self.max_grad_norm, self._look_at_weights()  # a release may move the bound
        with Shards(run.module) as shards:
            means, total = self._noisy_gradient(parameters, shards, None if shards.parameters else values)
        update.set_gradients(self.optimizer, means, denoiser, bound, run.adaptive_bound)
        if denoiser:
            denoiser.moved(parameters)
        if not len(self):
            self._batches = iter(())  # which ends any workers
        self._awaits_optimizer, diagnostics = True, Diagnostics.of(total.norms)
        if 1 < diagnostics.examples == diagnostics.zeroed:
            warnings.warn(
                "Every record's gradient holds a NaN or an infinity, so the step is noise alone.", stacklevel=5
            )
        number, per_epoch = self._done(), run.sampler.batches_per_epoch
        ends_epoch = number % per_epoch == 0 or not len(self)
        shown = diagnostics if run.options.diagnostics else None
        return Step(number, (number - 1) // per_epoch + 1, ends_epoch, shown, run.means.latest())

    def _noisy_gradient(
        self, parameters: list[Tensor], shards: Shards, values: Values | None
    ) -> tuple[Means, ClippedTotal]:
        run = self._run
        points = self._filter.points(parameters) if self._filter else [Point({one: one for one in parameters})]
        points = [
            Point({shards.stand_in(one): shards.stand_in(one, at.values[one]) for one in parameters}, at.weight)
            for at in points
        ]
        secret = run.sampler.randomness.masks(run.sampler.ranks.rank)
        with stopping_all_ranks(run.mechanism, parameters, shards):
            loss = (compiled.CompiledLoss if self._graphs else PerRecordLoss)(
                run.module, self._loss, points, secret, values
            )
        with self._failure_recorded():
            with stopping_all_ranks(run.mechanism, parameters, shards):
                if self._graphs and isinstance(loss, compiled.CompiledLoss):
                    loss.prepare(self._graphs, compares=repeatability.is_due(run.entry.steps))
                position, batch = next(self._batches)
            if repeatability.is_due(run.entry.steps):
                batch = repeatability.watched(batch, loss, run.sampler, secret)
            run.means.start_step(loss.losses)
            batch = repeatability.WatchedMeans(run.means, run.module).measuring(
                batch, [*points[0].values], run.entry.steps, secret
            )
            release = Release(position, parameters, self.noise_multiplier, self.max_grad_norm, self._loaded)
            means, total = private_gradient(run.mechanism, loss, batch, release, shards, self._readback)
        self._losses, self._loaded, self.why_slow = loss.losses, False, self.why_slow or loss.why_slow
        return means, total

    @contextmanager
    def _failure_recorded(self) -> Iterator[None]:
        try:
            try:
                yield
            finally:
                self._readback.settle()  # a write that it finds is the graver error
        except BaseException as error:
            self._failed = True
            is_written = isinstance(error, StateWrittenError) and not error.undone
            if is_written:
                admission.contaminated.add(self._run.module)
            if is_written or isinstance(error, repeatability.StatefulLossError | VoidedError):
                self._run.bookkeeper.mark("model" if is_written else "loss", "broken")
            elif isinstance(error, Exception) and not isinstance(error, BudgetExceededError):
                self._run.bookkeeper.mark("sampling", "failed")
            raise

    def _admit_optimizer_step(self, *_: Any) -> None:
        if not self._awaits_optimizer and not self._failed and (self._is_iterating or len(self)):
            raise PrivacyError(
                "private_steps steps this optimizer itself, and any other step would carry no noise. Take "
                "backward() and optimizer.step() out of the loop. To train on public data, use another optimizer."
            )
        self._awaits_optimizer = False

    def _remember_weights(self, *_: Any) -> None:
        self._spectral_norms.iterate()
        self._weights = Values(self._run.module) if self._is_iterating or len(self) else None

    def _look_at_weights(self) -> Values:
        """Their values as of now. Any change since the last step is noted."""
        known, self._weights = self._weights, None
        sharding.reshard(self._run.module)
        now = Values(self._run.module)
        if known is not None:
            self._readback.when(known.differ_from(now), self._note_rewritten_weights)
        return now

    def _note_rewritten_weights(self) -> None:
        if self._run.entry.checks["model"] != "rewritten":
            self._run.bookkeeper.mark("model", "rewritten")
            warnings.warn(
                "The model's weights or buffers were changed between private steps, which the report notes. If "
                "private data went into that, the guarantee doesn't hold.",
                stacklevel=7,
            )

    def _done(self) -> int:
        entries = self._run.ledger.entries
        return sum(entries[key].steps for key in self._entries if key in entries)

    def _add_state(self, optimizer: Optimizer, packed: dict[str, Any]) -> None:
        position = resuming.position(self._budget, self._run.sampler, self._run.bookkeeper.plan, self._entries)
        state.add_to(
            packed,
            optimizer,
            self._run.ledger,
            self._filter,
            schedule=self._schedule.stored(),
            run=position,
            **self._run.stored(),
        )

    def _take_state(self, optimizer: Optimizer) -> None:
        """The steps that a ledger file knows of, and the checkpoint doesn't, count as taken."""
        run, self._loaded, self._weights = self._run, True, None
        state.shard(optimizer)
        if not (stored := state.adopt(optimizer, run.ledger, self._filter)):
            state.warn_of_no_ledger()
            return
        self._entries |= resuming.entries_of(stored)
        run.catch_up()
        if not run.entry.steps:
            plan = resuming.plan(self._budget, run.sampler, self._account, stored)
            run.bookkeeper.plan = plan = run.sampler.ranks.gather(plan)[0] if run.sampler.ranks.size > 1 else plan
            self._schedule = state.Schedule(optimizer, plan.noise_multiplier, run.max_grad_norm, run.adaptive_bound)
        self._schedule.resume(stored)
        run.continues(stored)
        if run.bookkeeper.plan.target or run.entry.commitment:
            self._most = min(self.total, self._done() + run.steps_left())
        run.finish_if_over(self.__len__)
