"""The search for one-hop neighbourhoods under dropout between the first two convolutions.

The span of the second's gradient then holds each node's row with a random part of it zeroed. After a ReLU these are
the sparsest vectors in the span that are nowhere negative, which linear programs find (Spielman et al. 2012, arXiv
1206.5882). A star is proved by one of them if the two are in proportion on many entries.
"""

import itertools

import numpy as np
import torch
from scipy.optimize import LinearConstraint, milp
from torch import Tensor

from attacks.graph.limits import Limits
from attacks.graph.neighbourhoods.climbing import CLIMBERS, Climber, Score
from attacks.graph.neighbourhoods.colours import Star
from attacks.graph.reading.spans import Span

_ZERO = 1e-3  # of a vector's largest entry
_PROPORTION = 2e-3  # how far ratios may differ and count as equal
_PROOF = 0.15  # the share of a vector's entries whose ratios must be equal


def sparse_vectors(span: Span, limits: Limits) -> np.ndarray:
    """[vectors, width], each of length 1. Where the adjacency matrix is singular, some are sums of a few rows."""
    basis, random = span.basis[span.basis.any(1)], np.random.default_rng(0)
    found, unseen = np.zeros((0, span.rank)), np.eye(span.rank)
    for _ in range(2 * span.rank + 4):
        limits.check()
        aim = unseen @ basis[random.integers(len(basis))]
        aim *= np.sign((basis @ aim) @ (basis @ aim) ** 2)
        rules = LinearConstraint(np.vstack([basis, aim / np.linalg.norm(aim)]), np.r_[[-1e-5] * len(basis), 1])
        one = milp(basis.sum(0), constraints=rules, bounds=(-np.inf, np.inf), options={"presolve": False}).x
        if one is None:
            continue
        zeros = basis[abs(basis @ one) <= _ZERO * abs(basis @ one).max()]
        if len(zeros) > span.rank + 8:  # the vector that is nearest to 0 on them is more precise
            one = (least := np.linalg.svd(zeros, full_matrices=False)[2][-1]) * np.sign(least @ one)
            if np.linalg.norm(rest := unseen @ one) > 1e-2:
                found, unseen = np.vstack([found, one]), unseen - np.outer(rest, rest) / (rest @ rest)
        if len(found) == span.rank:
            break
    vectors = found @ span.basis.T
    return vectors * (vectors > _ZERO * vectors.max(1, keepdims=True, initial=0))


class DroppedSearch:
    """`found` maps each proved star to the `vectors` that are its row alone. Each of those is another node."""

    def __init__(self, climber: Climber, vectors: np.ndarray) -> None:
        self.climber, self._vectors = climber, vectors
        self.found: dict[Star, frozenset[int]] = {}
        self._is_open = np.ones(len(vectors), bool)

    def run(self, patience: int) -> None:
        """Until every vector holds a star and the stars fit together, or `patience` rounds in a row find none."""
        idle, climber = 0, self.climber
        while idle < patience and len(self._vectors):
            score = self._score(self._is_open if self._is_open.any() else ~self._is_open)
            stars = climber.best(climber.completions(self.found), score, 8 * CLIMBERS)
            if self._is_open.any():
                starts = climber.starts(self.found, CLIMBERS * min(1 + idle, 3)) + stars[: CLIMBERS // 2]
                stars += climber.climb(starts, score, 1e4)
            count = len(self.found)
            stars = [star for star in dict.fromkeys(stars) if star not in self.found]
            if stars := list(itertools.compress(stars, self._shares(stars).max(1) > _PROOF)):
                stars = climber.with_equals(stars, self.found)
                for star, shares in zip(stars, self._shares(stars), strict=True):
                    self.found[star] = frozenset(np.flatnonzero(shares > 0.9).tolist())
                    self._is_open &= shares <= _PROOF
            idle = 0 if len(self.found) > count else idle + 1 if self._is_open.any() else patience

    @property
    def left(self) -> float:
        """The share of the vectors that hold no star."""
        return float(self._is_open.mean()) if len(self._vectors) else 1.0

    def _shares(self, stars: list[Star]) -> np.ndarray:
        """[stars, vectors]."""
        if not stars:
            return np.zeros((0, len(self._vectors)))
        rows = self.climber.rows(stars)
        return np.stack([_in_proportion(rows, vector) for vector in self._vectors], 1)

    def _score(self, wanted: np.ndarray) -> Score:
        """How near a row is to being parallel to one of the `wanted` vectors, on that vector's entries."""
        vectors = torch.from_numpy(self._vectors[wanted].T).float()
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
    counts = (np.searchsorted(line, line + _PROPORTION) - np.arange(len(line))).reshape(ratios.shape).max(1)
    return np.where(counts >= 7, counts / large.sum(), 0)
