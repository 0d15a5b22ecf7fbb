"""Attacks that see only a model's predictions."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from privacy.errors import PrivacyError, require_positive


def link_stealing(probabilities: Tensor, pairs: Tensor) -> np.ndarray:
    """The correlation of two nodes' class probabilities (He et al., arXiv 2005.02131).

    Two classes always correlate at ±1, so there it is their nearness. Similar nodes tend to be linked anyway: compare
    the result with that for a model that never saw an edge.
    """
    first, second = probabilities.detach().cpu().double()[pairs.cpu()]
    if first.shape[1] == 2:
        return -(first - second).abs().sum(1).numpy()
    first, second = (F.normalize(one - one.mean(1, keepdim=True)) for one in (first, second))
    return (first * second).sum(1).numpy()


@torch.no_grad()
def linkteller(predict: Callable[[Tensor], Tensor], x: Tensor, pairs: Tensor, *, step: float = 1e-4) -> np.ndarray:
    """How far the second node's output moves when the first's features grow by `step` (Wu et al., arXiv 2108.06504).

    Args:
        predict: from all the nodes' features to all their outputs, with dropout off. It is called once for each
            distinct first node. float64 shows weaker influences than float32.
    """
    step, pairs, queried = require_positive("step", step), pairs.cpu(), x.clone()
    before, scores = predict(queried).clone(), np.zeros(pairs.shape[1])
    if not torch.allclose(before, predict(queried), rtol=step / 100, atol=step / 100):
        raise PrivacyError("predict gives other outputs for the same features. Put the model in eval mode.")
    for node in pairs[0].unique().tolist():
        queried[node] = x[node] * (1 + step) if x[node].any() else step  # scaling wouldn't move a row of zeros
        own = pairs[0] == node
        moved = predict(queried)[pairs[1, own]] - before[pairs[1, own]]
        scores[own.numpy()], queried[node] = moved.norm(dim=1).cpu().numpy() / step, x[node]
    return scores
