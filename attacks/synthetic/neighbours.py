"""Both attacks ask how close the synthetic records come to a candidate. A set is (features [n, ...], labels [n])."""

from collections.abc import Callable

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from privacy.errors import require_count

Labelled = tuple[Tensor, Tensor]
_RANKS = [1, 2, 4, 8, 16, 32]


def nearest_attack(synthetic: Labelled, candidates: Labelled, reference: Labelled | None = None) -> np.ndarray:
    """A score for each candidate, higher for likelier members: how near a synthetic record of its class is.

    With a `reference` set from the same population, that is set against the nearest record there, since a typical
    candidate is near any set (Chen et al. 2020, arXiv 1909.03935).
    """
    baseline = 0 if reference is None else _distances(reference, candidates)[:, 0]
    return baseline - _distances(synthetic, candidates)[:, 0]


def shadow_attack(
    synthetic: Labelled,
    candidates: Labelled,
    synthesize: Callable[[np.ndarray], Labelled],
    *,
    shadows: int = 8,
    seed: int = 0,
) -> np.ndarray:
    """Scores from a classifier that has seen what membership does to copies of the generator.

    After Stadler et al. 2022, arXiv 2011.07018. `synthesize(inside)` trains a new generator on the candidates marked
    in `inside`, and on any other records that the attacker has, and returns its samples.
    """
    pairs, size = (require_count("shadows", shadows, least=4) + 1) // 2, len(candidates[1])
    halves = np.random.default_rng(seed).random((pairs, size)) < 0.5
    inside = np.concatenate([halves, ~halves])  # so that each candidate is in half of them
    seen = np.stack([_distances(one, candidates) for one in (*map(synthesize, inside), synthetic)])
    seen -= np.median(seen, axis=1, keepdims=True)
    seen -= seen[:-1].mean(0)
    seen /= seen[:-1].std((0, 1)) + 1e-9
    return LogisticRegression(max_iter=500).fit(np.concatenate(seen[:-1]), inside.ravel()).decision_function(seen[-1])


def _distances(records: Labelled, candidates: Labelled) -> np.ndarray:
    """[candidates, ranks]: the logarithm of the distance to the k-th nearest record of the same class."""
    (pool, pool_labels), (points, labels) = ((x.flatten(1).float(), y) for x, y in (records, candidates))
    if pool.shape[1] != points.shape[1] or not (len(pool) and pool.isfinite().all() and points.isfinite().all()):
        raise ValueError("Both sets must hold finite records of the same shape.")
    reach = float((torch.cat([points, pool[:1]]) - points[0]).norm(dim=1).max()) + 1e-6
    found = torch.full((len(points), len(_RANKS)), reach)
    for label in labels.unique():
        own = pool[pool_labels == label]
        for rows in torch.where(labels == label)[0].split(256) if len(own) else ():
            nearest = torch.cdist(points[rows], own).topk(min(_RANKS[-1], len(own)), largest=False).values
            found[rows] = nearest[:, [min(rank, len(own)) - 1 for rank in _RANKS]]
    return (found + 0.01 * reach).log().double().numpy()
