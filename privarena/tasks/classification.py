"""`data.task=classification`: a model that is trained on labelled records."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from privarena.api import LANGUAGE_MODEL, TEXT, Defense, Setup, Stored, Task
from privarena.data.records import Records, Source, apply_model
from privarena.data.split import Data, Split
from privarena.errors import UsageError

_WEIGHTS = "model.safetensors"


class Objective(Protocol):
    """What a model is trained for."""

    def check(self, model: nn.Module, task: "ModelTask") -> None: ...

    def loss(self, model: nn.Module, batch: Any, device: torch.device) -> Tensor: ...

    def finish(self, model: nn.Module, task: "ModelTask", folder: Path) -> dict[str, Any]:
        """Save the model, and return its utility."""

    def load(self, task: "ModelTask", folder: Path) -> nn.Module: ...


@dataclass(frozen=True)
class ModelTask(Task):
    """`new_model()` gives the same initial weights each time, on `device`. `title` names the job in progress bars."""

    holds: ClassVar[str] = "records, and a part is for texts or language models. Try data=authors or data=arithmetic"
    data: Data
    new_model: Callable[[], nn.Module]
    seed: int
    device: torch.device
    title: str
    source: Source | None = None  # for what is public about the data: its schema, and the notes on it
    objective: Objective | None = None  # None is classification
    references: Any = None  # these two are set for parts that were written for version 0.2
    trained: Stored | None = None

    def accepts(self, kind: str) -> bool:
        return kind not in (TEXT, LANGUAGE_MODEL)

    def undefended(self, training: Defense) -> Defense:
        return training

    def with_training_data(self, data: Records | None) -> "ModelTask":
        """Nothing is left that tells a member: not the source's records, nor those that serve as non-members."""
        nothing, own = self.data.train.take([]), self.data
        if len(own.train):
            public = own.test if len(own.held_out) >= 2 else nothing
            own = replace(own, planted=nothing, planted_out=nothing, held_out=public, test=public)
        own = replace(own, train=data or nothing, test=own.test or data or nothing)
        return replace(self, data=own, source=self.source and replace(self.source, records=nothing, test=None))


def build(setup: Setup) -> ModelTask:
    source, split = setup.source, Split(**setup.sizes)
    if source.is_biased and not split.held_out:
        raise UsageError("data.bias needs data.held_out: the test set isn't biased, so it can't supply non-members.")
    new_model = partial(setup.new_model, shape=source.records.shape, classes=source.classes)
    return ModelTask(split.apply(source, setup.seed), new_model, setup.seed, setup.device, setup.title, source)


def objective_of(task: ModelTask) -> Objective:
    return task.objective or Classification()


def loss(model: nn.Module, batch: Any, device: torch.device) -> Tensor:
    return F.cross_entropy(*apply_model(model, batch, device))


def finish(model: nn.Module, task: ModelTask, folder: Path) -> dict[str, Any]:
    """Save the weights, and return their utility."""
    test, held_out = task.data.test, task.data.held_out
    if not (logits := test.logits(model, task.device)).isfinite().all():
        raise UsageError("Training diverged: the model's outputs aren't finite. Lower lr.")
    save_model(model, str(folder / _WEIGHTS))
    right = (logits.argmax(1) == test.labels).double()
    utility: dict[str, Any] = {"accuracy": float(right.mean())}
    utility["majority_accuracy"] = int(test.labels.bincount().max()) / len(test)
    if len(held_out):
        guesses = held_out.logits(model, task.device).argmax(1)
        utility["validation_accuracy"] = float((guesses == held_out.labels).double().mean())
    for kind, values in (("class", test.labels), ("group", test.groups)):
        if values is not None:
            names = (task.source.names.get(kind) if task.source else None) or range(int(values.max()) + 1)
            utility[f"accuracy_by_{kind}"] = {
                str(names[one]): float(right[values == one].mean()) for one in values.unique().tolist()
            }
    return utility


class Classification:
    loss, finish = staticmethod(loss), staticmethod(finish)

    def check(self, model: nn.Module, task: ModelTask) -> None:
        sample = task.data.test.take(range(2))
        try:
            shape = list(sample.logits(model, task.device).shape)
        except RuntimeError as error:
            raise ValueError(f"the model fails on records of shape {list(sample.shape)}: {error}") from error
        if shape != [2, task.data.classes]:
            raise ValueError(f"the model gave shape {shape} for 2 records of {task.data.classes} classes.")

    def load(self, task: ModelTask, folder: Path) -> nn.Module:
        load_model(model := task.new_model(), folder / _WEIGHTS)
        return model
