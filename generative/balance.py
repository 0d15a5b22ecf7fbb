"""How often each kind of record is drawn. Only the counting costs privacy."""

import numpy as np
import torch
from torch import Tensor

from privacy.teachers import Aggregator, Shards

_ROUNDS = 200
_COUNTS = (0.02, 0.18)  # shares of what is left of the budget


def counted(
    aggregator: Aggregator, alone: Shards, cells: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each cell's noisy size, whether it stands out of the noise, and the share spent. Small cells get a recount."""
    total, spent = np.zeros(count), 0.0
    for share in [part * aggregator.left for part in _COUNTS]:
        total += share * aggregator.histograms(alone, [(cells, count)], np.ones(len(cells)), share)[0]
        spent += share
        if (sizes := total / spent).min() >= 4 * (noise := aggregator.deviation(spent, 1)):
            break
    return sizes, sizes > 1.5 * noise, spent


def lost(names: list[str], are_others_seen: bool) -> str:
    """The warning about cells that don't stand out. It follows from the noisy counts, so it may be shown."""
    listed = "; ".join(names[:6]) + "; …" * (len(names) > 6)
    effect = f"none is drawn of: {listed}" if are_others_seen else "the output is noise"
    return f"There are too few records to stand out of the noise, so {effect}. More records or a higher ε would help."


def cell_shares(sizes: np.ndarray, fairness: str, *, even_classes: bool) -> np.ndarray:
    """From noisy `sizes` [classes, groups], in which a cell that may be empty is 0 and stays so."""
    if fairness == "none":
        shares = sizes
    elif even_classes:
        shares = np.sign(sizes)
    else:
        shares = sizes / np.maximum(sizes.sum(0), 1e-300)
        if fairness == "decouple":  # every group gets the label's shares in the balanced data
            shares = np.sign(sizes) * shares.sum(1, keepdims=True)
            shares = shares / np.maximum(shares.sum(0), 1e-300)
    return shares / shares.sum()


def within(weights: Tensor, cells: Tensor, shares: Tensor) -> Tensor:
    """`weights`, scaled so that the components of each cell add up to its share."""
    return weights / torch.zeros_like(shares).index_add_(0, cells, weights)[cells].clamp(min=1e-30) * shares[cells]


def matched(weights: Tensor, cells: Tensor, shares: Tensor, log_likelihoods: Tensor) -> Tensor:
    """The weights that best explain a balanced reference set, by EM. Its records need no class and no group."""
    found = weights
    for _ in range(_ROUNDS):
        counts = (log_likelihoods + found.log()).softmax(1).sum(0)
        found = within(counts + 0.2 * len(weights) * weights, cells, shares)
    return found
