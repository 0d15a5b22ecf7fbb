"""The loop of `PrivacyEngine.private_steps`: counting its steps, resuming them, and handing each to the optimizer."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from torch import Tensor
from torch.optim import Optimizer

from privacy import admission, repeatability
from privacy.accounting.bookkeeper import Plan
from privacy.core.mechanism import Release
from privacy.core.model_state import StateWrittenError
from privacy.core.per_record import PerRecordLoss, Point
from privacy.core.ranks import VoidedError
from privacy.core.sampler import Sampler
from privacy.core.step import private_gradient, sampled_batches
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
    """

    number: int
    epoch: int
    ends_epoch: bool
    diagnostics: Diagnostics | None = None


class PrivateSteps:
    """Iterate over this to train. Its length is the number of steps left, of `total`.

    `noise_multiplier` and `max_grad_norm` are read, applied and charged at each step. They may be set here or on the
    optimizer, so a scheduler can be given either. `why_slow` says why records were computed one at a time, if any were.
    """

    def __init__(
        self, run: Run, budget: Budget, loss: Callable[..., Tensor], most: int | None, progress: bool | str | None
    ) -> None:
        self._run, self._budget, self._loss, self._progress = run, budget, loss, progress
        self.optimizer, self.total = run.optimizer, budget.length(run.sampler)
        self._batches = sampled_batches(run.sampler, most)
        self._schedule = state.Schedule(run.optimizer, run.bookkeeper.plan.noise_multiplier, run.max_grad_norm)
        self._filter, self._entries = run.denoiser, {run.entry.id}  # those whose steps are this run's
        self._most = self.total  # steps in all, which is fewer where a resume has lost part of an epoch
        self._loaded, self._failed = True, False
        self.why_slow: str | None = None
        self._losses: list[Tensor] = []  # of the last step's units, without noise
        earlier = self.detach_from(run.optimizer)
        if earlier is not None and earlier._run.options.denoiser == run.options.denoiser:
            self._filter = earlier._filter  # a loop may call private_steps once for each epoch
        self._hooks = [
            run.optimizer.register_state_dict_post_hook(self._add_state),
            run.optimizer.register_load_state_dict_post_hook(self._take_state),
        ]
        setattr(run.optimizer, _LATEST, self)
        if state.waiting_in(run.optimizer):
            self._take_state(run.optimizer, counts_as_done=False)

    @staticmethod
    def detach_from(optimizer: Optimizer) -> "PrivateSteps | None":
        """End the run that `optimizer` was last given to, and return it."""
        earlier = vars(optimizer).pop(_LATEST, None)
        for hook in earlier._hooks if earlier is not None else ():
            hook.remove()
        return earlier

    @staticmethod
    def plan(budget: Budget, sampler: Sampler, optimizer: Optimizer, account: Account) -> Plan:
        """If `optimizer` was loaded from a checkpoint of the same run, that run's plan. Otherwise a new one."""
        stored = state.count_waiting_steps(optimizer, account.ledger).get("run", {})
        if stored.get("request") != _request(budget, sampler):
            return budget.plan(sampler, account.ledger, account.analysis)
        noise, uses, steps = stored["plan"]
        return Plan(noise, uses, steps, budget.target(account.analysis) if budget.enforced else None)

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

    def __len__(self) -> int:
        return max(0, self._most - self._done())

    def __iter__(self) -> Iterator[Step]:
        self._catch_up()
        title, console = self._progress if isinstance(self._progress, str) else "Private steps", Console(stderr=True)
        is_shown = console.is_terminal if self._progress is None else bool(self._progress)
        with Progress(console=console, disable=not is_shown or self._run.sampler.ranks.rank > 0) as bar:
            task = bar.add_task(escape(title), total=self._most, completed=self._done())
            for step in iter(lambda: next(self, None), None):
                bar.update(task, completed=step.number)
                yield step

    def __next__(self) -> Step:
        self._catch_up()
        if not len(self):
            raise StopIteration
        step = self._set_gradients()
        self.optimizer.step()
        return step

    def _set_gradients(self) -> Step:
        """All of a step but `optimizer.step()`."""
        run, denoiser = self._run, self._filter
        if getattr(self.optimizer, _LATEST, None) is not self or self._failed:
            cause = "An earlier step failed" if self._failed else "The optimizer has been given to another run"
            raise PrivacyError(f"{cause}, so these steps have ended. Call private_steps again.")
        parameters = admission.trainable_in(run.module, self.optimizer)
        self.optimizer.zero_grad(set_to_none=True)
        points = denoiser.points(parameters) if denoiser else [Point({one: one for one in parameters})]
        secret = run.sampler.randomness.masks(run.sampler.ranks.rank)
        loss = PerRecordLoss(run.module, self._loss, points, secret)
        with self._failure_recorded():
            position, batch = next(self._batches)
            if repeatability.is_due(run.entry.steps):
                batch = repeatability.watched(batch, loss, run.sampler, secret)
            release = Release(position, parameters, self.noise_multiplier, self.max_grad_norm)
            release = replace(release, spare=denoiser.lend if denoiser else release.spare, compare_weights=self._loaded)
            means, total = private_gradient(run.mechanism, loss, batch, release)
        self._losses, self._loaded, self.why_slow = loss.losses, False, self.why_slow or loss.why_slow
        del loss, points, batch
        update.set_gradients(self.optimizer, means, denoiser)
        if denoiser:
            denoiser.moved(parameters)
        number, per_epoch = self._done(), run.sampler.batches_per_epoch
        diagnostics = Diagnostics.of(total.norms) if run.options.diagnostics else None
        return Step(number, (number - 1) // per_epoch + 1, number % per_epoch == 0 or not len(self), diagnostics)

    @contextmanager
    def _failure_recorded(self) -> Iterator[None]:
        try:
            yield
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

    def _done(self) -> int:
        entries = self._run.ledger.entries
        return sum(entries[key].steps for key in self._entries if key in entries)

    def _catch_up(self) -> None:
        """After a resume, count the steps that the ledger file knows of and the checkpoint didn't."""
        if self._loaded:
            self._run.catch_up()
            if self._done() and self._run.bookkeeper.plan.target:
                self._most = min(self.total, self._done() + self._run.steps_left())

    def _add_state(self, optimizer: Optimizer, packed: dict[str, Any]) -> None:
        plan = self._run.bookkeeper.plan
        run = {
            "request": _request(self._budget, self._run.sampler),
            "plan": [plan.noise_multiplier, plan.uses, plan.steps],
            "entries": sorted(self._entries),
        }
        state.add_to(packed, optimizer, self._run.ledger, self._filter, schedule=self._schedule.stored(), run=run)

    def _take_state(self, optimizer: Optimizer, *, counts_as_done: bool = True) -> None:
        """A checkpoint of the same run continues it. Of another, its steps count towards a plan made before loading."""
        run, self._loaded = self._run, True
        if not (stored := state.adopt(optimizer, run.ledger, self._filter)):
            state.warn_of_no_ledger()
        elif (earlier := stored.get("run", {})).get("request") == _request(self._budget, run.sampler):
            self._entries.update(earlier["entries"])
            noise, uses, steps = earlier["plan"]
            if counts_as_done and steps != run.bookkeeper.plan.steps and not run.entry.steps:  # it had a run before it
                run.bookkeeper.plan = replace(run.bookkeeper.plan, noise_multiplier=noise, uses=uses, steps=steps)
                self._schedule = state.Schedule(optimizer, noise, run.max_grad_norm)
            if not len(self):
                warnings.warn("The checkpoint's run has taken all of its steps, so none are left.", stacklevel=4)
        elif counts_as_done:
            self._entries.update(earlier.get("entries") or [entry["id"] for entry in stored["ledger"]["entries"]])
        self._schedule.resume(stored)


def _request(budget: Budget, sampler: Sampler) -> dict[str, Any]:
    """What makes two calls of `private_steps` the same run."""
    levels = {name: getattr(budget, name) for name in ("noise_multiplier", "target_epsilon", "target_delta")}
    sizes = {name: value if isinstance(value, str) else int(value) for name, value in asdict(sampler.sampling).items()}
    return {name: value and float(value) for name, value in levels.items()} | sizes | {"steps": budget.length(sampler)}
