"""Choosing marginals where the model is most wrong, measuring them with noise, and fitting the model to them.

The rounds are those of AIM (McKenna et al. 2022, arXiv 2201.12677). Each picks many marginals at once from Gaussian
noise on all the scores, as PrivSyn does (Zhang et al. 2021, arXiv 2012.15128), so the whole run is one Gaussian
mechanism.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from generative.tables.bins import Bins
from generative.tables.mixture import Fit, Measurement, Mixture, Query, total
from privacy.teachers import Aggregator, Shards

_ROUNDS, _CHOOSING = 4, 0.15  # and the share of each round that goes to the scores
_TRIPLES, _STRONG_PAIRS = 100, 30  # that are candidates in a round
_LABEL_WEIGHT = 2.0
_NOISE_COST = 0.3  # the error that a cell's noise leaves in the model, in deviations


@dataclass(frozen=True, repr=False)
class Teachers:
    """For the statistic form: the bins of all rows, as [variables, rows], and each row's shard."""

    codes: np.ndarray
    shards: Shards


def fitted(
    codes: np.ndarray,
    bins: Sequence[Bins],
    aggregator: Aggregator,
    *,
    favoured: set[int],
    teachers: Teachers | None,
    components: int | None,
    seed: int,
) -> Mixture:
    """Spends what is left of the budget. `codes` is [variables, rows], with one row for each protected unit.

    Marginals with a `favoured` variable count for more.
    """
    singles = [
        Measurement(
            Query((place,), (np.arange(one.width),)),
            np.bincount(one.codes, one.counts),
            one.error**2 * np.bincount(one.codes),
        )
        for place, one in enumerate(bins)
    ]
    noise = max(aggregator.noise_multiplier, 0.3) * (1 if teachers is None else 2)
    clarity = min(total(singles) / noise, 1e5)  # the number of rows, in units of the whole budget's noise
    varied = sum(one.width > 1 for one in bins)
    components = components or int(np.clip(clarity * varied / 200, 48, 400))
    fit, random = Fit(singles, components, 6 * math.sqrt(clarity), seed), np.random.default_rng(seed)
    budget, model = aggregator.left / _ROUNDS, fit.mixture()
    model = Mixture(np.ones(1), (model.weights @ model.chances)[None], model.widths)
    for number in range(_ROUNDS if varied > 1 else 0):
        rows = total(fit.measurements)
        queries = [
            one
            for one in _candidates(model, bins, favoured, random, is_first=not number)
            if one.size <= max(100, clarity / 8) or one.variables[2:] == ()
        ]
        tables = {own: rows * model.marginal(own) for own in {one.variables for one in queries}}
        expected = [one.pooled(tables[one.variables]) for one in queries]
        exact = _exact(codes, queries, model.widths)
        # A row moves each score by at most 1.
        scale = math.sqrt(len(queries))
        scores = np.array([np.abs(own - theirs).sum() for own, theirs in zip(exact, expected, strict=True)])
        errors = scale * aggregator.counter.noisy(scores / scale, _CHOOSING * budget)
        errors -= scale * aggregator.counter.deviation(_CHOOSING * budget)
        weights = np.array([_LABEL_WEIGHT if favoured & set(one.variables) else 1 for one in queries])
        sizes = np.array([np.minimum(1, np.sqrt(one / (10 * noise)) + 0.1).sum() for one in expected])
        chosen, shares = _chosen(queries, errors, sizes, weights, noise, (1 - _CHOOSING) * budget)
        if teachers is None:
            for place, share in zip(chosen, shares, strict=True):
                variance = max(aggregator.counter.deviation(share), 0.3) ** 2
                counts = aggregator.counter.noisy(exact[place], share)
                fit.measurements.append(Measurement(queries[place], counts, np.full(len(counts), variance)))
        else:
            fit.measurements += _reported(teachers, [queries[one] for one in chosen], aggregator, shares.sum(), rows)
        fit.improve(60 if number < _ROUNDS - 1 else int(np.clip(clarity / 30, 100, 400)))
        model = fit.mixture()
    if varied < 2:
        fit.improve(60)
    return fit.mixture()


def _candidates(
    model: Mixture, bins: Sequence[Bins], favoured: set[int], random: np.random.Generator, *, is_first: bool
) -> Iterator[Query]:
    """Every pair; and once there is a model, triples of linked variables, and pooled cells of the strongest pairs."""
    varied = [place for place, one in enumerate(bins) if one.width > 1]
    views = {
        place: [one for one in (np.arange(bins[place].width), bins[place].coarser()) if one is not None]
        for place in varied
    }
    sets: list[tuple[int, ...]] = list(itertools.combinations(varied, 2))
    if not is_first:
        links = np.zeros((len(bins), len(bins)))
        for a, b in sets:
            query = Query((a, b), (views[a][-1], views[b][-1]))
            table = query.pooled(model.marginal((a, b))).reshape(query.shape)
            links[a, b] = np.abs(table - np.outer(table.sum(1), table.sum(0))).sum()
        for a, b in sorted(sets, key=lambda pair: -links[pair])[:_STRONG_PAIRS]:
            yield from _pooled(model, (a, b), bins[a].is_ordered and bins[b].is_ordered) if links[a, b] > 0.5 else ()
        triples = np.array(list(itertools.combinations(varied, 3)), int).reshape(-1, 3)
        cells = np.array([views[place][-1].max() + 1 if place in views else 1 for place in range(len(bins))])
        promise = np.median(links[triples[:, [0, 0, 1]], triples[:, [1, 2, 2]]], 1) / cells[triples].prod(1) ** (1 / 3)
        promise *= np.where(np.isin(triples, list(favoured)).any(1), _LABEL_WEIGHT**2, 1)
        promise *= random.uniform(0.5, 1, len(triples))
        sets += [tuple(sorted(one, key=cells.__getitem__)) for one in triples[np.argsort(-promise)[:_TRIPLES]].tolist()]
    for own in sets:
        yield from (Query(own, groups) for groups in itertools.product(*(views[place] for place in own)))


def _pooled(model: Mixture, pair: tuple[int, int], are_ordered: bool) -> Iterator[Query]:
    """In a strong link most cells are empty, and their noise would blur it. Pooled, they have the noise of one cell.

    Cells are pooled by how much likelier the model finds them than chance, or by their distance from the diagonal.
    """
    table, groups = model.marginal(pair), tuple(np.arange(width) for width in model.widths[list(pair)])
    shares = table.sum(1), table.sum(0)
    levels = [np.digitize(table / (np.outer(*shares) + 1e-20), [0.03, 0.1, 0.3, 0.6, 1, 2, 4, 8])]
    if are_ordered:
        a, b = (ndtri((np.cumsum(one) - one / 2).clip(1e-4, 1 - 1e-4)) for one in shares)
        distances = np.abs(a[:, None] - np.sign(a @ table @ b) * b)
        levels.append(np.digitize(distances, [0.05, 0.12, 0.2, 0.3, 0.45, 0.65, 1, 1.5]))
    yield from (Query(pair, groups, np.unique(one.ravel(), return_inverse=True)[1]) for one in levels)


def _exact(codes: np.ndarray, queries: Sequence[Query], widths: np.ndarray) -> list[np.ndarray]:
    found = []
    for variables, own in itertools.groupby(queries, lambda one: one.variables):
        cells = np.zeros(codes.shape[1], np.int32)
        for variable in variables:
            cells = cells * np.int32(widths[variable]) + codes[variable]
        table = np.bincount(cells, minlength=widths[list(variables)].prod())
        found += [one.pooled(table) for one in own]
    return found


def _chosen(
    queries: Sequence[Query], errors: np.ndarray, sizes: np.ndarray, weights: np.ndarray, noise: float, budget: float
) -> tuple[np.ndarray, np.ndarray]:
    """The queries whose errors are worth their noise, and each one's share. The price of the budget is raised until
    they fit it. Of the queries on one set of variables, only the best is taken."""
    names: dict[object, int] = {}
    keys = np.array([names.setdefault((one.variables, one.pools is None), len(names)) for one in queries])
    for price in np.geomspace(1e-2, 1e12, 90):
        deviations = (2 * price / (weights * _NOISE_COST * sizes)) ** (1 / 3)
        gains = weights * (errors - 1.5 * _NOISE_COST * sizes * deviations)
        order = np.argsort(-gains, kind="stable")
        best = order[np.sort(np.unique(keys[order], return_index=True)[1])]
        chosen = best[: max((gains[best] > 0).sum(), 3)]
        if ((noise / deviations[chosen]) ** 2).sum() <= budget:
            break
    shares = (weights * sizes)[chosen] ** (2 / 3)
    return chosen, budget * shares / shares.sum()


def _reported(
    teachers: Teachers, queries: list[Query], aggregator: Aggregator, share: float, rows: float
) -> list[Measurement]:
    """One release of every teacher's tables, scaled so that each adds up to about `rows`."""
    noisy = aggregator.histograms(teachers.shards, _Cells(teachers, queries), np.ones(teachers.codes.shape[1]), share)
    deviation = aggregator.deviation(share, teachers.shards.sensitivity(never_opposed=True))
    scale = rows / max(np.average([one.sum() for one in noisy], weights=[1 / len(one) for one in noisy]), deviation, 1)
    return [
        Measurement(query, scale * counts, np.full(len(counts), max(scale * deviation, 0.3) ** 2))
        for query, counts in zip(queries, noisy, strict=True)
    ]


class _Cells(Sequence[tuple[np.ndarray, int]]):
    """Each row's cell of each query, made when it is asked for."""

    def __init__(self, teachers: Teachers, queries: list[Query]) -> None:
        self._codes, self._queries = teachers.codes, queries

    def __len__(self) -> int:
        return len(self._queries)

    def __getitem__(self, number: int) -> tuple[np.ndarray, int]:  # type: ignore[override]
        query = self._queries[number]
        return query.cells([self._codes[one] for one in query.variables]), query.size
