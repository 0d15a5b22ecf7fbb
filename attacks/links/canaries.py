"""Canary edges, for the one-run audit. Of the attacks on links, this is the one that tests ε."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from privacy.errors import PrivacyError, require_count
from privacy.graphs import NodeClassifier
from privacy.graphs.inputs import adjacency


@dataclass(frozen=True, repr=False)
class CanaryEdges:
    """`edge_index` is the graph to train on. It has those of `pairs`, [2, canaries], that are `included`."""

    edge_index: Tensor
    pairs: Tensor
    included: np.ndarray


def plant_canary_edges(
    edge_index: Tensor, train_mask: Tensor, count: int, *, directed: bool = False, seed: int = 0
) -> CanaryEdges:
    """Draw `count` pairs that share no node, and add each to the graph by its own fair coin.

    Each ends at a node outside `train_mask`, since a training node may get no sum. The draw doesn't look at the edges,
    so ε still holds for them. A pair that turns out to be an edge already is left out of `pairs`.
    """
    random, nodes = np.random.default_rng([seed, *b"canary edges"]), len(train_mask)
    outside = np.flatnonzero(~train_mask.cpu().numpy())
    if require_count("The number of canaries", count, least=2) > (most := min(len(outside), nodes // 2)):
        raise PrivacyError(f"There is room for {most} canary edges: each takes two nodes, one not a training node.")
    receivers = random.permutation(outside)[:count]
    senders = random.permutation(np.setdiff1d(np.arange(nodes), receivers))[:count]
    pairs, included = torch.from_numpy(np.stack([senders, receivers])), random.random(count) < 0.5
    is_new = adjacency(edge_index, nodes, directed)[receivers, senders] == 0
    added = pairs[:, included & is_new].to(edge_index)
    planted = torch.cat([edge_index, added, *([] if directed else [added.flip(0)])], 1)
    return CanaryEdges(planted, pairs[:, is_new], included[is_new])


def score_canary_edges(
    model: NodeClassifier, known_edges: Tensor, pairs: Tensor, *, directed: bool = False
) -> np.ndarray:
    """The log-likelihood ratio of each canary, up to a factor, for an attacker who knows all the graph's other edges.

    With those subtracted, a receiver's noisy sum is its canary's vector plus noise, or noise alone.
    """
    if model.receives is None:
        raise PrivacyError("Canary edges test a classifier from fit_edge_private, whose sums are released.")
    known, ends = adjacency(known_edges, len(model.receives), directed), pairs.cpu().numpy()
    scores = np.zeros(ends.shape[1])
    for sums, sent in zip(model.sums, model.sent, strict=True):
        expected = (known @ sent) * model.receives[:, None]
        # The factor is 1 unless the release is faulty. It is fitted, or that fault would pass for noise.
        rest = sums - expected * ((sums * expected).sum() / max((expected**2).sum(), 1e-12))
        for senders, receivers in [ends] if directed else [ends, ends[::-1]]:
            scores += model.receives[receivers] * ((rest[receivers] - sent[senders] / 2) * sent[senders]).sum(1)
    return scores
