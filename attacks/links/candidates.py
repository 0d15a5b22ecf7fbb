"""The pairs of nodes on which an attack is judged. Choosing them takes the true edges."""

import numpy as np
import torch
from torch import Tensor

from privacy.errors import PrivacyError, require_count
from privacy.graphs.inputs import adjacency

_TRIES = 32


def candidate_pairs(
    edge_index: Tensor, nodes: int, count: int, *, classes: Tensor | None = None, directed: bool = False, seed: int = 0
) -> tuple[Tensor, np.ndarray]:
    """Up to `count` edges and as many unlinked pairs, in a random order; and which are the edges.

    Each unlinked pair starts at the same node as one edge, so that a node's degree tells nothing, and LinkTeller needs
    half the queries. No pair comes twice. Given each node's class, or −1 for none, it also ends in the same class as
    that edge, so that knowing the classes tells nothing either.
    """
    random, edges = np.random.default_rng([seed, *b"pairs"]), adjacency(edge_index, nodes, directed)
    found = np.stack(edges.nonzero()[::-1])
    found = found if directed else found[:, found[0] < found[1]]
    linked = found[:, random.permutation(found.shape[1])[: require_count("The number of pairs", count, least=2)]]
    if not directed:
        linked = np.where(random.random(linked.shape[1]) < 0.5, linked, linked[::-1])
    taken, chosen = set[frozenset[int]](), list[tuple[int, int]]()
    own = np.zeros(nodes, np.int64) if classes is None else classes.cpu().numpy()
    members = {one: np.flatnonzero(own == one) for one in np.unique(own)}
    for first, second in linked[:, own[linked[1]] >= 0].T.tolist():
        for other in random.choice(members[own[second]], _TRIES).tolist():
            if other != first and not (edges[first, other] or edges[other, first] or {first, other} in taken):
                taken.add(frozenset((first, other)))
                chosen += [(first, second), (first, other)]
                break
    if len(chosen) < 4:
        raise PrivacyError("An attack on links needs a graph with 2 edges and 2 unlinked pairs, or more.")
    order = random.permutation(len(chosen))
    return torch.tensor(chosen)[order].T, order % 2 == 0
