"""From the fitted amounts to whole numbers of nodes in each graph.

Graph i adds count × unit_i to a neighbourhood's amount, where unit_i is its loss's gradient at one node.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.spatial import KDTree
from scipy.special import softmax

from attacks.graph.counting.fit import Fit
from attacks.graph.limits import Limits

MOST_GRAPHS = 8


@dataclass(frozen=True)
class Counts:
    graphs: np.ndarray  # [graphs, groups]; a graph's true counts may be a multiple of these
    units: np.ndarray  # [graphs, directions]
    is_exact: bool


def readings(fit: Fit, limits: Limits) -> Iterator[Counts]:
    """The counts that the amounts may stand for, the likeliest first.

    The fit's errors are upper bounds, and within them a large batch's units add up to each other by chance. So a batch
    is first read more strictly.
    """
    slack = 3 * fit.errors + 1e-5 * np.linalg.norm(fit.amounts, axis=1)
    single, given = _single(fit.amounts, slack), list[np.ndarray]()
    for strictness in () if single.is_exact or not fit.is_exact else (0.05, 0.2, 1):
        batch = _batch(fit.amounts, strictness * slack, limits)
        if batch.is_exact and not any(np.array_equal(batch.graphs, one) for one in given):
            given.append(batch.graphs)
            yield batch
    yield single


def _single(amounts: np.ndarray, slack: np.ndarray) -> Counts:
    """The largest unit of which every amount is a multiple. Amounts far below the rest are taken for misfits."""
    direction = amounts.sum(0) / (np.linalg.norm(amounts.sum(0)) + 1e-300)
    sizes = amounts @ direction
    smallest = abs(sizes)[abs(sizes) >= 0.02 * abs(sizes).max()]
    trials: list[tuple[float, int, Counts]] = []
    for guess in np.concatenate(
        [np.quantile(smallest, [0, 0.25, 0.5], method="lower") / parts for parts in range(1, 7)]
    ):
        counts = (sizes / max(guess, 1e-300)).round()
        unit = direction * (counts @ sizes) / max(counts @ counts, 1)
        misses = np.linalg.norm(amounts - np.outer(counts, unit), axis=1)
        found = Counts(counts.astype(int)[None], unit[None], bool((misses <= slack).all()))
        if found.is_exact:
            return found
        trials.append((misses.mean() / (np.linalg.norm(unit) + 1e-300), len(trials), found))
    return min(trials)[2]


def _batch(amounts: np.ndarray, slack: np.ndarray, limits: Limits) -> Counts:
    """Most neighbourhoods belong to one graph, so each unit is taken from the amounts that it explains most of."""
    units = amounts[:0]
    counts, explained = _decomposed(amounts, slack, units)
    while not explained.all() and len(units) < MOST_GRAPHS:
        limits.check()
        left, room = amounts[~explained], slack[~explained]
        trials = np.concatenate([left[np.argsort(np.linalg.norm(left, axis=1))] / parts for parts in (1, 2, 3)])
        times = (trials @ left.T / (trials**2).sum(1, keepdims=True)).round().clip(1, 60)
        fits = np.linalg.norm(times[..., None] * trials[:, None] - left, axis=2) <= 2 * room
        own, times = fits[best := int(fits.sum(1).argmax())], times[best]
        weights = times[own] / room[own] ** 2
        units = np.vstack([units, weights @ left[own] / (weights @ times[own])])
        counts, explained = _decomposed(amounts, slack, units)
    return Counts(counts.T, units, bool(explained.all()))


def _decomposed(amounts: np.ndarray, slack: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each amount, the fewest units that add up to it."""
    mixes = _mixes(len(units))
    near = KDTree(mixes @ units).query_ball_point(amounts, slack)
    return mixes[[min(own, default=0) for own in near]], np.array([bool(own) for own in near])


@cache
def _mixes(graphs: int) -> np.ndarray:
    """Counts in up to four of the graphs, simplest first."""
    found = [np.zeros((1, graphs), int)]
    for shared, most in ((1, 60), (2, 14), (3, 7), (4, 4)):
        counts = np.array(list(itertools.product(range(1, most + 1), repeat=shared)))
        for places in itertools.combinations(range(graphs), shared):
            found.append(np.zeros((len(counts), graphs), int))
            found[-1][:, places] = counts
    mixes = np.concatenate(found)
    return mixes[np.argsort(np.log1p(4 * mixes).sum(1), kind="stable")]


def of_nodes(fit: Fit, directions: np.ndarray) -> Counts:
    """Under a cross-entropy, m nodes of one kind add scale × (m × their softmax − the sum of their labels)."""
    amounts, outputs = fit.amounts @ directions, fit.outputs.astype(float)
    if outputs.shape[1] == 1:  # one logit under a sigmoid
        amounts, outputs = np.column_stack([-amounts, amounts]), np.column_stack([0 * outputs, outputs])
    chances = softmax(outputs, axis=1)
    scales = amounts.min(1) / np.minimum(chances[np.arange(len(amounts)), amounts.argmin(1)] - 1, -1e-30)
    sizes, trials = np.arange(1, 41)[:, None, None], list[tuple[int, int, Counts]]()
    for scale in np.quantile(scales, [0.5, 0.25, 0], method="lower").clip(1e-30) / np.array([[1], [2]]):
        for one in scale:
            labels = sizes * chances - amounts / one
            whole = labels.round().clip(0)
            misses = abs(labels - whole).max(2) + abs(whole.sum(2) - sizes[..., 0])
            fits = misses <= 1e-3 + 3 * fit.errors / one
            counts = 1 + np.where(fits.any(0), fits.argmax(0), 0)
            trials.append(
                (-int(fits.any(0).sum()), len(trials), Counts(counts[None], fit.amounts[:1], fits.any(0).all()))
            )
    return min(trials)[2]


def multiples(counts: Counts, bias: np.ndarray) -> list[int] | None:
    """Under a sum, the head's bias gradient is the sum of the true units, which fixes each graph's size."""
    if len(counts.units) == 1:
        ratio = float(counts.units[0] @ bias / (bias @ bias + 1e-300))
        return [round(ratio)] if ratio > 0.5 and abs(ratio - round(ratio)) < 0.1 else None
    if len(counts.units) > 5:
        return None
    trials = np.array(list(itertools.product(range(1, 9), repeat=len(counts.units))))
    misses = np.linalg.norm(1 / trials @ counts.units - bias, axis=1)
    return trials[misses.argmin()].tolist() if misses.min() < 0.02 * np.linalg.norm(counts.units) else None
