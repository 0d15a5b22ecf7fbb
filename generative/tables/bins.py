"""One variable's own distribution: narrow intervals that follow the data, grouped into the bins that the model sees."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from generative import discovery
from privacy.counts import Counter

_MOST_INTERVALS, _MOST_POINTS, _MOST_CATEGORIES, _FEW_CATEGORIES = 160, 200, 64, 24
_RANGE, _POINTS, _FINAL = 0.36, 0.12, 0.3  # of a variable's share
_TAIL, _MOST_DOUBLINGS = 0.08, 6  # the same for each look at a tail, and how many there can be
_CLEAR = 3.5  # deviations above 0, for empty cells to be believed


@dataclass(frozen=True)
class Bins:
    """Interval i holds the ticks from `edges[i]` up to `edges[i + 1]`, and one more interval holds the empty cells.

    Each has a noisy count in `counts`, of deviation `error`, and is in the model's bin `codes[i]`.
    """

    edges: np.ndarray
    counts: np.ndarray
    codes: np.ndarray
    error: float
    is_ordered: bool
    draws_empty: bool

    @property
    def width(self) -> int:
        return int(self.codes.max()) + 1

    @cached_property
    def drawn(self) -> np.ndarray:
        """How often each interval is drawn, up to a factor."""
        return self.counts * np.append(np.ones(len(self.edges) - 1), self.draws_empty)

    @cached_property
    def masses(self) -> np.ndarray:
        return np.bincount(self.codes, self.drawn, self.width)

    @property
    def range(self) -> tuple[float, float]:
        """The least and the most tick that is drawn."""
        places = np.flatnonzero(self.counts[:-1])
        return self.edges[places[0]], self.edges[places[-1] + 1] - 1

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Of the cells that aren't empty."""
        return np.interp(levels * self.counts[:-1].sum(), np.append(0, np.cumsum(self.counts[:-1])), self.edges)

    def intervals(self, ticks: np.ndarray) -> np.ndarray:
        return intervals(self.edges, ticks)

    def encode(self, ticks: np.ndarray) -> np.ndarray:
        return self.codes.astype(np.int16)[self.intervals(ticks)]

    def decode(self, codes: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The tick at each position, from 0 to 1, of its bin's own distribution."""
        order = np.array([one for one in np.argsort(self.codes, kind="stable") if self.drawn[one] > 0])
        shares = self.drawn[order] / self.masses[self.codes[order]]
        starts = np.cumsum(shares) - shares
        first, last = (np.searchsorted(self.codes[order], codes, side) for side in ("left", "right"))
        wanted = starts[first] + positions
        place = (np.searchsorted(starts, wanted, "right") - 1).clip(first, last - 1)
        low, size = (np.append(one, np.nan)[order[place]] for one in (self.edges[:-1], np.diff(self.edges)))
        return low + np.floor((wanted - starts[place]) / shares[place] * size).clip(0, size - 1)

    def collapsed(self) -> "Bins":
        """For a column that is computed: the model sees only whether it is empty."""
        is_apart = self.codes[-1] not in self.codes[:-1]
        return replace(self, codes=np.append(np.zeros(len(self.edges) - 1, int), int(is_apart)), is_ordered=False)

    def coarser(self) -> np.ndarray | None:
        """For each bin, its place among a few wider ones. None if the bins are few already."""
        counts, empty = np.bincount(self.codes, self.counts), self.codes[-1]
        has_empty = empty not in self.codes[:-1]
        counts = counts[: len(counts) - has_empty]
        if len(counts) < (10 if self.is_ordered else 16):
            return None
        if self.is_ordered:
            groups = _by_quantile(counts, 7 if len(counts) > 14 else 5, counts > 0.3 * counts.sum())
        else:
            groups = np.minimum(np.argsort(np.argsort(-counts, kind="stable")), 8)
        return np.append(groups, groups.max() + 1) if has_empty else groups

    def to_dict(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in self.__dataclass_fields__}
        return {key: one.tolist() if isinstance(one, np.ndarray) else one for key, one in own.items()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Bins":
        own: dict[str, Any] = {key: np.array(one) if isinstance(one, list) else one for key, one in stored.items()}
        found = cls(**own)
        if not len(found.edges) == len(found.counts) == len(found.codes) or not 0 <= found.width <= len(found.codes):
            raise ValueError("its bins don't match")
        return found


def intervals(edges: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    """A tick outside the edges is in the nearer interval."""
    return np.where(np.isnan(ticks), len(edges) - 1, np.searchsorted(edges[1:-1], ticks, "right"))


@dataclass(frozen=True)
class Binning:
    """Learns one variable's bins from `share` of the counter's budget. Each row has one tick, or NaN.

    `keeps_missing` is None where the counts decide. `most_bins` is how many the model can tell apart through its noise.
    """

    ticks: np.ndarray
    counter: Counter
    share: float
    keeps_missing: bool | None
    most_bins: int

    def categories(self, size: int, *, pooled: int | None = None, is_role: bool = False) -> Bins:
        """Rare values share a bin, unless they are a label's or a group's. `pooled` is the value for unlisted ones."""
        noisy, error = self._counted(edges := np.arange(size + 1.0))
        counts, faint = noisy[:-1].clip(0), noisy[:-1] < error * max(2.0, np.sqrt(2 * np.log(size)))
        if faint.any():  # each is mostly noise, but their total says how many there are
            total, weights = max(noisy[:-1][faint].sum(), error / 4), counts[faint] + error / 2
            counts[faint] = total * weights / weights.sum()
        if pooled is not None and size > 1 and noisy[pooled] < _CLEAR * error:
            counts[pooled] = 0
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        is_own = (counts > 0) & (is_role or size <= _FEW_CATEGORIES or (~faint & (ranks < _MOST_CATEGORIES)))
        rest = -1 if counts[~is_own].any() else counts.argmax()
        codes = np.unique(np.where(is_own, np.arange(size), rest), return_inverse=True)[1]
        return self._bins(edges, counts, codes, noisy[-1], error, is_ordered=False)

    def stated(self, edges: np.ndarray) -> Bins:
        noisy, error = self._counted(edges)
        counts, codes = noisy[:-1].clip(error / 4), np.arange(len(edges) - 1)
        return self._bins(edges, counts, codes, noisy[-1], error, is_ordered=True)

    def learned(
        self, grid: np.ndarray, bounds: tuple[float, float] | None, *, has_delta: bool, has_tails: bool = False
    ) -> Bins | None:
        """From the public `grid`, refined where there are rows. Values that many rows share get intervals of their own,
        if there is δ to find them with. None if there are no `bounds`, and nothing stands out of the noise."""
        known = self.ticks[~np.isnan(self.ticks)]
        known = known if bounds is None else known.clip(*bounds)
        cells, masses, _ = discovery.occupied(known, None, grid, self.counter, _RANGE * self.share, is_whole=True)
        points = self._points(known[(grid[0] <= known) & (known < grid[-1])]) if has_delta else np.zeros(0)
        error = self._error(_FINAL)
        if masses.sum() > 5 * error:
            tails = self._tails(cells, masses, known, grid) if has_tails else []
            cells = np.array(sorted([*discovery.split(cells, masses, error, True, _MOST_INTERVALS).tolist(), *tails]))
        elif bounds is not None:
            edges = np.unique(np.ceil(np.linspace(bounds[0], bounds[1] + 1, self.most_bins + 1)))
            cells = np.stack([edges[:-1], edges[1:]], 1)
        elif len(points):
            cells = np.stack([points, points + 1], 1)
        else:
            return None
        ends = [bounds[0], bounds[1] + 1] if bounds else []
        edges = np.unique([*cells.ravel(), *points, *points + 1, *ends])
        noisy, error = self._counted(edges)
        place = np.searchsorted(cells[:, 0], edges[:-1], "right") - 1
        is_expected = (place >= 0) & (edges[:-1] < cells[place, 1])
        counts = _denoised(noisy[:-1], is_expected, error)
        return self._bins(edges, counts, self._grouped(edges, counts), noisy[-1], error, is_ordered=True)

    def _tails(self, cells: np.ndarray, masses: np.ndarray, known: np.ndarray, grid: np.ndarray) -> list[list[float]]:
        """More intervals for a long tail, which is too thin to show in any one of the grid's. The distance from the
        median to an end is doubled for as long as many rows lie beyond it."""
        totals = np.repeat(np.append(0, masses.cumsum()), 2)[1:-1] / masses.sum()
        lower, median, upper = np.interp([0.25, 0.5, 0.75], totals, cells.ravel()).round()
        found, left, least = list[list[float]](), _MOST_DOUBLINGS, grid[0] if cells[0, 0] < 0 else max(grid[0], 0)
        for sign, end, limit in ((1, cells[-1, 1], grid[-1]), (-1, cells[0, 0], least)):
            while left and end != limit and sign * (end - median) > 3 * (upper - lower):
                left, beyond = left - 1, (known >= end if sign > 0 else known < end).sum()
                if self.counter.noisy([beyond], _TAIL * self.share)[0] < 2.5 * self._error(_TAIL):
                    break
                found.append(sorted([end, end := sign * min(sign * (2 * end - median), sign * limit)]))
        return found

    def _points(self, known: np.ndarray) -> np.ndarray:
        values, counts = np.unique(known + 0.0, return_counts=True)
        exact = dict(zip(values.tolist(), counts.tolist(), strict=True))
        noisy = self.counter.frequent(exact, _POINTS * self.share, self.share / 4, [])
        frequent = sorted(noisy, key=noisy.__getitem__)[-_MOST_POINTS:]
        return np.sort([one for one in frequent if noisy[one] > 2])

    def _error(self, part: float) -> float:
        return max(self.counter.deviation(part * self.share), 0.3)

    def _counted(self, edges: np.ndarray) -> tuple[np.ndarray, float]:
        exact = np.bincount(intervals(edges, self.ticks), minlength=len(edges))
        return self.counter.noisy(exact, _FINAL * self.share), self._error(_FINAL)

    def _grouped(self, edges: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Bins of like size, narrower in the tails. A value that many rows share is a bin by itself."""
        kept = np.flatnonzero(counts)
        own, is_point = counts[kept], np.diff(edges)[kept] == 1
        if len(kept) <= self.most_bins + (12 if is_point.mean() > 0.8 else 0):
            groups = np.arange(len(kept))
        else:
            groups = _by_quantile(own, self.most_bins, is_point & (own > 1.5 * own.sum() / self.most_bins), tails=0.4)
        return groups[(np.searchsorted(kept, np.arange(len(counts)), "right") - 1).clip(0)]

    def _bins(
        self, edges: np.ndarray, counts: np.ndarray, codes: np.ndarray, empty: float, error: float, *, is_ordered: bool
    ) -> Bins:
        """Empty cells that don't stand out of the noise count for the fullest bin."""
        has_empty = bool(self.keeps_missing or empty > _CLEAR * error)
        code = codes.max() + 1 if has_empty else np.bincount(codes, counts).argmax()
        counts, codes = np.append(counts, max(empty, error / 4) * has_empty), np.append(codes, code)
        return Bins(edges, counts.round(3), codes, error, is_ordered, has_empty and self.keeps_missing is not False)


def _denoised(noisy: np.ndarray, is_expected: np.ndarray, error: float) -> np.ndarray:
    """Faint intervals share their total, or are empty if that is lost in the noise too. With few rows everything is
    faint, and all are kept for the marginals to settle."""
    if noisy.sum() < 30 * error:
        return noisy.clip(error / 4) * (is_expected | (noisy > error))
    counts = noisy.clip(0)
    for kind in (is_expected, ~is_expected):
        faint = kind & (noisy < 3 * error)
        total = noisy[faint].sum()
        counts[faint] *= total / counts[faint].sum() if total > 2 * error * np.sqrt(faint.sum()) else 0
    return counts if counts.any() else is_expected * 1.0


def _by_quantile(counts: np.ndarray, size: int, is_alone: np.ndarray, tails: float = 0.0) -> np.ndarray:
    """About `size` runs of neighbours. With `tails` at 1, their sizes would follow the arcsine law."""
    own = np.minimum(counts, counts.sum() / size) + 1e-9
    levels = (np.cumsum(own) - own / 2) / own.sum()
    groups = (size * ((1 - tails) * levels + tails * np.arccos(1 - 2 * levels) / np.pi)).astype(int)
    return np.cumsum([0, *((np.diff(groups) > 0) | is_alone[1:] | is_alone[:-1])])
