"""Attribute inference on a model of a table: guessing one column of a row from its others and its label."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from scipy.special import log_expit
from torch import Tensor

from attacks.membership import attributes, loss_attack
from privarena.api import Attack, AttackResult, Release
from privarena.data.features import TableRecords
from privarena.data.records import Records
from privarena.data.tables import folded
from privarena.errors import NotApplicableError
from privarena.tasks.classification import ModelTask, evidence

_MOST = 5000


@dataclass(frozen=True, repr=False)
class _Knowledge:
    """The rows' `cells`, less the column at `place`; and that column's `values`, with how common each is."""

    cells: Tensor
    expand: Callable[[Tensor], Tensor]  # from cells to the model's input
    labels: Tensor
    place: int
    values: Tensor
    shares: np.ndarray
    evidence: Callable[..., tuple[Tensor, Tensor]]
    device: torch.device


@dataclass(frozen=True)
class ColumnInference(Attack):
    """The attacker knows how common each value is. A number is guessed to the nearest of five quantiles."""

    reads: ClassVar[str] = "model"
    sensitive: str | None

    def check(self, task: ModelTask) -> None:
        self._place(task)

    def side_knowledge(self, release: Release, task: ModelTask) -> _Knowledge:
        (records, values, truth, _), place = self._rows(task), self._place(task)
        cells, expand = records.compact()
        cells[:, place] = 0
        shares = np.bincount(truth, minlength=len(values)) / len(truth)
        return _Knowledge(cells, expand, records.labels, place, values, shares, evidence(task), task.device)

    def guess(self, release: Release, knowledge: _Knowledge) -> np.ndarray:
        cells, labels, likelihoods = knowledge.cells, knowledge.labels, []
        for value in knowledge.values:
            cells[:, knowledge.place] = value
            parts = (Records(knowledge.expand(part), labels[: len(part)]) for part in cells.split(512))
            logits = torch.cat([part.logits(release.content, knowledge.device) for part in parts])
            likelihoods.append(log_expit(loss_attack(*knowledge.evidence(logits, labels))))
        return attributes.likeliest_values(np.stack(likelihoods), knowledge.shares)

    def score(self, guesses: np.ndarray, task: ModelTask) -> AttackResult:
        *_, truth, is_member = self._rows(task)
        rates = attributes.compared(guesses == truth, is_member)
        return AttackResult("column", rates["lead"], "attack wins" if rates["lead"] else "near chance", rates)

    def _place(self, task: ModelTask) -> int:
        train = task.data.train
        names = [folded(one.name) for one in train.encoding.inputs] if isinstance(train, TableRecords) else []
        if folded(str(self.sensitive)) not in names:
            raise NotApplicableError(
                "attack=column needs data=table, and attack.sensitive=COLUMN for one that the model reads."
            )
        return names.index(folded(str(self.sensitive)))

    def _rows(self, task: ModelTask) -> tuple[Records, Tensor, np.ndarray, np.ndarray]:
        """In a random order: the records, the values to try, each record's place among those, and who is a member."""
        sides = [one.take(range(min(len(one), _MOST))) for one in (task.data.ordinary, task.data.test)]
        order = np.random.default_rng([task.seed, *b"column"]).permutation(sum(map(len, sides)))
        records = sides[0].joined(sides[1]).take(order.tolist())
        own = records.compact()[0][:, self._place(task)]
        is_few = len(values := own.unique()) <= 20 or own.equal(own.round())
        values = values if is_few else own.quantile(torch.linspace(0.1, 0.9, 5)).unique()
        return records, values, (own[:, None] - values).abs().argmin(1).numpy(), order < len(sides[0])
