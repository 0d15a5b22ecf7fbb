"""The search for one-hop neighbourhoods where no span holds their rows, so that none can be tested alone.

It is a stepwise regression over more candidates than can be listed. Stars climb towards what is left unexplained, the
best join the regression, and those that later ones have made needless leave it.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from scipy.linalg import cho_solve, solve_triangular
from torch import Tensor

from attacks.graph.neighbourhoods.climbing import CLIMBERS, Climber, Score
from attacks.graph.neighbourhoods.colours import Star, reverse

EXACT = 1e-9  # the share of a squared length that rounding may leave


class StarRegression:
    """`stars` explain all but the share `left` of a target of length 1.

    Attributes:
        significance: a regressor stays if it explains this share of what is left.
        floor: the share that noise is expected to leave.
    """

    significance, floor, width = 0.02, EXACT, 1  # `width` regressors for each star

    def __init__(self, climber: Climber, most: int) -> None:
        self.climber, self._most = climber, most
        self.stars: list[Star] = []
        self.left, self._active = 1.0, set[tuple[Star, int]]()

    def _regressors(self, stars: list[Star]) -> tuple[np.ndarray, np.ndarray]:
        """Their products with each other, and with each column of the target. Those of one star are adjacent."""
        raise NotImplementedError

    def _score(self) -> Score:
        """About how much each star would explain, given those that `_keep` was told of."""
        raise NotImplementedError

    def _keep(self, chosen: np.ndarray, coefficients: np.ndarray) -> None:
        """The fit, as places among the latest `_regressors`."""
        raise NotImplementedError

    @property
    def is_exact(self) -> bool:
        return self.left <= self.floor and not self.is_saturated

    @property
    def is_saturated(self) -> bool:
        """Whether there are so many regressors that a fit means nothing."""
        return len(self._active) >= self._most

    def run(self, patience: int, likely: Sequence[Star] = ()) -> None:
        """Until nothing but noise is left, or `patience` rounds in a row explain little more."""
        idle, climber = 0, self.climber
        if likely:
            self._select(list(likely), len(likely))
        while idle < patience and not self.is_exact and not self.is_saturated:
            score, before = self._score(), self.left
            completions = climber.best(climber.completions(set(self.stars)), score, 2 * CLIMBERS)
            own = [self.stars[one] for one in climber.random.permutation(len(self.stars))[: CLIMBERS // 2]]
            starts = climber.starts(self.stars, CLIMBERS * (1 + bool(idle))) + own + completions[: CLIMBERS // 2]
            trades = climber.best([one for star in self.stars for one in climber.trades(star)], score, 2 * CLIMBERS)
            self._select(list(dict.fromkeys(self.stars + climber.climb(starts, score) + completions + trades)))
            idle = 0 if self.left < (1 - 2 * self.significance) * before else idle + 1

    def with_dependents(self) -> list[Star]:
        """`stars`, and others that could stand in for them. With no bias, a row can be a multiple of another."""
        stars = self.climber.with_equals(self.stars) if self.stars else []
        for _ in range(2 if stars else 0):
            near = self.climber.best(self.climber.completions(set(stars)), self._nearness(), 2 * CLIMBERS)
            gram = self._regressors(self.stars + near)[0]
            own = len(self.stars) * self.width
            inside = (gram[:own, own:] * np.linalg.lstsq(gram[:own, :own], gram[:own, own:], rcond=1e-13)[0]).sum(0)
            outside, lengths = (
                one.reshape(-1, self.width).sum(1) for one in (gram.diagonal()[own:] - inside, gram.diagonal()[own:])
            )
            if not (more := list(itertools.compress(near, outside <= 1e-9 * lengths))):
                break
            stars = list(dict.fromkeys(stars + self.climber.with_equals(more)))
        return stars

    def likeliest(self, stars: list[Star]) -> list[Star]:
        """For each of its own, the one among `stars` with a parallel row whose edges other rows' stars confirm best."""
        own, rows = (
            one / (np.linalg.norm(one, axis=1, keepdims=True) + 1e-300)
            for one in map(self.climber.rows, (self.stars, stars))
        )
        options = [
            list(itertools.compress(stars, one)) or [star]
            for one, star in zip(own @ rows.T >= 1 - 1e-9, self.stars, strict=True)
        ]
        for _ in range(3):  # a choice that is settled can settle its neighbours'
            for number, alike in enumerate(options):
                others = itertools.chain(*options[:number], *options[number + 1 :])
                arcs = {reverse(star[0], one) for star in others for one in star[1:]}
                doubts = [(sum((s[0], one) not in arcs and one != s[0] for one in s[1:]), len(s)) for s in alike]
                options[number] = [star for star, own in zip(alike, doubts, strict=True) if own == min(doubts)]
        return list(dict.fromkeys(alike[0] for alike in options))

    def _nearness(self) -> Score:
        """How near each star's row is to the span of the rows of `stars`."""
        known = torch.linalg.qr(torch.from_numpy(self.climber.rows(self.stars)).T)[0].float()

        def score(stars: np.ndarray) -> Tensor:
            rows = self.climber.level.rows_of(stars)
            return (rows @ known).norm(dim=1) / (rows.norm(dim=1) + 1e-20)

        return score

    def _select(self, pool: list[Star], most: int = 16) -> None:
        gram, matches = self._regressors(pool)
        names = [(star, part) for star in pool for part in range(self.width)]
        chosen = _forward(gram, matches, [n for n, name in enumerate(names) if name in self._active], most * self.width)
        chosen, coefficients, self.left = _backward(gram, matches, chosen, self.significance, self.floor)
        self._active = {names[number] for number in chosen}
        self.stars = list(dict.fromkeys(names[number][0] for number in chosen))
        self._keep(chosen, coefficients)


def _forward(gram: np.ndarray, matches: np.ndarray, chosen: list[int], count: int) -> np.ndarray:
    """Orthogonal least squares, for `count` more regressors."""
    done = len(chosen)
    factor = np.zeros((done + count, len(gram)))
    if done:
        root = np.linalg.cholesky(gram[np.ix_(chosen, chosen)] + 1e-14 * np.diag(gram.diagonal()[chosen]))
        factor[:done] = solve_triangular(root, gram[chosen], lower=True)
        matches = matches - factor[:done].T @ solve_triangular(root, matches[chosen], lower=True)
    lengths = gram.diagonal() - (factor**2).sum(0)
    for row in factor[done:]:
        gains = np.where(lengths > 1e-8 * gram.diagonal(), (matches**2).sum(1) / np.maximum(lengths, 1e-300), 0)
        if gains[best := int(gains.argmax())] <= EXACT / 100:
            break
        row[:] = (gram[best] - factor[:, best] @ factor) / lengths[best] ** 0.5
        matches, lengths = matches - np.outer(row, matches[best]) / lengths[best] ** 0.5, lengths - row**2
        chosen = [*chosen, best]
    return np.array(chosen, int)


def _backward(
    gram: np.ndarray, matches: np.ndarray, chosen: np.ndarray, significance: float, floor: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Drops the weakest regressor while it is insignificant. Returns the rest, their coefficients and what is left."""

    def solved(own: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        root = np.linalg.cholesky(gram[np.ix_(own, own)] + 1e-14 * np.diag(gram.diagonal()[own]))
        return cho_solve((root, True), wanted) if len(own) else wanted

    inverse, coefficients = solved(chosen, np.eye(len(chosen))), solved(chosen, matches[chosen])
    kept, left = np.ones(len(chosen), bool), 1 - float((coefficients * matches[chosen]).sum())
    while kept.any():
        worth = np.where(kept, (coefficients**2).sum(1) / np.where(kept, inverse.diagonal(), 1), np.inf)
        if worth[worst := int(worth.argmin())] > max(significance * left, floor / 10):
            break
        column, left, kept[worst] = inverse[:, worst] / inverse[worst, worst], left + worth[worst], False
        coefficients = coefficients - np.outer(column, coefficients[worst])
        inverse = inverse - np.outer(column, inverse[worst])
    coefficients = solved(chosen[kept], matches[chosen[kept]])
    return chosen[kept], coefficients, 1 - float((coefficients * matches[chosen[kept]]).sum())
