"""Audits in a run. The runner sets what they count beside the defense's claim."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from attacks.audit import canary_audit, one_run_audit
from privacy.accounting.audits import Audit
from privacy.errors import require_count, require_probability
from privarena.api import Attack, AttackResult, Release
from privarena.attacks.membership import Candidates, LossAttack
from privarena.errors import NotApplicableError
from privarena.tasks.classification import ModelTask, evidence


@dataclass(frozen=True)
class Canary(Attack):
    reads: ClassVar[str] = "gradient"
    steps: int
    significance: float

    def check(self, task: ModelTask) -> None:
        require_count("attack.steps", self.steps)
        require_probability("attack.significance", self.significance)

    def guess(self, release: Release, knowledge: None) -> Audit:
        """It plants its own canaries, and uses no private data."""
        shared = release.content
        name = "private_steps" if shared.private_steps else "make_private"
        way: dict[str, Any] = {name: partial(own, **shared.across_steps)} if (own := getattr(shared, name)) else {}
        return canary_audit(shared.model, **way, steps=self.steps, significance=self.significance)

    def score(self, guesses: Audit, task: ModelTask) -> AttackResult:
        return AttackResult("audit", audit=guesses)


@dataclass(frozen=True)
class OneRun(Attack):
    """The canaries' scores are the loss attack's."""

    reads: ClassVar[str] = "model"
    significance: float

    def check(self, task: ModelTask) -> None:
        require_probability("attack.significance", self.significance)
        if not len(task.data.planted):
            raise NotApplicableError("attack=one_run needs canaries. Set data.planted to 100 or so.")

    def side_knowledge(self, release: Release, task: ModelTask) -> Candidates:
        canaries = task.data.planted.joined(task.data.planted_out).take(_order(task).tolist())
        return Candidates(canaries, canaries.take([]), len(task.data.train), task.device, evidence(task))

    def guess(self, release: Release, knowledge: Candidates) -> np.ndarray:
        return LossAttack().guess(release, knowledge)

    def score(self, guesses: np.ndarray, task: ModelTask) -> AttackResult:
        is_member = _order(task) < len(task.data.planted)
        return AttackResult("audit", audit=one_run_audit(guesses, is_member, significance=self.significance))


def _order(task: ModelTask) -> np.ndarray:
    count = len(task.data.planted) + len(task.data.planted_out)
    return np.random.default_rng([task.seed, *b"canaries"]).permutation(count)
