"""The function behind a rule such as "band follows age": stated, or learned from noisy counts."""

from dataclasses import dataclass

import numpy as np

from generative.tables.bins import Bins, intervals
from privacy.counts import Counter

_MOST_CELLS = 4_000_000
_FINER = 12  # parts of an interval in which the value changes


@dataclass(frozen=True)
class StepFunction:
    """From `edges[i]` up to `edges[i + 1]` it is `values[i]`, and outside them the nearer value."""

    edges: np.ndarray
    values: np.ndarray

    def __call__(self, ticks: np.ndarray) -> np.ndarray:
        return np.append(self.values, np.nan)[intervals(self.edges, ticks)]


def learned(
    source: np.ndarray,
    edges: np.ndarray,
    is_ordered: bool,
    target: np.ndarray,
    bins: Bins,
    counter: Counter,
    share: float,
) -> tuple[StepFunction, np.ndarray]:
    """The likeliest value in each interval of the source, and the noisy number of rows that have it there.

    An ordered source is counted again on finer edges around each change. `bins` are the target's.
    """
    likeliest = np.argsort(-bins.counts[:-1], kind="stable")[: np.count_nonzero(bins.counts[:-1])]
    likeliest = likeliest[: max(2, _MOST_CELLS // (len(edges) * (_FINER if is_ordered else 1)))]
    places = np.full(len(bins.counts), -1)
    places[likeliest] = np.arange(len(likeliest))
    choices = places[bins.intervals(target)]
    is_known = ~np.isnan(source) & (choices >= 0)
    error = max(counter.deviation(share / 2), 0.3)

    def counted(edges: np.ndarray, share: float) -> np.ndarray:
        cells = intervals(edges, source[is_known]) * len(likeliest) + choices[is_known]
        exact = np.bincount(cells, minlength=(len(edges) - 1) * len(likeliest))
        return counter.noisy(exact, share).reshape(-1, len(likeliest))

    if not is_ordered:
        table = counted(edges, share)
        path = (table + error * np.log(bins.counts[likeliest]) / 4).argmax(1)
    else:
        first = counted(edges, share / 2)
        changes = np.flatnonzero(np.diff(_smoothest(first, 3 * error)))
        extra = [np.ceil(np.linspace(edges[one], edges[one + 1], _FINER + 1)) for one in {*changes, *changes + 1}]
        finer = np.unique(np.concatenate([edges, *extra]))
        parents = intervals(edges, finer[:-1])
        table = counted(finer, share / 2)
        path, edges = _smoothest(table + first[parents] / np.bincount(parents)[parents, None], 4 * error), finer
    values = (bins.edges[likeliest] + bins.edges[likeliest + 1] - 1) // 2
    return StepFunction(edges, values[path]), table[np.arange(len(table)), path]


def _smoothest(counts: np.ndarray, cost: float) -> np.ndarray:
    """A column for each row of `counts`, with the largest total after `cost` for each change (Viterbi)."""
    best, earlier = np.zeros(counts.shape[1]), np.zeros(counts.shape, int)
    for place, own in enumerate(counts):
        stays = best >= best.max() - cost
        earlier[place] = np.where(stays, np.arange(len(best)), best.argmax())
        best = np.where(stays, best, best.max() - cost) + own
    path = [int(best.argmax())]
    for own in earlier[:0:-1]:
        path.append(own[path[-1]])
    return np.array(path[::-1])
