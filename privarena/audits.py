"""Audits in a run. The runner sets what they count beside the defense's claim."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import nn

from attacks.audit import canary_audit, one_run_audit
from attacks.membership import loss_attack
from privacy.accounting.audits import Audit
from privacy.errors import require_count, require_probability
from privarena.errors import NotApplicableError
from privarena.parts import Sharing, Task


@dataclass(frozen=True)
class Canary:
    reads: ClassVar[str] = "gradient"
    steps: int
    significance: float

    def check(self, task: Task) -> None:
        require_count("attack.steps", self.steps)
        require_probability("attack.significance", self.significance)

    def run(self, release: Sharing, task: Task) -> Audit:
        make_private = None if release.private_steps else release.make_private
        return canary_audit(
            release.model,
            make_private,
            private_steps=release.private_steps,
            steps=self.steps,
            significance=self.significance,
        )


@dataclass(frozen=True)
class OneRun:
    """The canaries are the planted records, and their scores are the loss attack's."""

    reads: ClassVar[str] = "model"
    significance: float

    def check(self, task: Task) -> None:
        require_probability("attack.significance", self.significance)
        if not len(task.data.planted):
            raise NotApplicableError("attack=one_run needs canaries. Set data.planted to 100 or so.")

    def run(self, release: nn.Module, task: Task) -> Audit:
        canaries = task.data.planted.joined(task.data.planted_out)
        scores = loss_attack(canaries.logits(release, task.device), canaries.labels)
        return one_run_audit(scores, np.arange(len(canaries)) < len(task.data.planted), significance=self.significance)
