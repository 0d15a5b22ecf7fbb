"""`defense=unlearn`: train with no defense, then unlearn the targets that it is told of."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from privacy.errors import require_choice, require_count, require_positive, require_probability
from privacy.unlearning import unlearn
from privacy.unlearning.methods import METHODS, mlp_layers
from privarena.language.data import ids_of
from privarena.language.objective import NextToken, data_of
from privarena.parts import LANGUAGE_MODEL, Outcome, Task
from privarena.training import Training


@dataclass(frozen=True, kw_only=True)
class Unlearning:
    """The job shares the release of `training` with `defense=none`, so it is trained once for all methods."""

    makes: ClassVar[tuple[str, ...]] = (LANGUAGE_MODEL,)
    follows_training: ClassVar[bool] = True
    training: Training
    method: str
    share: float
    steps: int
    lr: float | None
    batch_size: int

    def check(self, task: Task) -> None:
        self.training.check(task)
        require_choice("defense.method", self.method, METHODS)
        require_count("defense.steps", self.steps)
        require_count("defense.batch_size", self.batch_size)
        require_probability("defense.share", self.share)
        if self.lr is not None:
            require_positive("defense.lr", self.lr)
        if self.method != "fine_tune":
            mlp_layers(task.new_model())

    def release(self, task: Task, folder: Path) -> Outcome:
        assert task.trained is not None
        data, model, started = data_of(task), self.load(task, task.trained.folder, ""), time.perf_counter()
        settings = {key: value for key, value in vars(self).items() if key != "training"}
        if self.lr is None and self.method == "fine_tune":
            settings["lr"] = self.training.optimizer(model.parameters()).defaults["lr"]
        model = unlearn(model, data.told, ids_of(data.clean), prefix=data.prefix, seed=task.seed, **settings)
        costs = {"unlearning_seconds": time.perf_counter() - started, "training_seconds": task.trained.seconds}
        return Outcome(None, NextToken().finish(model, task, folder) | costs)

    def load(self, task: Task, folder: Path, kind: str) -> Any:
        return NextToken().load(task, folder)
