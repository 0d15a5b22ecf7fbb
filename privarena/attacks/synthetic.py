"""Membership attacks on synthetic records."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from attacks.synthetic import nearest_attack, shadow_attack
from privacy.errors import require_count
from privarena.api import Release
from privarena.attacks.membership import Candidates, MembershipAttack
from privarena.data.records import Records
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
