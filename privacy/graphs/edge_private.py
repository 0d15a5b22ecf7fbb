"""Node classification with an edge as the unit of privacy, in stages as in ProGAP (arXiv 2304.08928)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from privacy.accounting.ledger import Ledger
from privacy.graphs import regression
from privacy.graphs.aggregation import LedgerPlace, randomness, sending_weights, sums_over_edges, to_receivers
from privacy.graphs.classifier import NodeClassifier, hop_inputs, vectors_to_send
from privacy.graphs.inputs import Graph
from privacy.reporting.report import Report


def fit_edge_private(
    data: Any,
    *,
    epsilon: float,
    delta: float,
    hops: int = 1,
    directed: bool = False,
    train_mask: Tensor | None = None,
    classes: int | None = None,
    ledger: LedgerPlace = None,
    secure_mode: bool = False,
    insecure_noise_seed: int | None = None,
) -> NodeClassifier:
    """Classify a graph's nodes, and hide whether any one edge is there. Features and labels are not protected.

    A first layer learns from the features. At each hop, nodes get the noisy sum of their neighbours' labels or class
    probabilities, and another layer learns from that. Nothing else reads the edges. In an undirected graph, most
    training nodes get no sum, which leaves more signal for the nodes whose class is wanted.

    Args:
        data: a PyG `Data`, with `x`, `y` and `edge_index`. Repeated edges count once, and self-loops, edge weights and
            edge features are ignored. `x` must owe nothing to the edges, as a degree or an embedding would.
        epsilon: with `delta`, the guarantee for all the hops together, and for every prediction.
        delta: below one over a public bound on the number of edges.
        hops: how many sums to release. Each gets √hops times the noise.
        directed: if True, each direction is an edge of its own, from `edge_index[0]` to `edge_index[1]`. Otherwise an
            edge is a pair of nodes, whether it is listed one way or both.
        train_mask: which nodes' labels to train on, in place of `data.train_mask`. No other label is read.
        classes: their number, if the training labels don't reach the last.
        ledger: a `LedgerFile` or its path, which is charged before the first sum.
        secure_mode: draw the noise from a cryptographic generator.
        insecure_noise_seed: makes the noise repeat, for tests. It voids ε against whoever knows it.
    """
    graph, secret = Graph.of(data, train_mask, classes, directed), randomness(secure_mode, insecure_noise_seed)
    learns = np.ones(len(graph.train), bool) if directed else _learners(len(graph.train), graph.classes)
    receives, learners = np.ones(graph.x.shape[0], bool), graph.train[learns]
    receives[graph.train[~learns]] = False
    noisy_sums = sums_over_edges(
        to_receivers(graph.adjacency, receives), directed, epsilon, delta, hops, secret, ledger
    )
    first, held_out = regression.fit(graph.x[graph.train], graph.labels, graph.classes)
    layers, sent, sums, beliefs = [first], [], [], first(graph.x)
    beliefs[graph.train] = held_out
    for hop in range(1, hops + 1):
        shows = ~learns | (hop == hops)
        vectors = vectors_to_send(beliefs, graph.train[shows], graph.labels[shows])
        sent.append(vectors * sending_weights(receives)[:, None])
        sums.append(np.where(receives[:, None], noisy_sums(vectors), 0))
        inputs = hop_inputs(beliefs, sums[-1], noisy_sums.deviation)
        layer, held_out = regression.fit(inputs[learners], graph.labels[learns], graph.classes, blocks=3)
        layers.append(layer)
        beliefs = layer(inputs)
        beliefs[learners] = held_out
    return NodeClassifier(layers, Report(Ledger(noisy_sums.entry), delta), sums, sent, noisy_sums.deviation, receives)


def _learners(count: int, classes: int) -> NDArray[np.bool_]:
    """Which training nodes get sums. A hop's layer is small, and needs few. The rest do more good by sending only."""
    return np.random.default_rng(0).permutation(count) < max(count // 5, 300, 50 * classes)
