"""`data.task=nodes`: classifying the nodes of one graph, and doing so with no defense."""

import csv
import hashlib
import io
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from torch.optim import Optimizer

from attacks.links import CanaryEdges, plant_canary_edges
from privacy.errors import require_count, require_extra
from privacy.files import write_text
from privacy.graphs import NodeClassifier, fit_edge_private, regression
from privacy.graphs.classifier import Layer
from privacy.graphs.inputs import features
from privarena.api import Defense, Outcome, Setup, Task
from privarena.data.cells import as_text
from privarena.data.nodes import NodeSource
from privarena.data.records import Records, Source
from privarena.data.split import Split
from privarena.errors import NotApplicableError, UsageError
from privarena.models import nodes as networks
from privarena.tasks.utility import measures

# Kinds of release. Both are a `NodeModel`. One that protects nodes gives only the first, as its ε isn't about an edge.
NODE_PREDICTIONS, EDGE_LEVEL = "node predictions", "edge-level model"
PREDICTIONS = "predictions.csv"
_NETWORK, _NO_EDGES = "network.safetensors", "no_edges.safetensors"
_ALMOST_NO_NOISE = 200  # an ε


@dataclass(frozen=True, repr=False)
class NodeModel:
    """What an attacker can ask: from all the nodes' features, in float64, their class probabilities.

    `without_edges` answers for a model that never saw an edge. `classifier` is there if the release is one.
    """

    predict: Callable[[Tensor], Tensor]
    without_edges: Callable[[Tensor], Tensor]
    classifier: NodeClassifier | None = None

    @classmethod
    def of(cls, classifier: NodeClassifier) -> "NodeModel":
        return cls(classifier.predict, partial(classifier.predict, use_edges=False), classifier)


@dataclass(frozen=True, repr=False)
class NodeTask(Task):
    """`train`, `held_out` and `test` are numbers of nodes. The whole graph is seen, with only `train`'s labels."""

    holds: ClassVar[str] = (
        "one graph under data.task=nodes. Use defense=edge_dp, node_dp or none, and attack=link_stealing, linkteller, "
        "canary_edges or none"
    )
    measure: ClassVar[str | None] = "accuracy"
    source: NodeSource
    train: Tensor
    held_out: Tensor
    test: Tensor
    new_model: Callable[[], nn.Module]
    seed: int
    device: torch.device
    model_name: str
    is_split_by_id: bool
    canaries: CanaryEdges | None = None

    @property
    def edge_index(self) -> Tensor:
        return (self.canaries or self.source).edge_index

    @property
    def train_mask(self) -> Tensor:
        return torch.zeros(len(self.source.x), dtype=torch.bool).index_fill(0, self.train, True)

    @property
    def most_canaries(self) -> int:
        return min(len(self.source.x) - len(self.train), len(self.source.x) // 2) // 2

    @property
    def arguments(self) -> dict[str, Any]:
        """For the functions of `privacy.graphs`."""
        source = self.source
        data = SimpleNamespace(x=source.x, y=source.labels, edge_index=self.edge_index, train_mask=self.train_mask)
        return {"data": data, "classes": len(source.classes), "directed": source.directed}

    def accepts(self, kind: str) -> bool:
        return kind in (NODE_PREDICTIONS, EDGE_LEVEL)

    def undefended(self, training: Any) -> Defense:
        return NetworkTraining(training.epochs, training.optimizer)

    def baseline(self, epochs: int) -> dict[str, Any]:
        """A GCN fails where linked nodes differ in class, and aggregation doesn't. With no held-out nodes, the test
        nodes pick between them, which can only overstate what privacy costs."""
        training = NetworkTraining(epochs, partial(torch.optim.Adam, lr=0.01, weight_decay=5e-4))
        aggregated = fit_edge_private(**self.arguments, epsilon=_ALMOST_NO_NOISE, delta=1e-5, insecure_noise_seed=0)
        found = [
            {"name": self.model_name} | self.scores(self.served(training.trained(self))(self.source.x)),
            {"name": "aggregation with almost no noise"} | self.scores(aggregated.predict(self.source.x)),
        ]
        return max(found, key=lambda one: one.get("validation_accuracy", one["accuracy"]))

    def served(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        """The network behind a service that holds the true graph."""
        model, edge_index = model.eval().double(), self.edge_index.to(self.device)

        @torch.no_grad()
        def predict(x: Tensor) -> Tensor:
            return networks.logits(model, x.to(self.device, torch.float64), edge_index).softmax(1).cpu()

        return predict

    def scores(self, chances: Tensor) -> dict[str, Any]:
        if not chances.isfinite().all():
            raise UsageError("Training diverged: the model's outputs aren't finite. Lower lr.")
        guesses, labels = chances.argmax(1), self.source.labels
        test, names = self.test, {"class": self.source.classes}
        found = measures.of_classifier(chances[test].numpy(), guesses[test].numpy(), labels[test].numpy(), None, names)
        if len(self.held_out):
            found["validation_accuracy"] = float((guesses == labels)[self.held_out].double().mean())
        return found

    def finish(self, chances: Tensor, without_edges: Tensor, uses_edges: Any, folder: Path) -> dict[str, Any]:
        """Write every node's prediction into `folder`, and return the utility, with that of a model with no edges.

        `uses_edges` is one flag for all the predictions, or one for each.
        """
        utility = self.scores(chances) | {"no_edges_accuracy": self.scores(without_edges)["accuracy"]}
        classes, writer = self.source.classes, csv.writer(text := io.StringIO())
        writer.writerow(["node", "prediction", *(f"p_{name}" for name in classes), "split", "uses_edges"])
        parts = np.full(len(chances), "unused", object)
        for name in ("train", "held_out", "test"):
            parts[getattr(self, name).numpy()] = name
        flags = np.where(np.broadcast_to(uses_edges, len(chances)), "true", "false")
        writer.writerows(
            [as_text(node), as_text(classes[guess]), *(f"{one:.6g}" for one in row), part, flag]
            for node, guess, row, part, flag in zip(
                self.source.ids, chances.argmax(1).tolist(), chances.numpy(), parts, flags, strict=True
            )
        )
        write_text(folder / PREDICTIONS, text.getvalue())
        return utility


def require_nodes(task: Task, part: str) -> None:
    if not isinstance(task, NodeTask):
        raise NotApplicableError(f"{part} is for the nodes of one graph. Add data.task=nodes, with a network as data.")


def build(setup: Setup) -> NodeTask:
    """Sizes count the nodes that have a label. As for records, `planted` canaries are included on average, of twice
    as many."""
    require_extra("graph", "torch_geometric")
    if not isinstance(source := setup.source, NodeSource):
        raise UsageError("In a config file, data.task=nodes needs the preset too. Add preset=nodes to the command.")
    labelled, split = (source.labels >= 0).nonzero()[:, 0], Split(**setup.sizes)
    if not isinstance(size := split.test_size, int | float) or not (0 < size < 1 or (size >= 2 and size % 1 == 0)):
        raise UsageError(f"data.test_size must be a share between 0 and 1, or a count of 2 or more; got {size!r}.")
    if is_by_id := _is_in_shares(split):
        nodes = _split_by_id(source, labelled, split, setup.seed)
    else:
        as_records = Source(Records(labelled, source.labels[labelled]), len(source.classes))
        parts = replace(split, planted=0).apply(as_records, setup.seed)
        nodes = parts.train.tensor, parts.held_out.tensor, parts.test.tensor
    new_model = partial(setup.new_model, shape=(None, source.x.shape[1]), classes=len(source.classes))
    model_name = str((setup.model or {}).get("name", "model"))
    task = NodeTask(source, *nodes, new_model, setup.seed, setup.device, model_name, is_by_id)
    if not (planted := require_count("data.canaries", split.planted, least=0)):
        return task
    if not 10 <= planted <= (most := task.most_canaries):
        raise UsageError(f"data.canaries must be from 10 to {most}, half of the nodes that aren't trained on.")
    options: dict[str, Any] = {"directed": source.directed, "seed": setup.seed}
    canaries = plant_canary_edges(source.edge_index, task.train_mask, 2 * planted, **options)
    caveat = f"About {planted:,} invented edges were added as canaries, and they affect the predictions."
    return replace(task, canaries=canaries, source=replace(source, notes=[*source.notes, caveat], caveats=[caveat]))


def _is_in_shares(split: Split) -> bool:
    def is_share(size: object) -> bool:
        return isinstance(size, float) and 0 < size < 1

    fits = split.held_out == 0 or is_share(split.held_out)
    return is_share(split.test_size) and fits and (split.train_size is None or is_share(split.train_size))


def _split_by_id(source: NodeSource, labelled: Tensor, split: Split, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each node's part follows from its own id and the seed, so adding or removing a node moves no other."""
    hashes = (hashlib.blake2b(f"{seed} {source.ids[node]}".encode(), digest_size=6) for node in labelled.tolist())
    draws = torch.tensor([int.from_bytes(one.digest()) / 2**48 for one in hashes], dtype=torch.float64)
    ends = [*itertools.accumulate([0, split.test_size or 0, split.held_out, split.train_size or 1])]
    test, held_out, train = (labelled[(low <= draws) & (draws < high)] for low, high in itertools.pairwise(ends))
    if split.train_size and ends[-1] > 1 + 1e-9:
        raise UsageError("data.train_size, data.test_size and data.held_out add up to more than 1. Lower one.")
    if min(len(train), len(test)) < 2 or (split.held_out and not len(held_out)):
        raise UsageError(
            f"Of {len(labelled):,} nodes with a label, the split gives {len(train):,} to train on, {len(held_out):,} "
            f"held out and {len(test):,} to test, which is too few. Change data.test_size, data.held_out or seed."
        )
    return train, held_out, test


@dataclass(frozen=True)
class NetworkTraining(Defense):
    """`defense=none`: `model`, trained on the true graph."""

    makes: ClassVar[tuple[str, ...]] = (NODE_PREDICTIONS, EDGE_LEVEL)
    presented_as: ClassVar[str] = "nodes"
    epochs: int
    optimizer: Callable[[Iterable[Tensor]], Optimizer]

    def check(self, task: NodeTask) -> None:
        require_count("epochs", self.epochs)
        self.optimizer((model := task.new_model()).parameters())
        pair = task.source.x[:2].to(task.device), torch.tensor([[0, 1], [1, 0]], device=task.device)
        if (shape := [*networks.logits(model.eval(), *pair).shape]) != (wanted := [2, len(task.source.classes)]):
            raise UsageError(f"model(x, edge_index) gave shape {shape} for 2 nodes, where {wanted} is needed.")

    def trained(self, task: NodeTask) -> nn.Module:
        model, source = task.new_model(), task.source
        given = source.x, task.edge_index, task.train, source.labels[task.train]
        x, edge_index, train, labels = (one.to(task.device) for one in given)
        with torch.random.fork_rng([]):
            torch.manual_seed(task.seed)  # for dropout
            return networks.train(model, self.optimizer(model.parameters()), x, edge_index, train, labels, self.epochs)

    def fit(self, task: NodeTask, folder: Path) -> Outcome:
        source, train = task.source, task.train.sort().values
        save_model(model := self.trained(task), str(folder / _NETWORK))
        floor, _ = regression.fit(features(source.x)[train.numpy()], source.labels[train].numpy(), len(source.classes))
        save_file({name: one.copy() for name, one in vars(floor).items()}, folder / _NO_EDGES)
        return Outcome(None, task.finish(task.served(model)(source.x), _chances(floor, source.x), True, folder))

    def load(self, task: NodeTask, folder: Path, kind: str) -> NodeModel:
        load_model(model := task.new_model(), folder / _NETWORK)
        return NodeModel(task.served(model), partial(_chances, Layer(**load_file(folder / _NO_EDGES))))


def _chances(layer: Layer, x: Tensor) -> Tensor:
    return torch.from_numpy(layer(x.numpy())).exp()
