"""Joining counted neighbourhoods into a graph, and finding another graph with the same ones."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import networkx as nx

from attacks.graph.colours import Star
from attacks.graph.limits import Limits

Edges = list[tuple[int, int]]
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
    enough = all(star.count(other) <= sizes[other] for star in set(stars) for other in star[1:])
    return enough and all(count == ends[b, a] and (a != b or count % 2 == 0) for (a, b), count in ends.items())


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
            self._near: list[set[int]] = [set() for _ in self._stars]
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
        kinds = nx.Graph((star[0], other) for star in self._stars for other in star)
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
                self.cost, self.edges = cost, [(a, b) for a, own in enumerate(near) for b in own if a < b]
            return
        kind, wanted = self._stars[node][0], next(one for one, count in needs[node].items() if count)
        options, fresh = [], set()
        for other in self._of_kind[wanted]:
            if other != node and needs[other][kind] and other not in near[node]:
                if other in order:
                    options.append((self._ring(node, other), -1.0, other))
                elif self._stars[other] not in fresh:
                    fresh.add(self._stars[other])
                    options.append((0.25, self._random.random(), other))
        for price, rank, other in sorted(options):
            if (total := cost + (price if rank < 0 else 0)) < self.cost - 1e-9:
                order[other] = None
                self._join(node, other, 1)
                yield total, free
                self._join(node, other, -1)
                if rank >= 0:
                    order.popitem()

    def _join(self, one: int, other: int, sign: int) -> None:
        for a, b in ((one, other), (other, one)):
            self._needs[a][self._stars[b][0]] -= sign
            self._near[a] ^= {b}

    def _ring(self, one: int, other: int) -> float:
        seen = front = {one}
        for size in range(2, max(self._prior.rings, default=0) + 1):
            front = {far for node in front for far in self._near[node]} - seen
            if other in front:
                return self._prior.rings.get(size, self._prior.other_rings)
            seen = seen | front
        return self._prior.other_rings


def labelled(labels: list[int], edges: Edges) -> nx.Graph:
    graph = nx.Graph()
    graph.add_nodes_from((node, {"label": label}) for node, label in enumerate(labels))
    graph.add_edges_from(edges)
    return graph


def isomorphic(one: nx.Graph, other: nx.Graph) -> bool:
    """Nodes are first told apart by what lies at each distance from them, which keeps the matching from stalling."""
    names: dict[object, int] = {}
    for graph in (one, other):
        labels = dict(graph.nodes(data="label"))
        for node, distances in nx.all_pairs_shortest_path_length(graph):
            view = tuple(sorted((far, labels[seen], len(graph[seen])) for seen, far in distances.items()))
            graph.nodes[node]["view"] = names.setdefault(view, len(names))
    return len(one) == len(other) and (not len(one) or nx.vf2pp_is_isomorphic(one, other, node_label="view"))


def rewired(stars: list[Star], labels: list[int], edges: Edges, limits: Limits) -> Edges | None:
    """Other edges that leave every neighbourhood as it is and give another graph, if there are any.

    Any two such graphs are linked by swaps of a-b, c-d for a-d, c-b, with a like c and b like d. So if no single swap
    changes the graph, none of them differs from it.
    """
    graph, alike = labelled(labels, edges), defaultdict(list)
    for a, b in edges + [edge[::-1] for edge in edges]:
        if stars[a][0] <= stars[b][0]:
            alike[stars[a][0], stars[b][0]].append((a, b))
    for (a, b), (c, d) in itertools.chain(*(itertools.combinations(own, 2) for own in alike.values())):
        if len({a, b, c, d}) == 4 and not graph.has_edge(a, d) and not graph.has_edge(c, b):
            if any(set(graph[p]) - {q} == set(graph[r]) - {s} for p, q, r, s in ((a, b, c, d), (b, a, d, c))):
                continue  # it only swaps two names
            limits.check()
            other = [edge for edge in edges if set(edge) not in ({a, b}, {c, d})] + [(a, d), (c, b)]
            if not isomorphic(graph, labelled(labels, other)):
                return other
    return None
