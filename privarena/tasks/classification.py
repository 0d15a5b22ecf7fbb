"""`data.task=classification`: a model that is trained on labelled records."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from attacks.membership.outputs import residual_logits
from privacy.counts import Counter
from privacy.files import read_json, write_text
from privarena.api import LANGUAGE_MODEL, TEXT, Defense, Setup, Stored, Task
from privarena.data.records import Records, Source, apply_model
from privarena.data.split import Data, Split
from privarena.errors import UsageError
from privarena.tasks.utility import measures
from privarena.tasks.utility.calibration import Decision

WEIGHTS, ENCODING = "model.safetensors", "encoding.json"
DESCRIPTION = "privarena"  # the key in the weights' header
_RANKED_BY = ("accuracy", "balanced_accuracy", "roc_auc", "r2", "rmse")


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
    new_model: Callable[..., nn.Module]
    seed: int
    device: torch.device
    title: str
    source: Source | None = None  # for what is public about the data: its schema, and the notes on it
    objective: Objective | None = None  # None is classification
    references: Any = None  # these two are set for parts that were written for version 0.2
    trained: Stored | None = None
    architecture: dict[str, Any] | None = None  # the model's config
    split: Split = field(default_factory=Split)

    @property
    def goal(self) -> Objective:
        return self.objective or Classification()

    @property
    def measure(self) -> str | None:  # type: ignore[override]
        """Accuracy says little where a class is rare. That is read off records that are never trained on."""
        if not isinstance(self.goal, Classification):
            return None
        if self.source and self.source.target:
            return "r2"
        counts = torch.cat([self.data.test.labels, self.data.held_out.labels]).unique(return_counts=True)[1]
        return "roc_auc" if len(counts) > 1 and counts.max() > 2.5 * counts.min() else "accuracy"

    def baseline(self, epochs: int) -> dict[str, Any] | None:
        from privarena.tasks.utility.baseline import strongest

        return strongest(self, epochs) if self.measure else None

    def learned(self, counter: Counter | None) -> "ModelTask":
        """With what its table's schema leaves open learned from the training records, through `counter` or exactly."""
        if not (self.source and self.source.raw):
            return self
        return self.encoded(self.source.raw.learned(self.data.train, counter or Counter.exact()))

    def encoded(self, encoding: dict[str, Any]) -> "ModelTask":
        if not (self.source and self.source.raw):
            return self
        source = self.source.raw.encoded(self.source, encoding)
        new_model = partial(self.new_model, shape=source.records.shape, classes=source.classes)
        objective = Regression(*source.target) if source.target else self.objective
        data = self.split.apply(
            source, self.seed
        )  # the same parts, with canaries that are mislabelled among these classes
        return replace(self, source=source, data=data, new_model=new_model, objective=objective)

    def as_released(self, folder: Path) -> "ModelTask":
        if not (self.source and self.source.raw):
            return self
        if (path := folder / ENCODING).exists() and (stored := read_json(path)).get("learned"):
            return self.encoded({key: one for key, one in stored.items() if key != "format"})
        return replace(self, source=replace(self.source, raw=None))

    def accepts(self, kind: str) -> bool:
        return kind not in (TEXT, LANGUAGE_MODEL) and not (kind == "samples" and isinstance(self.goal, Regression))

    def undefended(self, training: Defense) -> Defense:
        return training

    def with_training_data(self, data: Records | None) -> "ModelTask":
        """Nothing is left that tells a member: not the source's records, nor those that serve as non-members."""
        nothing, own = self.data.train.take([]), self.data
        if len(own.train):
            public = own.test if len(own.held_out) >= 2 else nothing
            own = replace(own, planted=nothing, planted_out=nothing, held_out=public, test=public)
        own = replace(own, train=data or nothing, test=own.test or data or nothing)
        return replace(
            self,
            data=own,
            source=self.source and replace(self.source, records=nothing, test=None, raw=None, calibrates=False),
        )


def build(setup: Setup) -> ModelTask:
    source, split = setup.source, Split(**setup.sizes)
    if source.is_biased and not split.held_out:
        raise UsageError("data.bias needs data.held_out: the test set isn't biased, so it can't supply non-members.")
    new_model = partial(setup.new_model, shape=source.records.shape, classes=source.classes)
    data, objective = split.apply(source, setup.seed), Regression(*source.target) if source.target else None
    return ModelTask(
        data, new_model, setup.seed, setup.device, setup.title, source, objective, architecture=setup.model, split=split
    )


def objective_of(task: ModelTask) -> Objective:
    return task.goal


def loss(model: nn.Module, batch: Any, device: torch.device) -> Tensor:
    return F.cross_entropy(*apply_model(model, batch, device))


def finish(model: nn.Module, task: ModelTask, folder: Path) -> dict[str, Any]:
    """Save the weights, and return their utility."""
    return task.goal.finish(model, task, folder)


@dataclass(frozen=True)
class Classification:
    """The `decision` holds any class weights, which the loss uses too."""

    decision: Decision | None = None

    def check(self, model: nn.Module, task: ModelTask) -> None:
        sample = task.data.test.take(range(2))
        try:
            shape = list(sample.logits(model, task.device).shape)
        except RuntimeError as error:
            raise ValueError(f"the model fails on records of shape {list(sample.shape)}: {error}") from error
        if shape != [2, task.data.classes]:
            raise ValueError(f"the model gave shape {shape} for 2 records, where {[2, task.data.classes]} is needed.")

    def loss(self, model: nn.Module, batch: Any, device: torch.device) -> Tensor:
        if self.decision is None or len(set(self.decision.weights)) == 1:
            return loss(model, batch, device)
        logits, labels = apply_model(model, batch, device)
        return (
            F.cross_entropy(logits, labels, reduction="none") * logits.new_tensor(self.decision.weights)[labels]
        ).mean()

    def calibrated(self, model: nn.Module, task: ModelTask, records: Records, counter: Counter) -> "Classification":
        logits = records.logits(model, task.device).double().numpy()
        return Classification(self._decision(task).calibrated(logits, records.labels.numpy(), counter))

    def finish(self, model: nn.Module, task: ModelTask, folder: Path) -> dict[str, Any]:
        utility, own = self.utility(model, task), dict(task.architecture or {})
        module, _, name = str(own.pop("_target_", "")).rpartition(".")
        is_shipped = module in ("privarena.models", "privarena.models.networks")
        network = {"name": name, "arguments": {key: one for key, one in own.items() if key != "name"}}
        shapes = {"shape": task.data.train.shape, "outputs": task.data.classes}
        description = {"format": 1, "network": network if is_shipped else None, **shapes, **self._reading(task)}
        if (source := task.source) and not source.uncovered and not source.encoding:
            table = source.table and {"encoding": "bins", **source.table.spec()}
            description["encoding"] = table or {"classes": [*source.names.get("class", ())]}
        save_model(model, str(folder / WEIGHTS), {DESCRIPTION: json.dumps(description)})
        if task.source and (encoding := task.source.encoding) and encoding.get("learned"):
            write_text(folder / ENCODING, json.dumps({"format": 1, **encoding}, indent=1, ensure_ascii=False))
        return utility

    def load(self, task: ModelTask, folder: Path) -> nn.Module:
        load_model(model := task.new_model(), folder / WEIGHTS)
        return model

    def utility(self, model: nn.Module, task: ModelTask) -> dict[str, Any]:
        test, names = task.data.test, task.source.names if task.source else {}
        groups = None if test.groups is None else test.groups.numpy()
        return self._figures(_outputs(model, test, task), test, task, groups, names) | self.validation(model, task)

    def validation(self, model: nn.Module, task: ModelTask) -> dict[str, Any]:
        if not len(records := task.data.held_out):
            return {}
        found = self._figures(_outputs(model, records, task), records, task, None, {})
        return {f"validation_{key}": found[key] for key in _RANKED_BY if key in found}

    def evidence(self, outputs: Tensor, labels: Tensor, *, signed: bool = False) -> tuple[Tensor, Tensor]:
        """Logits and classes, as the membership attacks take them."""
        return outputs, labels

    def _decision(self, task: ModelTask) -> Decision:
        return self.decision or Decision([1.0] * task.data.classes, [0.0] * task.data.classes)

    def _reading(self, task: ModelTask) -> dict[str, Any]:
        return {"decision": asdict(self._decision(task))}

    def _figures(self, outputs: np.ndarray, records: Records, task: ModelTask, *splits: Any) -> dict[str, Any]:
        chances = (decision := self._decision(task)).probabilities(outputs)
        return measures.of_classifier(chances, decision.predictions(chances), records.labels.numpy(), *splits)


@dataclass(frozen=True, init=False)
class Regression(Classification):
    """The model's one output is the label, less its `centre` and over its `scale`."""

    centre: float = 0.0
    scale: float = 1.0

    def __init__(self, centre: float, scale: float) -> None:
        vars(self).update(centre=centre, scale=scale, decision=None)

    def loss(self, model: nn.Module, batch: Any, device: torch.device) -> Tensor:
        outputs, labels = apply_model(model, batch, device)
        return F.mse_loss(outputs[:, 0], (labels - self.centre) / self.scale)

    def evidence(self, outputs: Tensor, labels: Tensor, *, signed: bool = False) -> tuple[Tensor, Tensor]:
        residuals = outputs[..., 0].double() - (labels.double() - self.centre) / self.scale
        return torch.from_numpy(residual_logits(residuals, signed=signed)), torch.zeros(len(labels), dtype=torch.int64)

    def _reading(self, task: ModelTask) -> dict[str, Any]:
        return {"target": {"centre": self.centre, "scale": self.scale}}

    def _figures(self, outputs: np.ndarray, records: Records, task: ModelTask, *splits: Any) -> dict[str, Any]:
        return measures.of_regressor(outputs[:, 0] * self.scale + self.centre, records.labels.double().numpy(), *splits)


def evidence(task: ModelTask) -> Callable[..., tuple[Tensor, Tensor]]:
    return (task.goal if isinstance(task.goal, Classification) else Classification()).evidence


def _outputs(model: nn.Module, records: Records, task: ModelTask) -> np.ndarray:
    if not (outputs := records.logits(model, task.device)).isfinite().all():
        raise UsageError("Training diverged: the model's outputs aren't finite. Lower lr.")
    return outputs.double().numpy()
