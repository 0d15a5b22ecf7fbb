"""Node classification with a node as the unit of privacy: DP-SGD, and noisy sums under a public cap on degrees.

Fix a node u. What everyone else sees is the layers, and the sums in every row but u's. Given all that came before, a
hop's other rows differ by u's vector in at most `max_degree` places, and a layer's training set differs by u's own
record. So the stages compose. u's own row is outside this, and is for u alone.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array, issparse
from torch import Tensor, nn
from torch.utils.data import DataLoader

from privacy.accounting.events import Event
from privacy.accounting.ledger import BY_NODE, Ledger, Sampling
from privacy.accounting.planning import Target, calibrate_noise_multiplier
from privacy.core.records import NodeRecords
from privacy.engine import PrivacyEngine
from privacy.errors import PrivacyError, require_count, require_positive, require_probability
from privacy.graphs.aggregation import LedgerPlace, NoisySums, noise_for, randomness, require_hops
from privacy.graphs.classifier import Layer, NodeClassifier, hop_inputs, vectors_to_send
from privacy.graphs.inputs import Array, Graph
from privacy.ledger_file import LedgerFile

_SHARE_FOR_SUMS = 0.5  # of μ²
_STEPS_OF_A_HOP = 0.25  # as a share of the first layer's, which has far more weights


def fit_node_private(
    data: Any,
    *,
    epsilon: float,
    delta: float,
    classes: int,
    hops: int = 0,
    max_degree: int | None = None,
    directed: bool = False,
    train_mask: Tensor | None = None,
    steps: int = 100,
    batch_size: int | None = None,
    ledger: LedgerPlace = None,
    secure_mode: bool = False,
    insecure_noise_seed: int | None = None,
) -> NodeClassifier:
    """Classify a graph's nodes, and hide whether any one node is there, with its features, its label and its edges.

    ε covers the weights. A node's prediction and its noisy sums must go to that node alone. The number of training
    nodes is taken to be public. Whether a node is one of them must owe nothing to the others: draw a coin for each,
    since a shuffle moves many nodes when one is left out.

    Args:
        data: as for `fit_edge_private`. Each row of `x` must come from its own node alone. Scale its columns to
            about 1, by public ranges.
        classes: their number, which can't be read off private labels.
        hops: with 0, the edges aren't used, which is as a rule the best on a sparse graph.
        max_degree: for hops, a public cap on each node's neighbours, or with `directed` on the edges that leave it. A
            graph above it is refused, never cut: dropping a node would free a place for other nodes' edges.
        steps: of DP-SGD, for the first layer. Each hop's layer takes a quarter as many.
        batch_size: by default, a quarter of the training nodes, and 4,096 at most.

    The other arguments are those of `fit_edge_private`.
    """
    graph = Graph.of(data, train_mask, require_count("classes", classes, least=2), directed)
    secret, size = randomness(secure_mode, insecure_noise_seed), len(graph.train)
    require_degrees(graph.adjacency, require_hops(hops, 0), max_degree)
    sampling = Sampling("poisson", size, min(math.ceil(size / 4), 4096) if batch_size is None else batch_size)
    lengths = [require_count("steps", steps), *[math.ceil(_STEPS_OF_A_HOP * steps)] * hops]
    target = Target("epsilon", require_positive("epsilon", epsilon), require_probability("delta", delta))
    file = ledger if isinstance(ledger, LedgerFile | None) else LedgerFile(ledger)
    for_sums, noisy_sums = list[Event](), None
    if hops and max_degree:
        noise = noise_for(epsilon, delta) / math.sqrt(_SHARE_FOR_SUMS)
        noisy_sums = NoisySums(graph.adjacency, max_degree, noise, hops, BY_NODE, secret, file)
        for_sums = noisy_sums.entry.events()
    noise = calibrate_noise_multiplier([sampling.event(1.0, sum(lengths))], target, for_sums)
    if file is not None:
        file._store.require_room([sampling.event(noise, sum(lengths)), *for_sums])
    engine = PrivacyEngine(secure_mode=secure_mode, ledger=file)
    trainer = _Trainer(engine, graph, sampling.batch_size, noise, insecure_noise_seed)

    rows = graph.x[graph.train]
    first = trainer.fit(rows.toarray() if issparse(rows) else rows, np.zeros((size, graph.classes)), lengths[0])
    layers, beliefs, sums = [first], first(graph.x), []
    for hop in range(1, hops + 1):
        assert noisy_sums is not None
        shows = np.full(size, hop == hops)
        sums.append(noisy_sums(vectors_to_send(beliefs, graph.train[shows], graph.labels[shows])))
        inputs = hop_inputs(beliefs, sums[-1], noisy_sums.deviation)
        so_far, _, held = np.hsplit(inputs[graph.train], 3)
        added, identity = trainer.fit(held, so_far, lengths[hop]), np.eye(graph.classes)
        layers.append(Layer(np.vstack([identity, 0 * identity, added.weight]), added.bias))
        beliefs = layers[-1](inputs)
    engine._ledger.merge(Ledger(*([noisy_sums.entry] if noisy_sums else [])))
    return NodeClassifier(layers, engine.report(delta, alone=True), sums, (), noisy_sums.deviation if noisy_sums else 0)


def require_degrees(edges: csr_array, hops: int, max_degree: int | None) -> None:
    """A refusal tells whoever runs this something of the graph. It is no release, and names no node or degree."""
    if hops and max_degree is None:
        raise PrivacyError("With hops, state max_degree: a cap that is public, and not read off the graph.")
    if hops and edges.sum(0).max() > require_count("max_degree", max_degree):
        raise PrivacyError(
            f"A node sends to more than max_degree={max_degree} others. The graph isn't cut to fit, as one node would "
            "then change which edges the others keep. State a cap that holds by design, or set hops=0."
        )


@dataclass(frozen=True, repr=False)
class _Trainer:
    engine: PrivacyEngine
    graph: Graph
    batch_size: int
    noise_multiplier: float
    seed: int | None

    def fit(self, inputs: Array, offsets: Array, steps: int) -> Layer:
        """A layer whose logits are added to `offsets`, with a row of each for every training node."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            model = nn.Linear(inputs.shape[1], self.graph.classes)
        columns = torch.tensor(inputs).float(), torch.tensor(offsets).float(), torch.tensor(self.graph.labels)
        run = self.engine.private_steps(
            module=model,
            data_loader=DataLoader(NodeRecords(*columns), self.batch_size),
            loss=lambda model, batch: F.cross_entropy(model(batch[0]) + batch[1], batch[2]),
            noise_multiplier=self.noise_multiplier,
            steps=steps,
            insecure_noise_seed=self.seed,
            progress=False,
        )
        for _ in run:
            pass
        return Layer(model.weight.detach().double().numpy().T, model.bias.detach().double().numpy())
