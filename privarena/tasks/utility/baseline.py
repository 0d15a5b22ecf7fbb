"""The strongest model with no privacy that can be had without tuning, against which the cost of privacy is measured."""

import copy
import itertools
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from torch import nn

from privarena.data.features import TableRecords
from privarena.data.records import Records
from privarena.tasks.utility import measures

if TYPE_CHECKING:
    from privarena.tasks.classification import Classification, ModelTask

_BATCH, _RATE, _CHECKS, _MOST_EPOCHS = 128, 0.004, 10, 30
_LEAST_STEPS, _LEAST_STEPS_OF_GRAPHS = 500, 100
_TREES = 400


def strongest(task: "ModelTask", epochs: int) -> dict[str, Any]:
    """The better, on the validation records, of a network and, for rows of numbers, gradient boosting."""
    found = [_network(_with_validation(task.learned(None)), epochs)]
    if len(task.data.train.shape) == 1 and len(task.data.train.labels.unique()) > 1:
        found.append(_boosting(_with_validation(task)))
    best = max(found, key=lambda one: one.get(f"validation_{task.measure}", -math.inf))
    return {key: value for key, value in best.items() if not isinstance(value, dict)}


def _with_validation(task: "ModelTask") -> "ModelTask":
    """And without the canaries, whose wrong labels would make privacy look cheap."""
    train, held_out = task.data.ordinary, task.data.held_out
    if len(held_out) < 2:
        count = max(1, len(train) // 10)
        held_out, train = train.take(range(count)), train.take(range(count, len(train)))
    return replace(task, data=replace(task.data, held_out=held_out, train=train, planted=train.take([])))


def _network(task: "ModelTask", epochs: int) -> dict[str, Any]:
    """The job's own model under AdamW with a cosine schedule, stopped where it does best on the validation records."""
    objective: Classification = task.goal  # type: ignore[assignment]
    model, train = task.new_model(), task.data.train
    least = _LEAST_STEPS_OF_GRAPHS if train.are_graphs else _LEAST_STEPS
    steps = max(least, min(epochs, _MOST_EPOCHS) * math.ceil(len(train) / _BATCH))
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    best: tuple[float, nn.Module] = -math.inf, model
    with torch.random.fork_rng([]):
        torch.manual_seed(task.seed)
        batches = itertools.chain.from_iterable(itertools.repeat(train.loader(_BATCH, shuffle=True)))
        for step, batch in enumerate(itertools.islice(batches, steps), 1):
            optimizer.zero_grad()
            objective.loss(model.train(), batch, task.device).backward()
            optimizer.step()
            schedule.step()
            if step % (steps // _CHECKS) == 0 or step in (steps // 40, steps // 20):
                score = objective.validation(model, task).get(f"validation_{task.measure}", 0.0)
                best = (score, copy.deepcopy(model)) if score >= best[0] else best
    return {"name": "a network with early stopping"} | objective.utility(best[1], task)


def _boosting(task: "ModelTask") -> dict[str, Any]:
    data, is_regression = task.data, task.measure == "r2"

    def rows(records: Records) -> np.ndarray:
        return records.compact()[0].numpy()

    settings: dict[str, Any] = {"max_iter": _TREES, "learning_rate": 0.06, "early_stopping": False, "random_state": 0}
    if isinstance(data.train, TableRecords):
        own = data.train.encoding
        settings["categorical_features"] = [
            is_so and one.size < 255 for is_so, one in zip(own.is_category, own.inputs, strict=True)
        ]
    model = (HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier)(**settings)
    if not is_regression:
        model.set_params(max_iter=max(20, _TREES // (1 if data.classes == 2 else data.classes)))
    model.fit(rows(data.train), data.train.labels.numpy())
    staged = model.staged_predict if is_regression else model.staged_predict_proba

    def figures(outputs: np.ndarray, records: Records) -> dict[str, Any]:
        if is_regression:
            return measures.errors(outputs, records.labels.double().numpy())
        chances = np.zeros((len(outputs), data.classes))
        chances[:, model.classes_] = outputs
        return measures.overall(chances, chances.argmax(1), records.labels.numpy())

    stages = [figures(one, data.held_out) for one in itertools.islice(staged(rows(data.held_out)), 9, None, 10)]
    best = max(range(len(stages)), key=lambda stage: stages[stage].get(str(task.measure), 0))
    tested = figures(next(itertools.islice(staged(rows(data.test)), 10 * best + 9, None)), data.test)
    return {"name": "gradient boosting"} | tested | {f"validation_{key}": one for key, one in stages[best].items()}
