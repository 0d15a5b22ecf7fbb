"""Joining counted neighbourhoods into a graph."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import networkx as nx

from attacks.graph.limits import Limits
from attacks.graph.neighbourhoods.colours import Star, reverse
from attacks.graph.reading.convolutions import KIND

Edges = list[tuple[int, int]]  # the second end also holds the edge's kind, as in a star
_STEPS = (400, 400, 800, 800, 1600, 1600, 3200, 6400)  # for each start of the search, beyond one step for each edge


@dataclass(frozen=True)
class Prior:
    """Which of the graphs with the same gradient to prefer: the one with the least total cost.

    Each ring costs `rings[size]`, or `other_rings`. Each connected part after the first costs `part`.
    """

    rings: Mapping[int, float] = field(default_factory=dict)
    other_rings: float = 0.0
    part: float = 4.0


def is_balanced(stars: list[Star]) -> bool:
    """As many ends of edges go from a to b as from b to a, and no node needs more neighbours than there are."""
    ends, sizes = Counter((star[0], other) for star in stars for other in star[1:]), Counter(star[0] for star in stars)
    needs = (Counter(one % KIND for one in star) for star in set(stars))
    enough = all(count <= sizes[node] for own in needs for node, count in own.items())
    return enough and all(n == ends[reverse(a, b)] and (a != b % KIND or n % 2 == 0) for (a, b), n in ends.items())


class Assembly:
    """Branch and bound over the ways to give node i the neighbours that `stars[i]` lists."""

    def __init__(self, stars: list[Star], prior: Prior) -> None:
        self._stars, self._prior, self._random = stars, prior, random.Random(0)
        self._of_kind = defaultdict(list)
        for node, star in enumerate(stars):
            self._of_kind[star[0]].append(node)
        self.cost, self.edges = float("inf"), Edges()
        self._parts = self._least_parts()

    def run(self, limits: Limits) -> "Assembly":
        """A wrong early choice is slow to undo, so the search starts again a few times from another node."""
        for steps in _STEPS:
            self._needs = [Counter(star[1:]) for star in self._stars]
            self._near: list[dict[int, int]] = [{} for _ in self._stars]  # with each edge's kind × KIND
            self._order: dict[int, None] = {}
            stack = [self._choices(0.0, self._parts)]
            for _ in range(steps + 3 * sum(map(len, self._stars))):
                if not stack or self.cost == 0 or (limits.expired and self.cost < float("inf")):
                    return self
                if (state := next(stack[-1], None)) is None:
                    stack.pop()
                else:
                    stack.append(self._choices(*state))
            if limits.expired:
                break
        return self

    def _least_parts(self) -> int:
        kinds = nx.Graph((star[0], other % KIND) for star in self._stars for other in star)
        parts = 0
        for part in nx.connected_components(kinds):
            own = [star for star in self._stars if star[0] in part]
            parts += max(1, len(own) - sum(len(star) - 1 for star in own) // 2)
        return parts

    def _choices(self, cost: float, free: int) -> Iterator[tuple[float, int]]:
        """Makes each next move in turn, yields the state after it, and takes it back. `free` parts are unavoidable."""
        needs, near, order = self._needs, self._near, self._order
        node = next((one for one in order if len(near[one]) < len(self._stars[one]) - 1), None)
        if node is None:
            if left := [one for one in range(len(self._stars)) if one not in order]:
                order[self._random.choice(left)] = None
                if (total := cost + self._prior.part * (free <= 0)) < self.cost - 1e-9:
                    yield total, free - 1
                order.popitem()
            elif cost < self.cost:
                self.cost, self.edges = cost, [(a, b + own[b]) for a, own in enumerate(near) for b in own if a < b]
            return
        wanted, answer = reverse(self._stars[node][0], next(one for one, count in needs[node].items() if count))
        options, fresh, edge = [], set(), answer - answer % KIND
        for other in self._of_kind[wanted]:
            if other != node and needs[other][answer] and other not in near[node]:
                if other in order:
                    options.append((self._ring(node, other), -1.0, other))
                elif self._stars[other] not in fresh:
                    fresh.add(self._stars[other])
                    options.append((0.25, self._random.random(), other))
        for price, rank, other in sorted(options):
            if (total := cost + (price if rank < 0 else 0)) < self.cost - 1e-9:
                order[other] = None
                self._join(node, other, edge, 1)
                yield total, free
                self._join(node, other, edge, -1)
                if rank >= 0:
                    order.popitem()

    def _join(self, one: int, other: int, edge: int, sign: int) -> None:
        for a, b in ((one, other), (other, one)):
            self._needs[a][self._stars[b][0] + edge] -= sign
            if sign > 0:
                self._near[a][b] = edge
            else:
                del self._near[a][b]

    def _ring(self, one: int, other: int) -> float:
        seen = front = {one}
        for size in range(2, max(self._prior.rings, default=0) + 1):
            front = {far for node in front for far in self._near[node]} - seen
            if other in front:
                return self._prior.rings.get(size, self._prior.other_rings)
            seen = seen | front
        return self._prior.other_rings
