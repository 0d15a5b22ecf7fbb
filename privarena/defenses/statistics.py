"""What a model needs to know of its records beside their gradients: a table's schema, the classes' shares, and how to
calibrate its probabilities. Under a guarantee each is a set of noisy counts, with an entry in the ledger."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import nn

from generative.columns import spelling
from privacy.accounting.events import Event
from privacy.accounting.ledger import STATISTICS, DeclaredEntry, Ledger
from privacy.accounting.planning import Target, calibrate_noise_multiplier
from privacy.core.randomness import Randomness
from privacy.counts import THRESHOLD_SHARE, Counter
from privacy.errors import require_positive
from privarena.errors import UsageError
from privarena.tasks.classification import Classification, ModelTask, Regression
from privarena.tasks.utility.calibration import Decision

ClassWeight = str | Mapping[str, float] | None
_SCHEMA, _SHARES, _CALIBRATION = "the table's schema", "the classes' shares", "the calibration of probabilities"
# The least and the most share of the budget, and between them the one at which the noise is this part of the rows.
_SIZES = {_SCHEMA: (0.1, 0.3, 0.0015), _SHARES: (0.005, 0.05, 0.005), _CALIBRATION: (0.02, 0.1, 0.001)}
_MOST_WEIGHT = 100  # times the least


@dataclass
class Statistics:
    """With no `noise_multiplier`, that of one Gaussian mechanism that would cost the whole budget, they are exact."""

    class_weight: ClassWeight
    noise_multiplier: float = 0.0
    delta: float = 0.0
    randomness: Randomness = field(default_factory=lambda: Randomness(int))
    ledger: Ledger = field(default_factory=Ledger)  # of all that is planned, to be charged with the first step
    _found: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def noise_for(epsilon: float, delta: float) -> float:
        return calibrate_noise_multiplier([Event(1.0, 1.0, 1)], Target("epsilon", min(epsilon, 200.0), delta))

    @staticmethod
    def are_needed(task: ModelTask, class_weight: ClassWeight) -> bool:
        return bool(task.source and task.source.raw) or class_weight == "balanced" or _calibrates(task)

    def stored(self) -> str:
        """For a checkpoint, so that a resumed run neither learns nor pays again."""
        return json.dumps(self._found | {"ledger": self.ledger.to_dict()})

    def prepared(self, task: ModelTask, stored: str | None = None) -> ModelTask:
        """`task`, with its schema learned and its class weights in the loss."""
        if stored:
            self._found = json.loads(stored)
            self.ledger = Ledger.from_dict(self._found.pop("ledger"))
        if task.source and (raw := task.source.raw):
            if not stored:
                self._found["encoding"] = raw.learned(task.data.train, self._counter(_SCHEMA, task, raw.share))
            task = task.encoded(self._found["encoding"]) if "encoding" in self._found else task
        if self.class_weight is not None:
            weights = self._found["weights"] = self._found.get("weights") or self._weights(task)
            task = replace(task, objective=Classification(Decision(weights, [0.0] * len(weights))))
        if _calibrates(task) and not stored:
            self._found["calibration"] = self._counter(_CALIBRATION, task).noise_multiplier
        return task

    def calibrated(self, model: nn.Module, task: ModelTask) -> ModelTask:
        """A model with no noise overfits its training records, so its calibration is taken on the held-out ones."""
        noise = self._found.get("calibration")
        if noise is None or not len(records := task.data.train if noise else task.data.held_out):
            return task
        goal: Any = task.goal
        counter = Counter(noise, self.randomness.masks(0, len(_SIZES)))
        return replace(task, objective=goal.calibrated(model, task, records, counter))

    def _counter(self, name: str, task: ModelTask, share: float | None = None) -> Counter:
        """The number of records is public, so the share may follow from it."""
        if not self.noise_multiplier:
            return Counter.exact()
        (least, most, part), rows = _SIZES[name], len(task.data.train)
        share = share or float(np.clip((self.noise_multiplier / (part * rows)) ** 2, least, most).round(3))
        noise, delta = self.noise_multiplier / share**0.5, self.delta * THRESHOLD_SHARE * (name == _SCHEMA)
        title = f"For {name}, with {100 * share:g}% of the budget"
        self.ledger.add(DeclaredEntry(title, STATISTICS, [[noise, 1]], noise=self.randomness.kind, delta=delta))
        return Counter(noise, self.randomness.masks(0, list(_SIZES).index(name)), delta)

    def _weights(self, task: ModelTask) -> list[float]:
        if self.class_weight != "balanced":
            return stated_weights(self.class_weight, task, is_strict=False)
        counter = self._counter(_SHARES, task)
        counts = counter.noisy(task.data.train.labels.bincount(minlength=task.data.classes), 1)
        counts = counts.clip(max(counter.deviation(1), counts.max() / _MOST_WEIGHT, 1))
        return (counts.mean() / counts).round(3).tolist()


def stated_weights(given: ClassWeight, task: ModelTask, *, is_strict: bool = True) -> list[float]:
    """It also refuses whatever can't be class weights. A class that isn't named has a weight of 1."""
    if given is not None and (not isinstance(task.goal, Classification) or isinstance(task.goal, Regression)):
        raise UsageError("defense.class_weight is for classification.")
    if given in (None, "balanced"):
        return []
    if not isinstance(given, Mapping):
        raise UsageError(
            "defense.class_weight must be balanced, or weights by class, as in '+defense.class_weight={yes:5}'."
        )
    names = [spelling(str(one)) for one in (task.source and task.source.names.get("class")) or range(task.data.classes)]
    weights = {spelling(str(name)): require_positive("A class weight", one) for name, one in given.items()}
    if is_strict and (unknown := weights.keys() - set(names)):
        raise UsageError(f"defense.class_weight names {min(unknown)}, which is no class.")
    return [float(weights.get(name, 1)) for name in names]


def _calibrates(task: ModelTask) -> bool:
    return bool(task.source and task.source.calibrates) and not isinstance(task.goal, Regression)
