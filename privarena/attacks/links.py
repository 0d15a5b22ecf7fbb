"""Attacks on the edges of one graph. Each also faces a model that never saw an edge, as its floor."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from attacks import links
from attacks.audit import one_run_audit
from attacks.membership import score_membership
from privacy.errors import require_probability
from privarena.api import Attack, AttackResult, Release
from privarena.errors import NotApplicableError
from privarena.tasks.nodes import EDGE_LEVEL, NODE_PREDICTIONS, NodeTask, require_nodes


@dataclass(frozen=True, repr=False)
class Questions:
    """The nodes' features, and the `pairs` to judge. Only an auditor is told the graph's `other_edges`."""

    x: Tensor
    pairs: Tensor
    other_edges: Tensor | None = None
    directed: bool = False


@dataclass(frozen=True)
class _OnPairs(Attack):
    """`pairs` edges are judged twice: against unlinked pairs of any classes, as in the papers, and against pairs of the
    same classes. A model that only classifies well wins the first, and not the second."""

    reads: ClassVar[str] = NODE_PREDICTIONS
    pairs: int

    def check(self, task: NodeTask) -> None:
        require_nodes(task, "An attack on links")
        self._candidates(task)

    def side_knowledge(self, release: Release, task: NodeTask) -> Questions:
        return Questions(task.source.x.double(), torch.cat([pairs for pairs, _ in self._candidates(task)], 1))

    def guess(self, release: Release, knowledge: Questions) -> tuple[np.ndarray, np.ndarray]:
        return self._scores(release.content.predict, knowledge), self._floor(release.content.without_edges, knowledge)

    def score(self, guesses: tuple[np.ndarray, np.ndarray], task: NodeTask) -> AttackResult:
        (_, is_edge), (_, is_matched_edge) = self._candidates(task)
        own, floor = (np.split(scores, [len(is_edge)]) for scores in guesses)
        matched = _auc(own[1], is_matched_edge) | {"no_edges": _auc(floor[1], is_matched_edge)}
        metrics = asdict(score_membership(own[0], is_edge)) | {"no_edges": _auc(floor[0], is_edge)}
        return AttackResult("links", metrics=metrics | {"same_classes": matched})

    def _scores(self, predict: Callable[[Tensor], Tensor], knowledge: Questions) -> np.ndarray:
        raise NotImplementedError

    def _floor(self, predict: Callable[[Tensor], Tensor], knowledge: Questions) -> np.ndarray:
        return self._scores(predict, knowledge)

    def _candidates(self, task: NodeTask) -> list[tuple[Tensor, np.ndarray]]:
        source = task.source
        draw = partial(links.candidate_pairs, source.edge_index, len(source.x), self.pairs, seed=task.seed)
        return [draw(classes=classes, directed=source.directed) for classes in (None, source.labels)]


def _auc(scores: np.ndarray, is_edge: np.ndarray) -> dict[str, Any]:
    found = score_membership(scores, is_edge)
    return {"auc": found.auc, "auc_interval": found.auc_interval}


class LinkStealing(_OnPairs):
    def _scores(self, predict: Callable[[Tensor], Tensor], knowledge: Questions) -> np.ndarray:
        return links.link_stealing(predict(knowledge.x), knowledge.pairs)


class LinkTeller(_OnPairs):
    def _scores(self, predict: Callable[[Tensor], Tensor], knowledge: Questions) -> np.ndarray:
        return links.linkteller(predict, knowledge.x, knowledge.pairs)

    def _floor(self, predict: Callable[[Tensor], Tensor], knowledge: Questions) -> np.ndarray:
        """With no edges, no node moves another, so the queries are spared."""
        return np.zeros(knowledge.pairs.shape[1])


@dataclass(frozen=True)
class CanaryEdgeAudit(Attack):
    """It reads the noisy sums where a release has them, and otherwise asks as LinkTeller does."""

    reads: ClassVar[str] = EDGE_LEVEL
    significance: float

    def check(self, task: NodeTask) -> None:
        require_nodes(task, "attack=canary_edges")
        require_probability("attack.significance", self.significance)
        if task.canaries is None:
            most = task.most_canaries
            remedy = f"Set data.canaries={min(300, most)}." if most >= 10 else "Raise data.test_size, to make room."
            raise NotApplicableError(f"attack=canary_edges needs canaries. {remedy}")

    def side_knowledge(self, release: Release, task: NodeTask) -> Questions:
        assert task.canaries is not None
        return Questions(task.source.x.double(), task.canaries.pairs, task.source.edge_index, task.source.directed)

    def guess(self, release: Release, knowledge: Questions) -> np.ndarray:
        if (classifier := release.content.classifier) is None or knowledge.other_edges is None:
            return links.linkteller(release.content.predict, knowledge.x, knowledge.pairs)
        return links.score_canary_edges(classifier, knowledge.other_edges, knowledge.pairs, directed=knowledge.directed)

    def score(self, guesses: np.ndarray, task: NodeTask) -> AttackResult:
        assert task.canaries is not None
        audit = one_run_audit(guesses, task.canaries.included, significance=self.significance)
        return AttackResult("audit", audit=audit)
