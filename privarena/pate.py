"""PATE as a defense: teachers label public queries by a noisy vote, and only the student is released."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from torch import nn

from privacy.errors import require_count
from privacy.teachers import Aggregator, Resampler, Shards, pate_labels
from privarena.data.records import Records
from privarena.errors import UsageError
from privarena.guarantees import Guaranteed, proved
from privarena.parts import Outcome, Task
from privarena.training import Training, finish, loss


@dataclass(frozen=True, kw_only=True, repr=False)
class Pate(Guaranteed, Training):
    """The first `queries` test records, without their labels, are the public queries. The rest measure accuracy.

    Each model takes `steps` steps. With `balanced`, a teacher draws each class and group of its shard equally often.
    """

    makes: ClassVar[tuple[str, ...]] = ("model",)
    teachers: int
    queries: int
    steps: int
    balanced: bool

    def check(self, task: Task) -> None:
        super().check(task)
        self.check_ledger()
        require_count("defense.steps", self.steps)
        if task.source and task.source.unprotected:
            raise UsageError(task.source.unprotected)
        if require_count("defense.teachers", self.teachers) > len(task.data.train):
            raise UsageError(f"defense.teachers can be {len(task.data.train)} at most, one for each training record.")
        if require_count("defense.queries", self.queries) > len(task.data.test) // 2:
            raise UsageError(f"defense.queries can be half of the {len(task.data.test)} test records at most.")
        if len(task.data.held_out) < 2:
            raise UsageError("defense=pate trains on test records, so attacks need data.held_out as their non-members.")

    def release(self, task: Task, folder: Path) -> Outcome:
        train, test, seed = task.data.train, task.data.test, self.noise_seed(task.release)
        public = test.take(range(self.queries))
        aggregator = Aggregator(
            self.epsilon,
            self.delta,
            name="PATE",
            ledger=self.file(),
            secure_mode=self.secure_mode,
            insecure_noise_seed=seed,
        )
        with Progress(console=Console(stderr=True)) as progress:
            bar = progress.add_task(escape(f"{task.title} ε={self.epsilon:g}"), total=self.teachers)

            def teach(indices: np.ndarray) -> np.ndarray:
                progress.advance(bar)
                teacher = self._trained(train.take(indices.tolist()), task, aggregator)
                return public.logits(teacher, task.device).argmax(1).numpy()

            sizes = {"records": len(train), "teachers": self.teachers, "queries": self.queries}
            labels = pate_labels(teach, aggregator, classes=task.data.classes, ids=None, **sizes)
        student = self._trained(Records(public.features, torch.from_numpy(labels)), task, aggregator)
        judged = replace(task.data, test=test.take(range(self.queries, len(test))))
        utility, report = finish(student, replace(task, data=judged), folder), aggregator.report()
        for name in ("privacy.html", "privacy.json"):
            report.save(folder / name)
        used = {"uncovered": [f"the features of the {self.queries} test records that were the queries"]}
        return Outcome(proved(report) | (used if task.source and task.source.is_own else {}), utility)

    def _trained(self, records: Records, task: Task, aggregator: Aggregator) -> nn.Module:
        model, shard = task.new_model().train(), Shards(np.zeros(len(records), int), 1, True, False)
        cells = records.labels if records.groups is None else records.labels + task.data.classes * records.groups
        weights = shard.balanced(cells.numpy()) if self.balanced else np.ones(len(records))
        optimizer, size = self._optimizer(model), min(self.batch_size, len(records))
        for drawn in Resampler(shard, weights).draw(self.steps * size, aggregator.source()).reshape(self.steps, size):
            optimizer.zero_grad()
            loss(model, records.take(drawn.tolist()).batch(), task.device).backward()
            optimizer.step()
        return model
