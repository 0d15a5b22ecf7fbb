"""The search for one-hop neighbourhoods under dropout between the first two convolutions.

The span of the second's gradient then holds each node's row with a random part of it zeroed. After a ReLU these are
the sparsest vectors in the span that are nowhere negative (as in Spielman et al. 2012, arXiv 1206.5882), and
reweighted least squares finds them. A star is proved by such a vector if the two are in proportion on many entries.
"""

import itertools

import numpy as np
import torch
from scipy.linalg import null_space, orth
from torch import Tensor

from attacks.graph.neighbourhoods.climbing import CLIMBERS, Climber, Score
from attacks.graph.neighbourhoods.colours import Star
from attacks.graph.reading.spans import Span

_SEEDS = 48
_PROPORTION = 5e-4  # how far ratios may differ and count as equal
_PROOF, _WHOLE = 0.2, 0.98  # shares of a vector's entries with equal ratios: it holds a star's row, or is only that


class DroppedSearch:
    """`vectors` are those that hold a star. Where the adjacency matrix is singular, some are sums of a few rows."""

    def __init__(self, climber: Climber, span: Span) -> None:
        self.climber, self._span = climber, span
        climber.limits.check(8 * span.rank**2 * (len(span.basis) + 4 * _SEEDS))
        self._products = (span.basis[:, :, None] * span.basis[:, None]).reshape(len(span.basis), -1)
        self.vectors, self._stars = np.zeros((0, len(span.basis))), list[Star]()
        self._shares = np.zeros((0, 0))  # [stars, vectors], for those that prove or are proved

    @property
    def found(self) -> dict[Star, frozenset[int]]:
        """Each proved star, with the vectors that are its row alone. Each of those is another node."""
        whole = self._shares > _WHOLE
        is_proved = whole.any(1) | (self._shares[:, ~whole.any(0)] > _PROOF).any(1)
        rows = (frozenset(np.flatnonzero(own).tolist()) for own in whole)
        return dict(itertools.compress(zip(self._stars, rows, strict=True), np.asarray(is_proved)))

    @property
    def left(self) -> float:
        """The share of the span's dimensions that hold no star."""
        return (
            1 - (orth(self._span.basis.T @ self.vectors.T, 1e-2).shape[1] if len(self.vectors) else 0) / self._span.rank
        )

    def run(self, patience: int) -> None:
        """Until there is a node for each dimension, or `patience` rounds in a row find nothing new."""
        idle, climber, near, basis = 0, self.climber, list[Star](), self._span.basis
        while idle < patience:
            known, before = self.vectors[(self._shares > _WHOLE).any(0)] @ basis, (len(self.found), self.left)
            if not (unseen := null_space(known, 1e-3) if len(known) else np.eye(self._span.rank)).size:
                break
            vectors, near = self._sparse(unseen, near[:_SEEDS]), []
            if (is_open := self._shared(self._stars, vectors).max(0, initial=0) <= _WHOLE).any():
                stars = self._completions(score := self._score(vectors[is_open]))
                starts = climber.starts(self.found, CLIMBERS * min(1 + idle, 2)) + stars[: CLIMBERS // 2]
                near = climber.climb(starts, score, 1e4) + stars
            self._prove(near, np.vstack([self.vectors, vectors]))
            idle = idle + 1 if before == (len(self.found), self.left) else 0
        for _ in range(2 if self._stars else 0):  # with no bias, a star's row can be a multiple of another's
            self._prove(self._completions(self._score(self.vectors)), self.vectors)

    def _completions(self, score: Score) -> list[Star]:
        return self.climber.best(self.climber.completions(self.found), score, 4 * CLIMBERS)

    def _prove(self, stars: list[Star], vectors: np.ndarray) -> None:
        stars = [star for star in dict.fromkeys(stars) if star not in self._stars]
        if proved := list(itertools.compress(stars, self._shared(stars, vectors).max(1, initial=0) > _PROOF)):
            self._stars += [star for star in self.climber.with_equals(proved) if star not in self._stars]
        shares = self._shared(self._stars, vectors)
        self.vectors, self._shares = vectors[kept := (shares > _PROOF).any(0)], shares[:, kept]

    def _sparse(self, unseen: np.ndarray, near: list[Star]) -> np.ndarray:
        """New sparse vectors of length 1, with a part in the `unseen` directions. They start from single units, and
        from the rows of the `near` stars and of those found, which more nodes may share."""
        basis, random, rank = self._span.basis, self.climber.random, self._span.rank
        units = basis[random.choice(np.flatnonzero(basis.any(1)), _SEEDS)] @ unseen @ unseen.T
        stars = near + [self._stars[one] for one in random.permutation(len(self._stars))[: _SEEDS // 2]]
        values = np.vstack([units @ basis.T, *([self.climber.rows(stars)] if stars else [])])
        aims = values @ basis @ unseen @ unseen.T
        values, aims = values[is_aimed := aims.any(1)], aims[is_aimed]
        for width in np.geomspace(0.3, 1e-4, 22):  # below which an entry counts as 0, for entries of about 1
            self.climber.limits.check()
            values *= len(basis) ** 0.5 / np.linalg.norm(values, axis=1, keepdims=True)
            spread = values**2 + width**2
            weights = np.where(values < 0, 1e3, 1) / spread**0.75 if width > 0.01 else 1 / spread
            values = (
                np.linalg.solve((weights @ self._products).reshape(-1, rank, rank), aims[..., None])[..., 0] @ basis.T
            )
        values /= np.linalg.norm(values, axis=1, keepdims=True)
        values *= np.sign(values.sum(1, keepdims=True))
        is_new = ~np.tril(values @ values.T > 0.9999, -1).any(1) & ~(values @ self.vectors.T > 0.9999).any(1)
        return (values * (values > 1e-3 * values.max(1, keepdims=True)))[is_new]

    def _shared(self, stars: list[Star], vectors: np.ndarray) -> np.ndarray:
        """[stars, vectors]."""
        if not (stars and len(vectors)):
            return np.zeros((len(stars), len(vectors)))
        rows = self.climber.rows(stars)
        shares, kept = np.zeros((len(stars), len(vectors))), vectors > 0
        is_near = (rows @ vectors.T) ** 2 > 0.6 * (rows**2 @ kept.T)
        for number, (vector, own) in enumerate(zip(vectors, is_near.T, strict=True)):
            shares[own, number] = _in_proportion(rows[own], vector)
        return shares

    def _score(self, wanted: np.ndarray) -> Score:
        """How near a row is to being parallel to one of the `wanted` vectors, on that vector's entries."""
        vectors = torch.from_numpy(wanted.T).float()
        kept = (vectors > 0).float()

        def score(stars: np.ndarray) -> Tensor:
            rows = self.climber.level.rows_of(stars)
            cosines = (rows @ vectors).square_() / (rows.square() @ kept + 1e-20)
            return 1 / (1 - cosines.amax(1)).clamp_(min=1e-6)

        return score


def _in_proportion(rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """For each row, the share of the vector's larger entries that are the same multiple of the row's."""
    large = vector > 0.05 * vector.max()
    with np.errstate(divide="ignore"):
        ratios = np.log(rows[:, large].clip(0) / vector[large])
    ratios = np.sort(np.where(np.isfinite(ratios), ratios.clip(-40, 40), 50 + np.arange(large.sum())), axis=1)
    line = (ratios + (100 + large.sum()) * np.arange(len(rows))[:, None]).ravel()
    counts = (np.searchsorted(line, line + _PROPORTION) - np.arange(len(line))).reshape(ratios.shape).max(1, initial=0)
    return np.where(counts >= 7, counts / large.sum(), 0)
