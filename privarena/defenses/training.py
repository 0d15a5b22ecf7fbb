"""Ordinary training, which the defenses that release a trained model build on, and `defense=none`."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from privacy.accounting.ledger import Sampling
from privacy.errors import require_count, require_positive
from privarena.api import LANGUAGE_MODEL, Defense, Outcome, Samples, SharedGradient, Task
from privarena.defenses import checkpoints
from privarena.defenses.statistics import ClassWeight, Statistics, stated_weights
from privarena.errors import NotApplicableError, UsageError
from privarena.tasks.classification import ModelTask, finish, objective_of


@dataclass(frozen=True)
class Loop:
    """A run that is ready to go on: iterating over `steps` takes those that are left after `done`."""

    model: nn.Module
    optimizer: Any
    steps: Iterable[Any]
    done: int = 0
    statistics: Statistics = field(default_factory=lambda: Statistics(None))


@dataclass(frozen=True, kw_only=True)
class Training(Defense):
    """`optimizer` is called with the model's parameters.

    With `average`, the release is a moving average of the weights over about that last share of the steps.
    """

    makes: ClassVar[tuple[str, ...]] = ("model", "gradient", "samples", LANGUAGE_MODEL)
    _seconds_between_checkpoints: ClassVar[float] = 30
    epochs: int
    batch_size: int
    optimizer: Callable[[Iterable[Tensor]], Optimizer]
    average: float = 0.0
    class_weight: ClassWeight = None

    def check(self, task: ModelTask) -> None:
        stated_weights(self.class_weight, task)
        require_count("epochs", self.epochs)
        Sampling("shuffle", len(task.data.train), self.batch_size)
        self._check_optimizer(model := task.new_model())
        objective_of(task).check(model, task)

    def _check_optimizer(self, model: nn.Module) -> None:
        if require_positive("defense.average", self.average, or_zero=True) > 0.5:
            raise UsageError(f"defense.average is a share of the steps, 0.5 at most; got {self.average}.")
        if not callable(self.optimizer):
            raise UsageError("Choose an optimizer by its class, as in defense.optimizer._target_=torch.optim.SGD.")
        self.optimizer(model.parameters())

    def fit(self, task: ModelTask, folder: Path) -> Outcome:
        statistics, saved = Statistics(self.class_weight), checkpoints.read(task.progress)
        task = statistics.prepared(task, saved.get("statistics"))
        model = task.new_model()
        optimizer, done = self._optimizer(model), saved.get("done", 0)
        if saved:
            optimizer.load_state_dict(saved["optimizer"])
        batches = itertools.chain.from_iterable(itertools.repeat(task.data.train.loader(self.batch_size, shuffle=True)))
        steps = self._steps(model, optimizer, itertools.islice(batches, self._length(task) - done), task)
        self._fit(Loop(model, optimizer, steps, done, statistics), task, saved, task.title)
        return Outcome(None, finish(model, statistics.calibrated(model, task), folder))

    def load(self, task: ModelTask, folder: Path, kind: str) -> nn.Module | SharedGradient | Samples:
        if kind == "samples":  # with no defense, the records themselves are shared
            return Samples(task.data.train, lambda records: records)
        model = objective_of(task).load(task, folder)
        if kind == "gradient":
            return SharedGradient(model, self._sharing(folder), self._own_loop(task, folder))
        return model.eval()

    def _length(self, task: ModelTask) -> int:
        return self.epochs * math.ceil(len(task.data.train) / self.batch_size)

    def _optimizer(self, model: nn.Module) -> Optimizer:
        return self.optimizer(model.parameters())

    def _sharing(self, folder: Path) -> Callable[..., tuple[Any, ...]] | None:
        return None

    def _own_loop(self, task: ModelTask, folder: Path) -> Callable[..., Any] | None:
        return None

    def _steps(self, model: nn.Module, optimizer: Any, batches: Iterable[Any], task: ModelTask) -> Iterator[Any]:
        def backward(batch: Any) -> None:
            optimizer.zero_grad()
            objective_of(task).loss(model, batch, task.device).backward()

        return (optimizer.step(partial(backward, batch)) for batch in batches)

    def _fit(self, loop: Loop, task: ModelTask, saved: dict[str, Any], title: str) -> None:
        model, done = loop.model.train(), loop.done
        torch.manual_seed(task.seed + done)  # for shuffling and dropout; private steps draw nothing from it
        parts = {"model": model, **({"average": moving_average(model, self.average)} if self.average else {})}
        for name, part in parts.items() if saved else ():
            part.load_state_dict(saved[name])

        def state() -> dict[str, Any]:
            states = {name: part.state_dict() for name, part in (parts | {"optimizer": loop.optimizer}).items()}
            return states | {"done": done, "statistics": loop.statistics.stored()}

        steps: Any = checkpoints.saving(loop.steps, task.progress, state, self._seconds_between_checkpoints)
        with closing(steps), Progress(console=Console(stderr=True)) as progress:
            bar = progress.add_task(escape(f"{title:<32}"), total=self._length(task), completed=done)
            for _ in steps:
                progress.update(bar, completed=(done := done + 1))
                if isinstance(average := parts.get("average"), AveragedModel):
                    average.update_parameters(model)
        if isinstance(average := parts.get("average"), AveragedModel):
            model.load_state_dict(average.module.state_dict())


@dataclass(frozen=True, kw_only=True)
class NoDefense(Training):
    """`defense=none`. The task says what that is: for a model, ordinary training."""

    def on(self, task: Task) -> Defense:
        training = Training(**{one.name: getattr(self, one.name) for one in fields(self)})
        if (defense := task.undefended(training)) is None:
            raise NotApplicableError(f"defense=none isn't defined for a {type(task).__name__}. Give it `undefended`.")
        return defense


def moving_average(model: nn.Module, share: float) -> AveragedModel:
    """Its centre of mass lags `share` of the steps so far behind the weights. It is post-processing, and free."""
    gain = 1 / share - 1
    return AveragedModel(model, avg_fn=lambda mean, new, count: mean.lerp(new, gain / (int(count) + gain)))
