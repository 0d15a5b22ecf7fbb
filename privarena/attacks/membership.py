"""Membership attacks on a model: the candidates that they are shown, and their scores against the split."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.decomposition import TruncatedSVD
from torch import Tensor

from attacks.membership import lira_attack, loss_attack, quantile_attack, rmia_attack, score_membership
from attacks.membership.quantile import FEWEST
from privacy.errors import require_count, require_positive
from privarena.api import Attack, AttackResult, Release
from privarena.attacks.references import References
from privarena.data.records import Records
from privarena.errors import NotApplicableError, UsageError
from privarena.tasks.classification import Classification, ModelTask, evidence

_MOST = 10_000  # members, and as many non-members
_MOST_FEATURES = 64


@dataclass(frozen=True)
class Candidates:
    """The `records` in question, in a random order; `others`, which aren't; and the size of the training set."""

    records: Records
    others: Records
    training_size: int
    device: torch.device
    evidence: Callable[..., tuple[Tensor, Tensor]] = Classification().evidence  # from outputs and labels


class MembershipAttack(Attack):
    """Its `guess` gets `Candidates`, and gives each a score that is higher for members."""

    reads: ClassVar[str] = "model"
    most: ClassVar[int] = _MOST

    def side_knowledge(self, release: Release, task: ModelTask) -> Candidates:
        parts, data = _parts(task, self.most), task.data
        records = parts[0].joined(parts[1]).joined(parts[2]).joined(parts[3])
        return Candidates(
            records.take(_order(task, len(records)).tolist()),
            self._others(task),
            len(data.train),
            task.device,
            evidence(task),
        )

    def score(self, guesses: Any, task: ModelTask) -> AttackResult:
        """The top-level figures are those on the canaries where there are any, as they are the most exposed."""
        parts, metrics = _parts(task, self.most), {}
        answers = np.asarray(guesses)[_order(task, sum(map(len, parts))).argsort()]
        scores = np.split(answers, np.cumsum([len(one) for one in parts[:-1]]))
        for name, (inside, outside) in {"ordinary": scores[:2], "planted": scores[2:]}.items():
            if len(inside):
                both = np.concatenate([inside, outside])
                metrics[name] = asdict(score_membership(both, np.arange(len(both)) < len(inside)))
        ordinary, names = parts[0].joined(parts[1]), task.source.names if task.source else {}
        for kind, values in (("class", ordinary.labels), ("group", ordinary.groups)):
            if values is not None and values.ndim == 1 and not values.is_floating_point():
                metrics[f"by_{kind}"] = split_scores(
                    np.concatenate(scores[:2]),
                    np.arange(len(ordinary)) < len(parts[0]),
                    values.numpy(),
                    names.get(kind),
                )
        headline = "planted" if "planted" in metrics else "ordinary"
        return AttackResult("membership", metrics={"auc": metrics[headline]["auc"], "records": headline, **metrics})

    def _others(self, task: ModelTask) -> Records:
        """The test set, unless that supplies the non-members."""
        return task.data.test if len(task.data.held_out) >= 2 else task.data.test.take([])


class LossAttack(MembershipAttack):
    def guess(self, release: Release, knowledge: Candidates) -> np.ndarray:
        return loss_attack(
            *knowledge.evidence(knowledge.records.logits(release.content, knowledge.device), knowledge.records.labels)
        )


class QuantileAttack(MembershipAttack):
    """Its known non-members are the test records."""

    def check(self, task: ModelTask) -> None:
        if task.data.train.are_graphs or len(self._others(task)) < FEWEST:
            raise NotApplicableError(
                f"attack=quantile needs tensors, data.held_out, and {FEWEST} test records or more."
            )

    def guess(self, release: Release, knowledge: Candidates) -> np.ndarray:
        records = knowledge.records.joined(knowledge.others)
        rows = records.compact()[0].flatten(1).float()
        if rows.shape[1] > _MOST_FEATURES:
            rows = torch.from_numpy(TruncatedSVD(_MOST_FEATURES, random_state=0).fit_transform(rows.numpy()))
        given = knowledge.evidence(records.logits(release.content, knowledge.device), records.labels)
        rows, count = torch.column_stack([rows, records.labels]), len(knowledge.records)
        return quantile_attack(*given, rows, np.arange(len(records)) >= count)[:count]


@dataclass(frozen=True)
class Lira(MembershipAttack):
    """The attacker is also given the members that aren't in question, as only a very large training set has."""

    needs_remake: ClassVar[bool] = True
    fewest: ClassVar[int] = 4
    takes_signed: ClassVar[bool] = True  # residuals, in a regression
    references: int
    online: bool

    def check(self, task: ModelTask) -> None:
        if require_count("attack.references", self.references, least=self.fewest) % 2 or self.references > 1024:
            raise UsageError("attack.references must be even, as they come in pairs, and 1,024 at most.")

    def guess(self, release: Release, knowledge: Candidates) -> np.ndarray:
        assert release.remake is not None
        records, references = knowledge.records, References(release.remake, knowledge.training_size)
        logits = records.logits(release.content, knowledge.device)
        others, inside = references(records, knowledge.others, self.references)
        read = partial(knowledge.evidence, labels=records.labels, signed=self.online and self.takes_signed)
        return self._scores(*read(logits), read(others)[0], inside)

    def _others(self, task: ModelTask) -> Records:
        members = task.data.ordinary
        return members.take(range(self.most, len(members))).joined(super()._others(task))

    def _scores(self, *given: Any) -> np.ndarray:
        return lira_attack(*given, online=self.online)


@dataclass(frozen=True)
class Rmia(Lira):
    """Its population is the candidates themselves."""

    fewest: ClassVar[int] = 2
    takes_signed: ClassVar[bool] = False
    slope: float | None = None

    def check(self, task: ModelTask) -> None:
        super().check(task)
        if self.slope is not None and require_positive("attack.slope", self.slope, or_zero=True) > 1:
            raise UsageError("attack.slope must be from 0 to 1, or null to fit it.")

    def _scores(self, *given: Any) -> np.ndarray:
        return rmia_attack(*given, online=self.online, slope=self.slope)


def score(task: ModelTask, attack: Callable[[Records], Any]) -> dict[str, Any]:
    """For an attack that was written for version 0.2. `attack(candidates)` gives a score for each."""
    membership = MembershipAttack()
    return membership.score(attack(membership.side_knowledge(Release("model", None), task).records), task).metrics


def _parts(task: ModelTask, most: int) -> list[Records]:
    """Members and non-members, ordinary and then canaries. The training set is in random order, so its first records
    are a fair sample."""
    data = task.data
    others = data.held_out if len(data.held_out) >= 2 else data.test
    return [one.take(range(min(len(one), most))) for one in (data.ordinary, others, data.planted, data.planted_out)]


def _order(task: ModelTask, count: int) -> np.ndarray:
    """No place may give a member away, and this stream must be none that an attack draws its halves from."""
    return np.random.default_rng([task.seed, *b"candidates"]).permutation(count)


def split_scores(scores: np.ndarray, is_member: np.ndarray, values: np.ndarray, names: Any) -> dict[str, Any]:
    """For each of `values` that 5 members and 5 non-members have."""
    by_value = {}
    for value in np.unique(values).tolist():
        if min(is_member[own := values == value].sum(), (~is_member[own]).sum()) >= 5:
            figures = asdict(score_membership(scores[own], is_member[own]))
            by_value[str(names[value] if names else value)] = {key: one for key, one in figures.items() if key != "roc"}
    return by_value
