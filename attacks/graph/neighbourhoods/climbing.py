"""Local search over stars, for any score.

Listing every star is out of reach once there are hundreds of candidate nodes. So stars climb, one member at a time,
and each star found suggests where to start its neighbours'.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import cache

import numpy as np
import torch
from torch import Tensor

from attacks.graph.limits import Limits
from attacks.graph.neighbourhoods.colours import Arc, Level, Star, padded, reverse
from attacks.graph.reading.convolutions import KIND

Score = Callable[[np.ndarray], Tensor]  # of padded stars. It is never negative.
CLIMBERS = 28
_OPTIONS = 40  # replacements that are tried for one member
_SWEEPS = 5
_COMPLETIONS = 20_000
_CHUNK = 1024
_MOST_EQUALS = 200  # for each star


class Climber:
    """Over stars of `level`'s nodes. `degrees` holds each node's, or is None if the features don't give them."""

    def __init__(self, level: Level, degrees: np.ndarray | None, limits: Limits) -> None:
        self.level, self._degrees, self.limits = level, degrees, limits
        self.random, self._count = np.random.default_rng(0), len(level.nodes)
        bits = level.network.schema.unstandardised(level.nodes)
        self._x = bits[:, bits.any(0)]
        self._keys = self._x.numpy().astype(np.int64) @ self.random.integers(2**40, size=self._x.shape[1])
        self._by_key = np.argsort(self._keys)
        self._nearest = np.full((self._count, _OPTIONS * 3 // 4), -1)
        self._splits = cache(self._splits_of)
        self._kinds = KIND * np.arange(len(level.network.edge_kinds))
        self._known = np.arange(self._count)

    def starts(self, stars: Collection[Star], count: int) -> list[Star]:
        """Stars around nodes that `stars` list as a neighbour, first those that no star of theirs answers."""
        random, (listers, unanswered) = self.random, _arcs(stars)
        self._known = known = np.array(sorted({star[0] for star in stars} | set(listers)) or range(self._count))
        starts, unseen = [], np.setdiff1d(np.arange(self._count), known) if len(known) < self._count else known
        widest = max(map(len, listers.values()), default=0) + 4 if self._degrees is None else self._degrees.max()
        fills = (random.choice(known, (count, widest)) + random.choice(self._kinds, (count, widest))).tolist()
        for number, (draw, fill) in enumerate(zip(random.integers(2**30, size=count).tolist(), fills, strict=True)):
            if unanswered and number % 2:
                centre, *first = unanswered[draw % len(unanswered)]
            else:
                centre, first = int(known[draw % len(known)] if number % 4 else unseen[draw % len(unseen)]), []
            random.shuffle(listed := [one for one in listers.get(centre, ()) if one not in first])
            degree = len(first + listed) + 1 + draw % 3 if self._degrees is None else self._degrees[centre]
            members = first + listed + ([-1] * degree if self._degrees is None and (first or listed) else fill)
            starts.append((centre, *members[:degree]))
        return starts

    def completions(self, stars: Collection[Star]) -> list[Star]:
        """Other stars, whose neighbours list their centre or lack a star themselves."""
        listers, unanswered = _arcs(stars)
        lacking, found = {node + kind for node, _ in unanswered for kind in self._kinds.tolist()}, list[Star]()
        share = _COMPLETIONS // max(len(listers), 1) + 1
        for centre, own in listers.items():
            degree = len(own) if self._degrees is None else self._degrees[centre]
            near = {*own, *(centre + self._kinds).tolist()}
            pools = [sorted(near | lacking), sorted(near)]
            if pool := next((one for one in pools if math.comb(len(one) + degree - 1, degree) <= 3 * share), None):
                found += [(centre, *others) for others in itertools.combinations_with_replacement(pool, degree)]
        return [star for star in found if star not in stars]

    def best(self, stars: list[Star], score: Score, count: int) -> list[Star]:
        return [stars[number] for number in np.argsort(-self._scores(padded(stars), score))[:count]] if stars else []

    def climb(self, starts: list[Star], score: Score, enough: float = math.inf) -> list[Star]:
        """Where each start ends: at a score of `enough`, or where no change of one member raises it."""
        ends: list[Star] = []
        for _, alike in itertools.groupby(sorted(starts, key=len), lambda star: (len(star) > 6) + (len(star) > 14)):
            ends += self._climb(padded(self._affordable(list(alike))), score, enough)
        return list(dict.fromkeys(ends))

    def rows(self, stars: list[Star]) -> np.ndarray:
        return self.level.rows_of(padded(stars)).double().numpy()

    def with_equals(self, stars: list[Star], known: Collection[Star] = ()) -> list[Star]:
        """Where members are weighted alike, they can trade features and leave the row as it is."""
        rows, front, found = self.rows(stars), dict(zip(stars, range(len(stars)), strict=True)), dict[Star, None]()
        most = _MOST_EQUALS * len(stars)
        while front and len(found) < most:
            found.update(dict.fromkeys(front))
            trials: dict[Star, int] = {}
            for star, source in front.items():
                self.limits.check()
                if len(trials) < most + len(known):
                    trials |= {one: source for one in self.trades(star) if one not in found and one not in known}
            if not (listed := list(trials)):
                break
            wanted = rows[[trials[star] for star in listed]]
            same = np.linalg.norm(self.rows(listed) - wanted, axis=1) <= 3e-6 * np.linalg.norm(wanted, axis=1)
            front = {star: trials[star] for star in itertools.compress(listed, same)}
        return list(found)

    def trades(self, star: Star) -> list[Star]:
        """Stars with the same sum of features, or with other kinds of edge. No climb takes these steps."""
        found, nodes = [], [one % KIND for one in star]
        for one, other in itertools.combinations(range(len(star)), 2):
            for first, second in self._splits(nodes[one], nodes[other]):
                members = list(star)
                members[one] += first - nodes[one]
                members[other] += second - nodes[other]
                if self._degrees is None or self._degrees[members[0]] == len(star) - 1:
                    found.append(members)
        for kind in self._kinds.tolist() if len(self._kinds) > 1 else ():  # attention can be blind to kinds
            found += [[*star[:slot], nodes[slot] + kind, *star[slot + 1 :]] for slot in range(1, len(star))]
            found.append([star[0], *(node + kind for node in nodes[1:])])
        return [(centre, *sorted(others)) for centre, *others in found]

    def _splits_of(self, one: int, other: int) -> list[tuple[int, int]]:
        """The other pairs of nodes with the same sum of features."""
        wanted = self._keys[one] + self._keys[other] - self._keys
        partners = self._by_key[np.searchsorted(self._keys, wanted, sorter=self._by_key) % self._count]
        firsts = np.flatnonzero(self._keys[partners] == wanted)
        return [pair for pair in zip(firsts.tolist(), partners[firsts].tolist(), strict=True) if pair[0] != one]

    def _affordable(self, stars: list[Star]) -> list[Star]:
        """A climb's cost grows with the square of the degree, so few start from each large centre."""
        taken: Counter[int] = Counter()
        kept = []
        for number in self.random.permutation(len(stars)):
            if taken[stars[number][0]] < 150:
                taken[stars[number][0]] += len(stars[number]) ** 2 * (len(stars[number]) > 6)
                kept.append(stars[number])
        return kept

    def _climb(self, stars: np.ndarray, score: Score, enough: float) -> list[Star]:
        """A star rests once each of its slots was tried since it last moved, or when it meets another's path."""
        width = stars.shape[1]
        rested, paths = np.zeros(len(stars), int), dict[Star, int]()
        for slot in (*range(width - 1, 0, -1), 0) * _SWEEPS:
            rested += 1
            if len(own := np.flatnonzero((rested <= width) & ((stars[:, slot] >= 0) | (self._degrees is None)))):
                chosen, scores = self._best(stars[own], slot, score)
                moved = own[chosen != stars[own, slot]]
                stars[own, slot], rested[moved] = chosen, 1
                rested[own[scores > enough]] = width
                for number, (centre, *others) in zip(moved.tolist(), stars[moved].tolist(), strict=True):
                    if paths.setdefault((centre, *sorted(others)), number) != number:
                        rested[number] = width
        return [(centre, *sorted(one for one in others if one >= 0)) for centre, *others in stars.tolist()]

    def _best(self, stars: np.ndarray, slot: int, score: Score) -> tuple[np.ndarray, np.ndarray]:
        options = self._options(stars[:, slot], slot)
        allowed = options >= 0
        if self._degrees is None:
            allowed |= slot > 0
        else:
            degrees = self._degrees[options.clip(0) % KIND]
            allowed &= degrees > 0 if slot else degrees == self._degrees[stars[:, :1]]
        allowed &= options != options[:, :1]
        allowed[:, 0] = True
        trials = stars[allowed.nonzero()[0]]
        trials[:, slot] = options[allowed]
        scores = np.full(options.shape, -1.0)
        scores[allowed] = self._scores(trials, score)
        scores[:, 0] *= 1.0001
        return options[np.arange(len(stars)), scores.argmax(1)], scores.max(1)

    def _scores(self, stars: np.ndarray, score: Score) -> np.ndarray:
        scores = []
        for start in range(0, len(stars), _CHUNK):
            self.limits.check()
            scores.append(score(stars[start : start + _CHUNK]))
        return torch.cat(scores).numpy()

    def _options(self, members: np.ndarray, slot: int) -> np.ndarray:
        """For each member: itself, no node at all, either every node or the most alike and some known ones, and
        itself across each other kind of edge."""
        kinds, current = np.divmod(members.clip(0), KIND)
        if self._count <= 1.5 * _OPTIONS:
            others = np.broadcast_to(np.arange(self._count), (len(current), self._count))
        else:
            if len(new := np.unique(current[self._nearest[current, 0] < 0])):
                ties = torch.from_numpy(self.random.random(self._count, np.float32)) / 2
                shared = torch.addmm(ties, self._x[new], self._x.T)
                self._nearest[new] = shared.topk(self._nearest.shape[1], sorted=False).indices.numpy()
            drawn = self._known[self.random.integers(len(self._known), size=(len(current), _OPTIONS // 4))]
            others = np.column_stack([self._nearest[current], drawn])
        across = current[:, None] + self._kinds[: len(self._kinds) * (slot > 0 and len(self._kinds) > 1)]
        return np.column_stack([members, np.full(len(current), -1), others + KIND * kinds[:, None], across])


def _arcs(stars: Collection[Star]) -> tuple[dict[int, list[int]], list[Arc]]:
    """The centres that list each node; and the (node, centre) pairs for which no star of the node answers."""
    arcs = {(star[0], other) for star in stars for other in star[1:]}
    answers = list(itertools.starmap(reverse, arcs))
    listers = defaultdict(list)
    for node, centre in answers:
        listers[node].append(centre)
    return listers, [arc for arc in answers if arc not in arcs]
