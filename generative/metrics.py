"""How even, how faithful and how fair synthetic records are. These read real data, and carry no noise."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import rel_entr


def evenness(cells: ArrayLike, count: int) -> dict[str, float]:
    """The KL divergence and the L2 distance from the cells' shares to equal ones."""
    sizes = np.bincount(np.asarray(cells), minlength=count)
    shares = sizes / sizes.sum()
    return {
        "kl_to_uniform": max(0.0, float(rel_entr(shares, 1 / count).sum())),
        "distribution_disparity": float(np.linalg.norm(shares - 1 / count)),
    }


def frechet_distance(one: ArrayLike, other: ArrayLike) -> float:
    """Between Gaussians fitted to two sets of features. Only figures from one feature network compare."""
    sets = [np.asarray(features, float) for features in (one, other)]
    first, second = (np.atleast_2d(np.cov(features.T)) for features in sets)
    values, vectors = np.linalg.eigh(first)
    root = vectors * np.sqrt(values.clip(0))
    shared = np.sqrt(np.linalg.eigvalsh(root.T @ second @ root).clip(0)).sum()
    return max(0.0, float(((sets[0].mean(0) - sets[1].mean(0)) ** 2).sum() + np.trace(first + second) - 2 * shared))


def disparities(truth: ArrayLike, guesses: ArrayLike, groups: ArrayLike) -> dict[str, float]:
    """The largest gaps between groups: in a class's recall (equalised odds), and in how often a class is guessed."""
    truth, guesses, groups = map(np.asarray, (truth, guesses, groups))

    def gap(hits: np.ndarray, among: np.ndarray) -> float:
        return float(np.ptp([hits[among & (groups == group)].mean() for group in np.unique(groups[among])]))

    return {
        "eo_disparity": max(gap(guesses == label, truth == label) for label in np.unique(truth)),
        "demographic_disparity": max(gap(guesses == label, truth == truth) for label in np.unique(guesses)),
    }
