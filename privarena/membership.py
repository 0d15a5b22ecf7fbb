"""Membership attacks in a run: pose the candidates, and score the answers against the split."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
from torch import nn

from attacks.membership import loss_attack, score_membership
from attacks.synthetic import nearest_attack, shadow_attack
from privacy.errors import require_count
from privarena.data.records import Records
from privarena.errors import UsageError
from privarena.parts import Samples, Task


class LossAttack:
    reads = "model"

    def check(self, task: Task) -> None:
        """Every split has members and non-members."""

    def run(self, release: nn.Module, task: Task) -> dict[str, Any]:
        return _scored(task, 10_000, lambda own: loss_attack(own.logits(release, task.device), own.labels))


class NearestAttack:
    """Its reference set is the test set, unless that supplies the non-members."""

    reads = "samples"

    def check(self, task: Task) -> None:
        if None in task.data.train.shape:
            raise UsageError("Attacks on synthetic records take images or tables, and these are graphs.")

    def run(self, release: Samples, task: Task) -> dict[str, Any]:
        reference = _pair(task.data.test) if len(task.data.held_out) >= 2 else None
        return _scored(task, 2000, lambda own: nearest_attack(_pair(release.records), _pair(own), reference))


@dataclass(frozen=True)
class ShadowAttack(NearestAttack):
    """Each of its generators is trained on half of the candidates, and on test records that aren't among them."""

    reads: ClassVar[str] = "samples"  # type: ignore[misc]
    shadows: int

    def check(self, task: Task) -> None:
        super().check(task)
        require_count("attack.shadows", self.shadows, least=4)

    def run(self, release: Samples, task: Task) -> dict[str, Any]:
        def scores(candidates: Records) -> np.ndarray:
            room = len(task.data.train) - len(candidates) // 2 if len(task.data.held_out) >= 2 else 0
            others = task.data.test.take(range(min(room, len(task.data.test))))

            def synthesize(inside: np.ndarray) -> tuple[Any, Any]:
                return _pair(release.again(candidates.take(np.flatnonzero(inside).tolist()).joined(others)))

            return shadow_attack(_pair(release.records), _pair(candidates), synthesize, shadows=self.shadows)

        return _scored(task, 2000, scores)


def _pair(records: Records) -> tuple[Any, Any]:
    return records.tensor, records.labels


def _scored(task: Task, most: int, attack: Callable[[Records], np.ndarray]) -> dict[str, Any]:
    """The top-level figures are those on planted records where there are any, as they are the most exposed."""
    data, found = task.data, {}
    others = data.held_out if len(data.held_out) >= 2 else data.test
    # The training set is in random order, so its first records are a fair sample.
    parts = [one.take(range(min(len(one), most))) for one in (data.ordinary, others, data.planted, data.planted_out)]
    answers = attack(parts[0].joined(parts[1]).joined(parts[2]).joined(parts[3]))
    scores = np.split(np.asarray(answers), np.cumsum([len(one) for one in parts[:-1]]))
    for name, (inside, outside) in {"ordinary": scores[:2], "planted": scores[2:]}.items():
        if len(inside):
            both = np.concatenate([inside, outside])
            found[name] = asdict(score_membership(both, np.arange(len(both)) < len(inside)))
    headline = "planted" if "planted" in found else "ordinary"
    return {"auc": found[headline]["auc"], "records": headline, **found}
