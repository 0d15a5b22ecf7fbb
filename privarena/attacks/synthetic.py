"""Membership attacks on synthetic records."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from attacks.synthetic import density_attack, nearest_attack, shadow_attack
from privacy.errors import require_count
from privarena.api import Release
from privarena.attacks.membership import Candidates, MembershipAttack
from privarena.data.records import Records
from privarena.data.tabular import codes_of
from privarena.errors import NotApplicableError
from privarena.tasks.classification import ModelTask


class NearestAttack(MembershipAttack):
    """Its reference set is the records that aren't in question, if there are any."""

    reads: ClassVar[str] = "samples"
    most: ClassVar[int] = 2000

    def check(self, task: ModelTask) -> None:
        if None in task.data.train.shape:
            raise NotApplicableError("Attacks on synthetic records take images or tables, and these are graphs.")

    def guess(self, release: Release, knowledge: Candidates) -> np.ndarray:
        reference = _pair(knowledge.others) if len(knowledge.others) else None
        return nearest_attack(_pair(release.content.records), _pair(knowledge.records), reference)


class DensityAttack(MembershipAttack):
    reads: ClassVar[str] = "samples"

    def check(self, task: ModelTask) -> None:
        if not (task.source and task.source.table):
            raise NotApplicableError("attack=density takes a table in bins. Use attack=nearest, or data.encoding=bins.")

    def side_knowledge(self, release: Release, task: ModelTask) -> Any:
        return super().side_knowledge(release, task).records, task.source and task.source.table

    def guess(self, release: Release, knowledge: Any) -> np.ndarray:
        candidates, schema = knowledge
        tables = (codes_of(one, schema) for one in (release.content.records, candidates))
        return density_attack(*(np.column_stack(list(one.values())) for one in tables))


@dataclass(frozen=True)
class ShadowAttack(NearestAttack):
    """Each of its generators is trained on half of the candidates, and on test records that aren't among them."""

    needs_remake: ClassVar[bool] = True
    shadows: int

    def check(self, task: ModelTask) -> None:
        super().check(task)
        require_count("attack.shadows", self.shadows, least=4)

    def guess(self, release: Release, knowledge: Candidates) -> np.ndarray:
        candidates, samples = knowledge.records, release.content
        others = knowledge.others.take(
            range(min(knowledge.training_size - len(candidates) // 2, len(knowledge.others)))
        )

        def synthesize(inside: np.ndarray) -> tuple[Any, Any]:
            return _pair(samples.again(candidates.take(np.flatnonzero(inside).tolist()).joined(others)))

        return shadow_attack(_pair(samples.records), _pair(candidates), synthesize, shadows=self.shadows)


def _pair(records: Records) -> tuple[Any, Any]:
    return records.tensor, records.labels
