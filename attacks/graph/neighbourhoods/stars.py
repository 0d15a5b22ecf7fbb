"""The search for one-hop neighbourhoods whose rows explain the second convolution's gradient.

Listing every star is out of reach once there are hundreds of candidate nodes. So stars climb, one member at a time,
towards the part of the span that no star explains yet, and each star found suggests where to start its neighbours'.
"""

import itertools
import math
from collections import Counter, defaultdict
from functools import cache

import numpy as np
import torch

from attacks.graph.limits import Limits
from attacks.graph.neighbourhoods.colours import Level, Star, closed, padded
from attacks.graph.reading.spans import Pursuit, Span

_CLIMBERS = 28
_OPTIONS = 40  # replacements that are tried for one member
_SWEEPS = 5
_SKETCH = 24  # random directions that stand in for a subspace during a climb
_COMPLETIONS = 20_000
_CHUNK = 1024
_MOST_EQUALS = 200  # for each star


class StarSearch:
    """`degrees` holds each node's, or is None if the features don't give them. `found` grows as it runs."""

    def __init__(self, level: Level, degrees: np.ndarray | None, span: Span, limits: Limits) -> None:
        self.level, self._degrees, self._span, self._limits = level, degrees, span, limits
        self._random, self._pursuit = np.random.default_rng(0), Pursuit(span)
        self._count = len(level.nodes)
        self._x = level.nodes[:, level.nodes.any(0)]
        self._keys = self._x.numpy().astype(np.int64) @ self._random.integers(2**40, size=self._x.shape[1])
        self._by_key = np.argsort(self._keys)
        self._nearest = np.full((self._count, _OPTIONS * 3 // 4), -1)
        self._splits = cache(self._splits_of)
        self.found: dict[Star, None] = {}
        self._guessed: dict[Star, None] = {}

    def run(self, patience: int, *, thorough: bool = False) -> None:
        """Until the span is explained by stars that fit together, or `patience` rounds in a row find none.

        `thorough` keeps every guess, and looks on for stars even if the span is explained.
        """
        idle, tried, forgets = 0, set[Star](), not (thorough or self._span.noise)
        while idle < patience and len(self._guessed) <= self._span.rank + patience:
            if not (thorough or self._pursuit.missing.rank) and self._explains(self.stars):
                return
            starts = self._starts(_CLIMBERS * min(1 + idle, 3))
            stars = self._completions() if (thorough or idle % 2 or not self._pursuit.missing.rank) else []
            starts = sorted(starts + stars[:_CLIMBERS], key=len)
            for _, alike in itertools.groupby(starts, lambda star: (len(star) > 6) + (len(star) > 14)):
                stars += self._climb(padded(self._affordable(list(alike))))
            stars, thorough = [star for star in dict.fromkeys(stars) if star not in self.found], False
            passes, gains = self._pursuit.judge(self._rows(stars)) if stars else (np.zeros(0), np.zeros(0))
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
        self._guessed |= dict.fromkeys(self._completions(plain=True)[:_CLIMBERS])

    def _forget_guesses(self) -> None:
        self._guessed.clear()
        self._pursuit = Pursuit(self._span)
        self._pursuit.add(self._rows(list(self.found)))

    def _explains(self, stars: list[Star]) -> bool:
        pursuit = Pursuit(self._span)
        if stars:
            pursuit.add(self._rows(stars))
        return not pursuit.missing.rank

    def _rows(self, stars: list[Star]) -> np.ndarray:
        return self.level.rows_of(padded(stars)).double().numpy()

    def _accept(self, stars: list[Star], into: dict[Star, None]) -> None:
        """With their equals: where members are weighted alike, they can trade features and leave the row as it is."""
        self._pursuit.add(rows := self._rows(stars))
        front = dict(zip(stars, range(len(stars)), strict=True))
        most = len(into) + _MOST_EQUALS * len(stars)
        while front and len(into) < most:
            into.update(dict.fromkeys(front))
            trials: dict[Star, int] = {}
            for star, source in front.items():
                self._limits.check()
                if len(trials) < most:
                    trials |= {other: source for other in self._trades(star) if other not in into}
            listed = list(trials)
            if not listed:
                break
            wanted = rows[[trials[star] for star in listed]]
            same = np.linalg.norm(self._rows(listed) - wanted, axis=1) <= 3e-6 * np.linalg.norm(wanted, axis=1)
            front = {star: trials[star] for star in itertools.compress(listed, same)}

    def _trades(self, star: Star) -> list[Star]:
        found = []
        for one, other in itertools.combinations(range(len(star)), 2):
            for pair in self._splits(star[one], star[other]):
                members = list(star)
                members[one], members[other] = pair
                if self._degrees is None or self._degrees[members[0]] == len(star) - 1:
                    found.append((members[0], *sorted(members[1:])))
        return found

    def _splits_of(self, one: int, other: int) -> list[tuple[int, int]]:
        """The other pairs of nodes with the same sum of features."""
        wanted = self._keys[one] + self._keys[other] - self._keys
        partners = self._by_key[np.searchsorted(self._keys, wanted, sorter=self._by_key) % self._count]
        firsts = np.flatnonzero(self._keys[partners] == wanted)
        return [pair for pair in zip(firsts.tolist(), partners[firsts].tolist(), strict=True) if pair[0] != one]

    def _edges(self) -> tuple[dict[int, list[int]], list[tuple[int, int]]]:
        """The centres that list each node; and the (node, centre) pairs for which no star of the node answers."""
        edges = {(star[0], other) for star in self.found | self._guessed for other in star[1:]}
        listers = defaultdict(list)
        for one, other in edges:
            listers[other].append(one)
        return listers, [(other, one) for one, other in edges if (other, one) not in edges]

    def _completions(self, *, plain: bool = False) -> list[Star]:
        """The best of the stars whose neighbours list their centre, or lack a star themselves."""
        listers, unanswered = self._edges()
        lacking, stars = {node for node, _ in unanswered}, list[Star]()
        share = _COMPLETIONS // max(len(listers), 1) + 1
        for centre, own in listers.items():
            degree = len(own) if self._degrees is None else self._degrees[centre]
            pools = [sorted({*own, centre} | lacking), sorted({*own, centre})]
            if pool := next((one for one in pools if math.comb(len(one) + degree - 1, degree) <= 3 * share), None):
                stars += [(centre, *others) for others in itertools.combinations_with_replacement(pool, degree)]
        if not (stars := [star for star in stars if star not in self.found and star not in self._guessed]):
            return []
        lens = self._lens()[:, : _SKETCH if plain else None]
        return [stars[number] for number in np.argsort(-self._gains(padded(stars), lens))[: 4 * _CLIMBERS]]

    def _starts(self, count: int) -> list[Star]:
        """Stars around nodes that others list as a neighbour, first those that no star of theirs answers."""
        random, stars, (listers, unanswered) = self._random, self.found | self._guessed, self._edges()
        self._known = known = np.array(sorted({star[0] for star in stars} | set(listers)) or range(self._count))
        starts, unseen = [], np.setdiff1d(np.arange(self._count), known) if len(known) < self._count else known
        for number, draw in enumerate(random.integers(2**30, size=count).tolist()):
            if unanswered and number % 2:
                centre, *first = unanswered[draw % len(unanswered)]
            else:
                centre, first = int(known[draw % len(known)] if number % 4 else unseen[draw % len(unseen)]), []
            listed = random.permutation([one for one in listers.get(centre, ()) if one not in first]).tolist()
            degree = len(first + listed) + 1 + draw % 3 if self._degrees is None else self._degrees[centre]
            fill = known[random.integers(len(known), size=degree)].tolist()
            members = first + listed + ([-1] * degree if self._degrees is None and (first or listed) else fill)
            starts.append((centre, *members[:degree]))
        return starts

    def _affordable(self, stars: list[Star]) -> list[Star]:
        """A climb's cost grows with the square of the degree, so few start from each large centre."""
        taken: Counter[int] = Counter()
        kept = []
        for number in self._random.permutation(len(stars)):
            if taken[stars[number][0]] < 150:
                taken[stars[number][0]] += len(stars[number]) ** 2 * (len(stars[number]) > 6)
                kept.append(stars[number])
        return kept

    def _climb(self, stars: np.ndarray) -> list[Star]:
        lens = self._lens()
        moving = np.arange(len(stars))
        for _ in range(_SWEEPS):
            before = stars[moving]
            for slot in (*range(stars.shape[1] - 1, 0, -1), 0):
                own = moving if self._degrees is None else moving[stars[moving, slot] >= 0]
                if len(own):
                    stars[own, slot] = self._best(stars[own], slot, lens)
            if not len(moving := moving[(stars[moving] != before).any(1)]):
                break
        return [(centre, *sorted(one for one in others if one >= 0)) for centre, *others in stars.tolist()]

    def _lens(self) -> torch.Tensor:
        """Directions outside the span, and then in its missing part."""
        missing, known = self._pursuit.missing.basis, self._pursuit.known
        outside = self._random.normal(size=(len(known), _SKETCH))
        outside -= known @ (known.T @ outside) + missing @ (missing.T @ outside)
        if missing.shape[1] > _SKETCH:
            missing = missing @ self._random.normal(size=(missing.shape[1], _SKETCH))
        return torch.from_numpy(np.column_stack([outside, missing])).float()

    def _best(self, stars: np.ndarray, slot: int, lens: torch.Tensor) -> np.ndarray:
        options = self._options(stars[:, slot])
        allowed = options >= 0
        if self._degrees is None:
            allowed |= slot > 0
        else:
            allowed &= self._degrees[options] > 0 if slot else self._degrees[options] == self._degrees[stars[:, :1]]
        allowed[:, 0] = True
        trials = stars[allowed.nonzero()[0]]
        trials[:, slot] = options[allowed]
        scores = np.full(options.shape, -1.0)
        scores[allowed] = self._gains(trials, lens)
        scores[:, 0] *= 1.0001
        return options[np.arange(len(stars)), scores.argmax(1)]

    def _gains(self, stars: np.ndarray, lens: torch.Tensor) -> np.ndarray:
        gains = []
        for start in range(0, len(stars), _CHUNK):
            self._limits.check()
            seen = (self.level.rows_of(stars[start : start + _CHUNK]) @ lens).square_()
            inside = seen[:, _SKETCH:].sum(1) if lens.shape[1] > _SKETCH else 1.0
            gains.append(inside / (seen[:, :_SKETCH].sum(1) + 1e-9))
        return torch.cat(gains).numpy()

    def _options(self, current: np.ndarray) -> np.ndarray:
        """For each member: itself, no node at all, and either every node or the most alike and some known ones."""
        if self._count <= 1.5 * _OPTIONS:
            others = np.broadcast_to(np.arange(self._count), (len(current), self._count))
        else:
            if len(new := np.unique(current[self._nearest[current, 0] < 0])):
                shared = self._x[new] @ self._x.T + torch.from_numpy(self._random.random((len(new), self._count))) / 2
                self._nearest[new] = shared.topk(self._nearest.shape[1]).indices.numpy()
            drawn = self._random.choice(self._known, (len(current), _OPTIONS // 4))
            others = np.column_stack([self._nearest[current], drawn])
        return np.column_stack([current, np.full(len(current), -1), others])
