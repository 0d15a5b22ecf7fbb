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
from attacks.graph.neighbourhoods.colours import Star, reverse
from attacks.graph.reading.convolutions import KIND
from attacks.graph.reading.network import Network


def labelled(labels: list[int], edges: Edges) -> nx.Graph:
    """An edge of any kind but the first passes through a further node, whose label is minus that kind."""
    graph = nx.Graph()
    graph.add_nodes_from((node, {"label": label}) for node, label in enumerate(labels))
    for a, b in edges:
        if b >= KIND:
            graph.add_node(middle := len(graph), label=-(b // KIND))
            graph.add_edge(middle, b % KIND)
        graph.add_edge(a, middle if b >= KIND else b)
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
    near: list[dict[int, int]] = [{} for _ in labels]
    for a, b in edges + list(itertools.starmap(reverse, edges)):
        end = b % KIND
        near[a][end] = b - end
        if stars[a][0] <= stars[end][0]:
            alike[stars[a][0], stars[end][0], b - end].append((a, end))
    for (*_, kind), own in alike.items():
        for (a, b), (c, d) in itertools.combinations(own, 2):
            if len({a, b, c, d}) < 4 or d in near[a] or b in near[c]:
                continue
            swaps = ((a, b, c, d), (b, a, d, c))
            if any(near[p].items() - {(q, kind)} == near[r].items() - {(s, kind)} for p, q, r, s in swaps):
                continue  # it only swaps two names
            limits.check()
            other = [(p, q) for p, q in edges if {p, q % KIND} not in ({a, b}, {c, d})] + [(a, d + kind), (c, b + kind)]
            if not isomorphic(graph, labelled(labels, other)):
                return other
    return None


def swaps_reach_all(stars: list[Star], edges: Edges) -> bool:
    """What `rewired` relies on may fail where edges of two kinds join alike nodes, and block each other's swaps."""
    kinds = {(*sorted((stars[a][0], stars[b % KIND][0])), b // KIND) for a, b in edges}
    return len(kinds) == len({one[:2] for one in kinds})


def may_hide_features(network: Network, graph: Data) -> bool:
    """If x is read only as Âx and Â is singular, a column of x might move along its null space unseen.

    An encoder before the convolution may be linear, and is then no help.
    """
    conv, count = network.convs[0], len(graph.x)
    if conv.attends or conv.mixes_edges or conv.root is not None or len(network.feature_readers()) != 1:
        return False
    present = torch.zeros(count, 1 + count, dtype=torch.float64)
    present[:, 0] = present[graph.edge_index[0], 1 + graph.edge_index[1]] = 1
    degrees = present[:, 1:].sum(1)
    weights = conv.weights(torch.cat([degrees[:, None], degrees.expand(count, -1)], 1), present)[0]
    null = null_space((weights[:, 1:] + weights[:, 0].diag()).numpy(), rcond=1e-9)
    moving = abs(null).sum(1) > 1e-6
    for column in np.unique(network.schema.unstandardised(graph.x).numpy()[moving], axis=1).T:
        if column.any() and not column.all():
            inward = null[moving] * (1 - 2 * column[:, None])  # a 0 can only rise, and a 1 only fall
            if linprog(
                np.zeros(null.shape[1]), -inward, 0 * column, inward.sum(0)[None], [1], bounds=(None, None)
            ).success:
                return True
    return False
