"""Comparing a recovered graph with the true one. No attack imports this."""

from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import networkx as nx
import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import f1_score, r2_score
from torch import Tensor
from torch_geometric.data import Data

from attacks.graph.assembling.ambiguity import isomorphic, labelled
from attacks.graph.reading.convolutions import KIND
from attacks.graph.reconstruction import Reconstruction
from attacks.graph.schema import FeatureSchema

_WIDTH, _LAYERS = 300, 5


@dataclass(frozen=True)
class GraphScore:
    """Each figure is from 0 to 1, and is 0 where nothing was recovered.

    `exact` is isomorphism that respects features. A node counts if all its features are right, and an edge if both
    its ends and its own features are. `gsm` is the paper's similarity of matched nodes' features, and of their
    surroundings at 1 and 2 hops.
    """

    exact: bool = False
    node_precision: float = 0.0
    node_recall: float = 0.0
    edge_precision: float = 0.0
    edge_recall: float = 0.0
    gsm0: float = 0.0
    gsm1: float = 0.0
    gsm2: float = 0.0


@dataclass(frozen=True)
class LeakScore:
    """Over distinct nodes and one-hop neighbourhoods: the share of those named that occur, and the reverse."""

    node_precision: float = 0.0
    node_recall: float = 0.0
    neighbourhood_precision: float = 0.0
    neighbourhood_recall: float = 0.0


def score_leak(truths: list[Data], found: Reconstruction, schema: FeatureSchema) -> LeakScore:
    """Scores `found.nodes` and `found.neighbourhoods`, which may leak where no graph is recovered."""
    names: dict[bytes, int] = {}
    true_nodes, true_stars = set[object](), set[object]()
    for graph in truths:
        labels = _numbered(schema.unstandardised(graph.x), names)
        near: list[list[tuple[int, int]]] = [[] for _ in labels]
        for (a, b), kind in zip(graph.edge_index.T.tolist(), _kinds(graph, schema), strict=True):
            near[b].append((labels[a], kind))
        true_nodes |= set(labels)
        true_stars |= {(label, *sorted(own)) for label, own in zip(labels, near, strict=True)}
    labels, stars = _numbered(schema.unstandardised(found.nodes), names), set[object]()
    for (centre, *others), edge_attr in zip_longest(found.neighbourhoods, found.neighbourhood_edges):
        kinds = [0] * len(others) if edge_attr is None else _kinds_of(edge_attr, schema)
        stars.add((labels[centre], *sorted(zip((labels[one] for one in others), kinds, strict=True))))
    pairs = ((true_nodes, set(labels)), (true_stars, stars))
    return LeakScore(*(figure for true, named in pairs for figure in _overlap(Counter(true), Counter(named))))


def score_graph(truth: Data, found: Data | None, schema: FeatureSchema) -> GraphScore:
    if found is None or not len(found.x):
        return GraphScore()
    names: dict[bytes, int] = {}
    features = [schema.unstandardised(graph.x.cpu().float()) for graph in (truth, found)]
    labels, edges = [_numbered(x, names) for x in features], [_edges(graph, schema) for graph in (truth, found)]
    joined = [
        [(frozenset((own[a], own[b % KIND])), b // KIND) for a, b in pairs]
        for own, pairs in zip(labels, edges, strict=True)
    ]
    overlaps = (*_overlap(*map(Counter, labels)), *_overlap(*map(Counter, joined)))
    if overlaps == (1, 1, 1, 1) and isomorphic(*map(labelled, labels, edges)):
        return GraphScore(True, *[1.0] * 7)
    plain = [labelled(own, [(a, b % KIND) for a, b in pairs]) for own, pairs in zip(labels, edges, strict=True)]
    return GraphScore(False, *overlaps, *_similarity(features, plain, schema))


def score_batch(truths: list[Data], found: list[Data], schema: FeatureSchema) -> list[tuple[Data | None, GraphScore]]:
    """For each true graph, its score and the recovered graph that it is paired with. None serves twice."""
    scores = [[score_graph(truth, guess, schema) for guess in found] for truth in truths]
    worth = np.array([[one.exact + one.node_recall + one.edge_recall for one in row] for row in scores])
    paired = dict(zip(*linear_sum_assignment(worth.reshape(len(truths), -1), maximize=True), strict=True))
    return [(found[paired[n]], row[paired[n]]) if n in paired else (None, GraphScore()) for n, row in enumerate(scores)]


def _numbered(x: Tensor, names: dict[bytes, int]) -> list[int]:
    return [names.setdefault(row.tobytes(), len(names)) for row in x.cpu().float().numpy()]


def _kinds_of(edge_attr: Tensor, schema: FeatureSchema) -> list[int]:
    return (edge_attr.cpu().float() @ schema.edge_kinds.T).argmax(1).tolist()


def _kinds(graph: Data, schema: FeatureSchema) -> list[int]:
    has_kinds = schema.edge_fields and graph.edge_attr is not None
    return _kinds_of(graph.edge_attr, schema) if has_kinds else [0] * graph.edge_index.shape[1]


def _edges(graph: Data, schema: FeatureSchema) -> list[tuple[int, int]]:
    pairs = zip(graph.edge_index.T.tolist(), _kinds(graph, schema), strict=True)
    return sorted({(min(ends), max(ends) + KIND * kind) for ends, kind in pairs})


def _overlap(true: Counter[Any], found: Counter[Any]) -> tuple[float, float]:
    if not (true and found):
        return (1.0, 1.0) if true == found else (0.0, 0.0)
    shared = (true & found).total()
    return shared / found.total(), shared / true.total()


def _similarity(features: list[Tensor], graphs: list[nx.Graph], schema: FeatureSchema) -> list[float]:
    """Nodes are matched by their states in a fixed random GCN, and the ratio of the sizes scales each figure."""
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(side, _WIDTH, generator=generator) / side**0.5 for side in (schema.width, *[_WIDTH] * 4)]
    states = []
    for x, graph in zip(features, graphs, strict=True):
        layers, adjacency = [x.double()], torch.from_numpy(nx.to_numpy_array(graph)) + torch.eye(len(x))
        for weight in weights[:_LAYERS]:
            layers.append((adjacency @ layers[-1] @ weight.double()).relu())
        states.append(layers)
    # Deep states grow with the degree, and would drown the features if they weren't scaled.
    costs = sum(
        torch.cdist(a, b).square() / a.square().sum(1).mean().clamp(min=1e-30) for a, b in zip(*states, strict=True)
    )
    matched = linear_sum_assignment(costs)
    true, guess = ([layer[own].numpy() for layer in layers] for layers, own in zip(states, matched, strict=True))
    fields = [
        f1_score(true[0][:, part].ravel(), guess[0][:, part].ravel(), zero_division=1)
        if name in schema.multi_hot
        else f1_score(true[0][:, part].argmax(1), guess[0][:, part].argmax(1), average="weighted", zero_division=0)
        for name, part in schema.columns.items()
    ]
    figures = [np.average(fields, weights=list(schema.fields.values()))]
    figures += [max(0, r2_score(true[hops].ravel(), guess[hops].ravel())) for hops in (1, 2)]
    return [float(figure) * min(map(len, features)) / max(map(len, features)) for figure in figures]
