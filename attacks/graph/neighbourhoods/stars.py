"""The search for one-hop neighbourhoods whose rows lie in the span of the second convolution's gradient.

Stars climb towards the part of the span that no star explains yet.
"""

import itertools

import numpy as np
import torch
from torch import Tensor

from attacks.graph.neighbourhoods.climbing import CLIMBERS, Climber, Score
from attacks.graph.neighbourhoods.colours import Star, closed, padded
from attacks.graph.neighbourhoods.screening import Screen
from attacks.graph.reading.spans import Pursuit, Span

_SPARE_UNITS = 56  # that a quick look takes, beyond the span's dimensions
_SKETCH = 24  # random directions that stand in for a subspace during a climb
_INSIDE = 1e5  # a gain that only a row in the span has


class StarSearch:
    """`found` grows as it runs. `tolerance` is as for a `Pursuit`."""

    def __init__(self, climber: Climber, span: Span, tolerance: float = 0.0) -> None:
        self.climber, self._span, self._pursuit = climber, span, Pursuit(span, tolerance)
        self._screen = Screen(climber.level, padded(climber.starts([], 48)))
        self._is_quick = False
        self.found: dict[Star, None] = {}
        self._guessed: dict[Star, None] = {}

    def run(self, patience: int, *, thorough: bool = False) -> None:
        """Until the span is explained by stars that fit together, or `patience` rounds in a row find none.

        `thorough` keeps every guess, and looks on for stars even if the span is explained.
        """
        idle, tried, forgets, climber = (
            0,
            set[Star](),
            not (thorough or self._span.noise or self._pursuit.tolerance),
            self.climber,
        )
        while idle < patience and len(self._guessed) <= (self._span.rank + patience) * (10 if forgets else 1):
            if not (thorough or self._pursuit.missing.rank) and self._explains(self.stars):
                return
            self._is_quick = forgets and idle < 3
            starts = climber.starts(self.found | self._guessed, CLIMBERS * min(1 + idle, 3))
            stars = self._completions() if (thorough or idle % 2 or not self._pursuit.missing.rank) else []
            stars += climber.climb(starts + stars[:CLIMBERS], self._score(), _INSIDE)
            stars, thorough = [star for star in dict.fromkeys(stars) if star not in self.found], False
            passes, gains = self._pursuit.judge(climber.rows(stars)) if stars else (np.zeros(0), np.zeros(0))
            new = [star for star in itertools.compress(stars, passes) if star not in self._guessed]
            idle = 0 if new else idle + 1
            if new:
                self.found |= self._guessed
                self._guessed.clear()
                self._accept(new, self.found)
            elif self._pursuit.missing.rank and (fresh := [n for n in np.argsort(-gains) if stars[n] not in tried]):
                # A singular adjacency matrix, or noise, hides part of the span. A true star would restore it.
                if idle % 3 == 0 and forgets and self.found:
                    self._forget_guesses()
                tried.add(stars[fresh[0]])
                self._accept([stars[fresh[0]]], self._guessed)

    @property
    def stars(self) -> list[Star]:
        return closed(self.found | self._guessed)

    def widen(self) -> None:
        """Guess the nearest misses too. Noise hides them from the span long before it hides them from the fit."""
        self._guessed |= dict.fromkeys(self._completions(plain=True)[:CLIMBERS])

    def _forget_guesses(self) -> None:
        self._guessed.clear()
        self._pursuit = Pursuit(self._span)
        self._pursuit.add(self.climber.rows(list(self.found)))

    def _explains(self, stars: list[Star]) -> bool:
        pursuit = Pursuit(self._span)
        if stars:
            pursuit.add(self.climber.rows(stars))
        return not pursuit.missing.rank

    def _accept(self, stars: list[Star], into: dict[Star, None]) -> None:
        self._pursuit.add(self.climber.rows(stars))
        into.update(dict.fromkeys(self.climber.with_equals(stars, into)))

    def _completions(self, *, plain: bool = False) -> list[Star]:
        stars = self.climber.completions(self.found | self._guessed)
        return self.climber.best(stars, self._score(plain=plain), 4 * CLIMBERS)

    def _score(self, *, plain: bool = False) -> Score:
        """A row's length in the missing part of the span, or 1 if `plain`, over its length outside the span."""
        missing, known, random = self._pursuit.missing.basis, self._pursuit.known, self.climber.random
        dimensions = known.shape[1] + missing.shape[1]
        units, rows_of = self._screen.narrowed(dimensions + _SPARE_UNITS if self._is_quick else len(known))
        both = np.column_stack([known, missing])
        both = both if isinstance(units, slice) else np.linalg.qr(both[units])[0]
        outside, missing = random.normal(size=(len(both), _SKETCH)), both[:, known.shape[1] :]
        outside -= both @ (both.T @ outside)
        if missing.shape[1] > _SKETCH:
            missing = missing @ random.normal(size=(missing.shape[1], _SKETCH))
        lens = torch.from_numpy(outside if plain else np.column_stack([outside, missing])).float()
        sides = torch.eye(2)[(torch.arange(lens.shape[1]) >= _SKETCH).long()]

        def score(stars: np.ndarray) -> Tensor:
            beyond, within = ((rows_of(stars) @ lens).square_() @ sides).T
            return (within if lens.shape[1] > _SKETCH else 1.0) / (beyond + 1e-9)

        return score
