"""`defense=unlearn`: train with no defense, then unlearn the forget set."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from privacy.errors import require_choice, require_count, require_positive, require_probability
from privacy.unlearning import unlearn
from privacy.unlearning.methods import METHODS, mlp_layers
from privarena.api import LANGUAGE_MODEL, Defense, Outcome
from privarena.data.sequences import ids_of
from privarena.defenses.training import Training
from privarena.tasks.classification import ModelTask
from privarena.tasks.language_model import NextToken, data_of


@dataclass(frozen=True, kw_only=True)
class Unlearning(Defense):
    """The job shares the release of `training` with `defense=none`, so it is trained once for all methods."""

    makes: ClassVar[tuple[str, ...]] = (LANGUAGE_MODEL,)
    presented_as: ClassVar[str] = "unlearned"
    training: Training
    method: str
    share: float
    steps: int
    lr: float | None
    batch_size: int

    def check(self, task: ModelTask) -> None:
        self.training.check(task)
        require_choice("defense.method", self.method, METHODS)
        require_count("defense.steps", self.steps)
        require_count("defense.batch_size", self.batch_size)
        require_probability("defense.share", self.share)
        if self.lr is not None:
            require_positive("defense.lr", self.lr)
        if self.method != "fine_tune":
            mlp_layers(task.new_model())

    def fit(self, task: ModelTask, folder: Path) -> Outcome:
        assert task.release_of is not None
        trained = task.release_of("training")
        data, model, started = data_of(task), self.load(task, trained.folder, ""), time.perf_counter()
        settings = {key: value for key, value in vars(self).items() if key != "training"}
        if self.lr is None and self.method == "fine_tune":
            settings["lr"] = self.training.optimizer(model.parameters()).defaults["lr"]
        model = unlearn(model, data.forget_set, ids_of(data.clean), prefix=data.prefix, seed=task.seed, **settings)
        costs = {"unlearning_seconds": time.perf_counter() - started, "training_seconds": trained.seconds}
        return Outcome(None, NextToken().finish(model, task, folder) | costs)

    def load(self, task: ModelTask, folder: Path, kind: str) -> Any:
        return NextToken().load(task, folder)
