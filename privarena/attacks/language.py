"""Membership attacks on a language model, with its initial weights as the base."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from attacks.membership.language import language_attacks, reading
from privacy.errors import require_choice
from privarena.api import LANGUAGE_MODEL, Release
from privarena.attacks.membership import MembershipAttack
from privarena.data.sequences import ids_of
from privarena.tasks.classification import ModelTask


@dataclass(frozen=True)
class LanguageMembership(MembershipAttack):
    reads: ClassVar[str] = LANGUAGE_MODEL
    most: ClassVar[int] = 2000
    method: str

    def check(self, task: ModelTask) -> None:
        require_choice("attack.method", self.method, ["ez_mia", "reference", "min_k", "loss"])

    def side_knowledge(self, release: Release, task: ModelTask) -> Any:
        return ids_of(super().side_knowledge(release, task).records), task.new_model()

    def guess(self, release: Release, knowledge: Any) -> np.ndarray:
        ids, base = knowledge
        return language_attacks(reading(release.content, ids), reading(base, ids))[self.method]
