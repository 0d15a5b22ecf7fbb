"""Whether another graph would give the same gradient."""

import itertools
from collections import defaultdict

import networkx as nx
import numpy as np
import torch
from scipy.linalg import null_space
from scipy.optimize import linprog
from scipy.sparse.csgraph import shortest_path
from torch_geometric.data import Data

from attacks.graph.assembling.assembly import Edges
from attacks.graph.limits import Limits
from attacks.graph.neighbourhoods.colours import Star
from attacks.graph.reading.network import Network


def labelled(labels: list[int], edges: Edges) -> nx.Graph:
    graph = nx.Graph()
    graph.add_nodes_from((node, {"label": label}) for node, label in enumerate(labels))
    graph.add_edges_from(edges)
    return graph


def isomorphic(one: nx.Graph, other: nx.Graph) -> bool:
    """Nodes are first told apart by what lies at each distance from them, which keeps the matching from stalling."""
    if len(one) != len(other) or not len(one):
        return len(one) == len(other)
    names: dict[bytes, int] = {}
    for graph in (one, other):
        kinds = np.array([label * len(graph) + len(graph[node]) for node, label in graph.nodes(data="label")])
        distances = shortest_path(nx.to_numpy_array(graph), unweighted=True).clip(max=len(graph))
        for node, view in zip(graph, np.sort(distances + kinds * (len(graph) + 1), axis=1), strict=True):
            graph.nodes[node]["view"] = names.setdefault(view.tobytes(), len(names))
    return nx.vf2pp_is_isomorphic(one, other, node_label="view")


def rewired(stars: list[Star], labels: list[int], edges: Edges, limits: Limits) -> Edges | None:
    """Other edges that leave every neighbourhood as it is and give another graph, if there are any.

    Any two such graphs are linked by swaps of a-b, c-d for a-d, c-b, with a like c and b like d. So if no single swap
    changes the graph, none of them differs from it.
    """
    graph, alike = labelled(labels, edges), defaultdict(list)
    for a, b in edges + [edge[::-1] for edge in edges]:
        if stars[a][0] <= stars[b][0]:
            alike[stars[a][0], stars[b][0]].append((a, b))
    for (a, b), (c, d) in itertools.chain(*(itertools.combinations(own, 2) for own in alike.values())):
        if len({a, b, c, d}) == 4 and not graph.has_edge(a, d) and not graph.has_edge(c, b):
            if any(set(graph[p]) - {q} == set(graph[r]) - {s} for p, q, r, s in ((a, b, c, d), (b, a, d, c))):
                continue  # it only swaps two names
            limits.check()
            other = [edge for edge in edges if set(edge) not in ({a, b}, {c, d})] + [(a, d), (c, b)]
            if not isomorphic(graph, labelled(labels, other)):
                return other
    return None


def may_hide_features(network: Network, graph: Data) -> bool:
    """If x is read only as Âx and Â is singular, a column of x might move along its null space unseen."""
    conv, count = network.convs[0], len(graph.x)
    if conv.attends or [module for module, _ in network.feature_readers()] != [conv.message]:
        return False
    present = torch.zeros(count, 1 + count, dtype=torch.float64)
    present[:, 0] = present[graph.edge_index[0], 1 + graph.edge_index[1]] = 1
    degrees = present[:, 1:].sum(1)
    weights = conv.weights(torch.cat([degrees[:, None], degrees.expand(count, -1)], 1), present)[0]
    null = null_space((weights[:, 1:] + weights[:, 0].diag()).numpy(), rcond=1e-9)
    moving = abs(null).sum(1) > 1e-6
    for column in np.unique(graph.x.numpy()[moving], axis=1).T:
        if column.any() and not column.all():
            inward = null[moving] * (1 - 2 * column[:, None])  # a 0 can only rise, and a 1 only fall
            if linprog(
                np.zeros(null.shape[1]), -inward, 0 * column, inward.sum(0)[None], [1], bounds=(None, None)
            ).success:
                return True
    return False
