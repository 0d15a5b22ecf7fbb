"""`defense=edge_dp` and `defense=node_dp`, for `data.task=nodes`. Neither uses `model`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from safetensors.numpy import load_file, save_file

from privacy.accounting.ledger import BY_DIRECTED_EDGE, BY_EDGE, BY_NODE, Sampling
from privacy.errors import require_count
from privacy.files import require_space
from privacy.graphs import NodeClassifier, fit_edge_private, fit_node_private
from privacy.graphs.aggregation import noise_for, randomness, require_hops
from privacy.graphs.classifier import CLASSIFIER
from privacy.graphs.inputs import adjacency
from privacy.graphs.node_private import require_degrees
from privarena.api import Defense, Outcome
from privarena.defenses.guarantees import Guaranteed, proved
from privarena.errors import NotApplicableError, UsageError
from privarena.tasks.nodes import EDGE_LEVEL, NODE_PREDICTIONS, NodeModel, NodeTask, require_nodes

SUMS = "sums.safetensors"


@dataclass(frozen=True, kw_only=True, repr=False)
class _OnNodes(Guaranteed, Defense):
    presented_as: ClassVar[str] = "nodes"
    hops: int

    def _check(self, neighbours: str) -> None:
        noise_for(self.epsilon, self.delta)
        randomness(self.secure_mode, self.insecure_noise_seed)
        self.check_ledger()
        if self.ledger is not None and Path(self.ledger).expanduser().exists() and (file := self.file()):
            file._store.read().ledger.require_compatible(neighbours)

    def _arguments(self, task: NodeTask, purpose: str = "") -> dict[str, Any]:
        noise = {"secure_mode": self.secure_mode, "insecure_noise_seed": self.noise_seed(task.release + purpose)}
        return task.arguments | noise | {"epsilon": self.epsilon, "delta": self.delta}

    def _require_space(self, task: NodeTask, folder: Path) -> None:
        """For the sums and the predictions, which are kept and also published."""
        require_space(folder, 32 * (self.hops + 1) * len(task.source.classes) * sum(task.source.x.shape))

    def _save(self, classifier: NodeClassifier, folder: Path, records: int) -> dict[str, Any]:
        """`records` counts the edges or the nodes, for a gate to hold δ against. It stays out of the release."""
        classifier.save(folder / CLASSIFIER)
        classifier.report.save(folder / "privacy.json")
        return proved(classifier.report) | {"records": records}


@dataclass(frozen=True, kw_only=True, repr=False)
class EdgePrivacy(_OnNodes):
    """The release holds the weights, the noisy sums and every node's prediction."""

    makes: ClassVar[tuple[str, ...]] = (NODE_PREDICTIONS, EDGE_LEVEL)

    def check(self, task: NodeTask) -> None:
        require_nodes(task, "defense=edge_dp")
        require_hops(self.hops, 1)
        self._check(BY_DIRECTED_EDGE if task.source.directed else BY_EDGE)

    def fit(self, task: NodeTask, folder: Path) -> Outcome:
        self._require_space(task, folder)
        classifier, x = fit_edge_private(**self._arguments(task), hops=self.hops, ledger=self.file()), task.source.x
        privacy = self._save(classifier, folder, task.edge_index.shape[1] // (1 if task.source.directed else 2))
        floor = classifier.predict(x, use_edges=False)
        return Outcome(privacy, task.finish(classifier.predict(x), floor, classifier.receives, folder))

    def load(self, task: NodeTask, folder: Path, kind: str) -> NodeModel:
        return NodeModel.of(NodeClassifier.load(folder / CLASSIFIER))


@dataclass(frozen=True, kw_only=True, repr=False)
class NodePrivacy(_OnNodes):
    """The release holds the weights. Each node's sums and prediction are its own, and stay beside it, in the store."""

    makes: ClassVar[tuple[str, ...]] = (NODE_PREDICTIONS,)
    max_degree: int | None
    steps: int
    batch_size: int | None

    def check(self, task: NodeTask) -> None:
        require_nodes(task, "defense=node_dp")
        if task.source.unprotected:
            raise UsageError(task.source.unprotected)
        if not task.is_split_by_id:
            raise UsageError(
                "Node privacy needs data.test_size, data.held_out and data.train_size as shares, such as 0.25. With a "
                "count, whether one node is there would decide which others are trained on."
            )
        if task.canaries and self.hops:
            raise NotApplicableError(
                "Node privacy with hops takes no canary edges: where they go depends on all the nodes. Leave "
                "data.canaries out."
            )
        edges = adjacency(task.edge_index, len(task.source.x), task.source.directed)
        require_degrees(edges, require_hops(self.hops, 0), self.max_degree)
        require_count("defense.steps", self.steps)
        Sampling("poisson", len(task.train), 1 if self.batch_size is None else self.batch_size)
        self._check(BY_NODE)

    def fit(self, task: NodeTask, folder: Path) -> Outcome:
        self._require_space(task, folder)
        training: dict[str, Any] = {"steps": self.steps, "batch_size": self.batch_size}
        floor = classifier = fit_node_private(
            **self._arguments(task), **training, hops=self.hops, max_degree=self.max_degree, ledger=self.file()
        )
        privacy, x = self._save(classifier, folder, len(task.source.x)), task.source.x
        if self.hops:  # the whole ε spent on features alone. Like a baseline, it is measured and thrown away.
            floor = fit_node_private(**self._arguments(task, " no edges"), **training)
            save_file({str(hop): sums for hop, sums in enumerate(classifier.sums)}, folder.parent / SUMS)
        return Outcome(privacy, task.finish(classifier.predict(x), floor.predict(x), self.hops > 0, folder.parent))

    def load(self, task: NodeTask, folder: Path, kind: str) -> NodeModel:
        sums = load_file(folder.parent / SUMS) if self.hops else {}
        classifier = NodeClassifier.load(folder / CLASSIFIER)
        return NodeModel.of(replace(classifier, sums=[sums[str(hop)] for hop in range(self.hops)]))
