"""PATE as a defense: teachers label public queries by a noisy vote, and only the student is released."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from torch import nn

from privacy import Report, checkpoint
from privacy.errors import require_count
from privacy.teachers import Aggregator, Resampler, Shards, pate_labels
from privarena.api import Outcome
from privarena.data.records import Records
from privarena.defenses import checkpoints
from privarena.defenses.guarantees import Guaranteed, proved
from privarena.defenses.training import Training
from privarena.errors import NotApplicableError, UsageError
from privarena.tasks.classification import ModelTask, finish, loss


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

    def check(self, task: ModelTask) -> None:
        super().check(task)
        self.check_ledger()
        if task.measure == "r2":
            raise NotApplicableError("PATE's teachers vote on classes, so it can't do a regression.")
        if self.class_weight is not None:
            raise NotApplicableError("defense=pate takes no class_weight. Use defense.balanced=true.")
        require_count("defense.steps", self.steps)
        if task.source and task.source.unprotected:
            raise UsageError(task.source.unprotected)
        if require_count("defense.teachers", self.teachers) > len(task.data.train):
            raise UsageError(f"defense.teachers can be {len(task.data.train)} at most, one for each training record.")
        if require_count("defense.queries", self.queries) > len(task.data.test) // 2:
            raise UsageError(f"defense.queries can be half of the {len(task.data.test)} test records at most.")
        if len(task.data.held_out) < 2:
            raise UsageError("defense=pate trains on test records, so attacks need data.held_out as their non-members.")

    def fit(self, task: ModelTask, folder: Path) -> Outcome:
        test, seed = task.data.test, self.noise_seed(task.release)
        public = test.take(range(self.queries))
        saved = checkpoints.read(task.progress)
        aggregator = Aggregator(
            self.epsilon,
            self.delta,
            name="PATE",
            ledger=None if saved else self.file(),
            secure_mode=self.secure_mode,
            insecure_noise_seed=seed,
        )
        saved = saved or self._votes(task, public, aggregator)
        student = self._trained(Records(public.features, saved["labels"]), task, aggregator)
        judged = replace(task.data, test=test.take(range(self.queries, len(test))))
        utility, report = finish(student, replace(task, data=judged), folder), Report.recomputed(saved["report"])
        for name in ("privacy.html", "privacy.json"):
            report.save(folder / name)
        used = {"uncovered": [f"the features of the {self.queries} test records that were the queries"]}
        return Outcome(proved(report) | (used if task.source and task.source.is_own else {}), utility)

    def _votes(self, task: ModelTask, public: Records, aggregator: Aggregator) -> dict[str, Any]:
        """The noisy labels and their report, saved at once, as they are what is charged."""
        train = task.data.train
        with Progress(console=Console(stderr=True)) as progress:
            bar = progress.add_task(escape(f"{task.title} ε={self.epsilon:g}"), total=self.teachers)

            def teach(indices: np.ndarray) -> np.ndarray:
                progress.advance(bar)
                teacher = self._trained(train.take(indices.tolist()), task, aggregator)
                return public.logits(teacher, task.device).argmax(1).numpy()

            sizes = {"records": len(train), "teachers": self.teachers, "queries": self.queries}
            labels = pate_labels(teach, aggregator, classes=task.data.classes, ids=None, **sizes)
        votes = {"labels": torch.from_numpy(labels), "report": aggregator.report().to_dict()}
        if task.progress:
            checkpoint.write(task.progress, votes, {})
        return votes

    def _trained(self, records: Records, task: ModelTask, aggregator: Aggregator) -> nn.Module:
        model, shard = task.new_model().train(), Shards(np.zeros(len(records), int), 1, True, False)
        cells = records.labels if records.groups is None else records.labels + task.data.classes * records.groups
        weights = shard.balanced(cells.numpy()) if self.balanced else np.ones(len(records))
        optimizer, size = self._optimizer(model), min(self.batch_size, len(records))
        for drawn in Resampler(shard, weights).draw(self.steps * size, aggregator.source()).reshape(self.steps, size):
            optimizer.zero_grad()
            loss(model, records.take(drawn.tolist()).batch(), task.device).backward()
            optimizer.step()
        return model
