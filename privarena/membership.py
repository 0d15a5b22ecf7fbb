"""Membership attacks in a run: pose the candidates, and score the answers against the split."""

from dataclasses import asdict
from typing import Any

import numpy as np
from torch import nn

from attacks.membership import loss_attack, score_membership
from privarena.parts import Task

_MOST_MEMBERS = 10_000  # the training set is in random order, so its first records are a fair sample


class LossAttack:
    """The top-level figures are those on planted records where there are any, as they are the most exposed."""

    reads = "model"

    def check(self, task: Task) -> None:
        """Every split has members and non-members."""

    def run(self, release: nn.Module, task: Task) -> dict[str, Any]:
        data, found = task.data, {}
        groups = {
            "ordinary": (data.ordinary, data.held_out if len(data.held_out) >= 2 else data.test),
            "planted": (data.planted, data.planted_out),
        }
        for name, (members, others) in groups.items():
            if len(members):
                members = members.take(range(min(len(members), _MOST_MEMBERS)))
                candidates = members.joined(others)
                scores = loss_attack(candidates.logits(release, task.device), candidates.labels)
                found[name] = asdict(score_membership(scores, np.arange(len(candidates)) < len(members)))
        headline = "planted" if "planted" in found else "ordinary"
        return {"auc": found[headline]["auc"], "records": headline, **found}
