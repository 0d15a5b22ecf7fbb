"""Membership attacks in a run: pose the candidates, and score the answers against the split."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
from torch import nn

from attacks.membership import lira_attack, loss_attack, rmia_attack, score_membership
from attacks.synthetic import nearest_attack, shadow_attack
from privacy.errors import require_count, require_positive
from privarena.data.records import Records
from privarena.errors import NotApplicableError, UsageError
from privarena.parts import Samples, Task

_MOST = 10_000  # members, and as many non-members


class LossAttack:
    reads = "model"

    def check(self, task: Task) -> None:
        """Every split has members and non-members."""

    def run(self, release: nn.Module, task: Task) -> dict[str, Any]:
        return score(task, lambda own: loss_attack(own.logits(release, task.device), own.labels))


@dataclass(frozen=True)
class Lira:
    reads: ClassVar[str] = "model"
    fewest: ClassVar[int] = 4
    references: int
    online: bool

    def check(self, task: Task) -> None:
        if require_count("attack.references", self.references, least=self.fewest) % 2 or self.references > 1024:
            raise UsageError("attack.references must be even, as they come in pairs, and 1,024 at most.")

    def run(self, release: nn.Module, task: Task) -> dict[str, Any]:
        def scores(candidates: Records) -> np.ndarray:
            assert task.references is not None
            data = task.data
            # The attacker is given the records that aren't in question, members or not.
            others = data.ordinary.take(range(_MOST, len(data.ordinary)))
            others = others.joined(data.test) if len(data.held_out) >= 2 else others
            references = task.references(candidates, others, self.references)
            return self._scores(candidates.logits(release, task.device), candidates.labels, *references)

        return score(task, scores)

    def _scores(self, *given: Any) -> np.ndarray:
        return lira_attack(*given, online=self.online)


@dataclass(frozen=True)
class Rmia(Lira):
    """Its population is the candidates themselves."""

    fewest: ClassVar[int] = 2
    slope: float | None = None

    def check(self, task: Task) -> None:
        super().check(task)
        if self.slope is not None and require_positive("attack.slope", self.slope, or_zero=True) > 1:
            raise UsageError("attack.slope must be from 0 to 1, or null to fit it.")

    def _scores(self, *given: Any) -> np.ndarray:
        return rmia_attack(*given, online=self.online, slope=self.slope)


class NearestAttack:
    """Its reference set is the test set, unless that supplies the non-members."""

    reads = "samples"

    def check(self, task: Task) -> None:
        if None in task.data.train.shape:
            raise NotApplicableError("Attacks on synthetic records take images or tables, and these are graphs.")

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


def score(task: Task, attack: Callable[[Records], Any]) -> dict[str, Any]:
    """For an attack of your own on a model. `attack(candidates)` gives a score for each, higher for members."""
    return _scored(task, _MOST, attack)


def _split(scores: np.ndarray, members: int, values: np.ndarray, names: Any) -> dict[str, Any]:
    found, is_member = {}, np.arange(len(scores)) < members
    for value in np.unique(values).tolist():
        if min(is_member[own := values == value].sum(), (~is_member[own]).sum()) >= 5:
            figures = asdict(score_membership(scores[own], is_member[own]))
            found[str(names[value] if names else value)] = {key: one for key, one in figures.items() if key != "roc"}
    return found


def _scored(task: Task, most: int, attack: Callable[[Records], np.ndarray]) -> dict[str, Any]:
    """The top-level figures are those on planted records where there are any, as they are the most exposed."""
    data, found = task.data, {}
    others = data.held_out if len(data.held_out) >= 2 else data.test
    # The training set is in random order, so its first records are a fair sample.
    parts = [one.take(range(min(len(one), most))) for one in (data.ordinary, others, data.planted, data.planted_out)]
    candidates = parts[0].joined(parts[1]).joined(parts[2]).joined(parts[3])
    # No place may give a member away, and this stream must be none that an attack draws its halves from.
    order = np.random.default_rng([task.seed, *b"candidates"]).permutation(len(candidates))
    answers = np.asarray(attack(candidates.take(order.tolist())))[order.argsort()]
    scores = np.split(answers, np.cumsum([len(one) for one in parts[:-1]]))
    for name, (inside, outside) in {"ordinary": scores[:2], "planted": scores[2:]}.items():
        if len(inside):
            both = np.concatenate([inside, outside])
            found[name] = asdict(score_membership(both, np.arange(len(both)) < len(inside)))
    ordinary, names = parts[0].joined(parts[1]), task.source.names if task.source else {}
    for kind, values in (("class", ordinary.labels), ("group", ordinary.groups)):
        if values is not None:
            found[f"by_{kind}"] = _split(np.concatenate(scores[:2]), len(parts[0]), values.numpy(), names.get(kind))
    headline = "planted" if "planted" in found else "ordinary"
    return {"auc": found[headline]["auc"], "records": headline, **found}
