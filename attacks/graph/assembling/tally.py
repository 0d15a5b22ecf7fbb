"""From one graph's counts to the graph: settle what the counts leave open, then assemble."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import LinearConstraint, milp

from attacks.graph.assembling.assembly import Assembly, Edges, Prior, is_balanced
from attacks.graph.limits import Limits
from attacks.graph.neighbourhoods.colours import Star, edge_ends
from attacks.graph.reading.convolutions import KIND

MOST_NODES = 2000
_LARGER = 0.15  # the cost of a larger multiple of the counts than is needed; few large graphs are so symmetric


@dataclass(frozen=True)
class Built:
    colours: list[int]  # each node's neighbourhood
    edges: Edges
    multiple: int


@dataclass(frozen=True)
class Tally:
    """One graph's nodes: how many are in each group of `stars`, up to a multiple and to any of `swaps`."""

    stars: list[Star]
    totals: dict[tuple[int, ...], int]
    swaps: np.ndarray | None = None
    at_least: bool = False  # the totals are only the least that there may be
    with_others: bool = False  # stars in no group may occur too

    def build(self, multiples: Iterable[int], prior: Prior, limits: Limits) -> Built | None:
        best, lowest, smallest, size = None, float("inf"), 0, sum(self.totals.values())
        for multiple in multiples:
            extra = _LARGER * size**1.5 * (multiple - smallest) if best else 0
            if extra >= lowest or not 0 < size * multiple <= MOST_NODES or (multiple > 1 and limits.expired):
                break
            if colours := self.dealt(multiple):
                done = Assembly([self.stars[one] for one in colours], prior).run(limits)
                if done.cost + extra < lowest:
                    best, lowest, smallest = (
                        Built(colours, done.edges, multiple),
                        done.cost + extra,
                        smallest or multiple,
                    )
        return best

    def has_rival(self, built: Built) -> bool | None:
        """Whether other counts are as good, or None if that isn't known. If so, random costs are least or most there."""
        costs = np.random.default_rng(0).uniform(1, 2, len(self.stars))
        others = [self.dealt(built.multiple, sign * costs) for sign in (1, -1)]
        return True if any(one not in (None, built.colours) for one in others) else None if None in others else False

    def dealt(self, multiple: int, costs: np.ndarray | None = None) -> list[int] | None:
        """Each node's star, chosen so that all the ends of edges pair up, at the least sum of the stars' `costs`.

        By default, those favour few nodes, and then the first kinds of edge.
        """
        if costs is None:
            costs = np.array([self.at_least + 1e-3 * sum(one // KIND for one in star) for star in self.stars])
        listed = sorted(range(len(self.stars)) if self.with_others else {one for own in self.totals for one in own})
        if self.swaps is not None:
            listed = np.union1d(listed, np.flatnonzero(abs(self.swaps).sum(1) > 1e-4)).astype(int).tolist()
        start = np.zeros(len(listed), int)
        start[np.searchsorted(listed, [group[0] for group in self.totals])] = list(self.totals.values())
        counts = start * multiple
        if self.swaps is not None and self.swaps.size:
            counts = self._solved(listed, counts, null_space(self.swaps[listed].T).T, costs)
        elif len(listed) > len(self.totals) or self.at_least:
            counts = self._solved(listed, counts, np.array([np.isin(listed, group) for group in self.totals]), costs)
        colours = np.repeat(listed, counts.clip(0)).tolist()
        return colours if counts.min() >= 0 and colours and is_balanced([self.stars[one] for one in colours]) else None

    def _solved(self, listed: list[int], start: np.ndarray, seen: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Counts with the same `seen` sums as `start`."""
        pairs, loops = edge_ends([self.stars[one] for one in listed])
        rows = np.concatenate([loops, pairs, seen])
        rows = np.column_stack([rows, -2 * np.eye(len(rows), len(loops))])  # a→a ends come in pairs
        wanted = np.pad(seen @ start, (len(rows) - len(seen), 0))
        costs = np.pad(costs[listed], (0, len(loops)))
        near = LinearConstraint(rows, wanted - 1e-3, wanted + 1e-3 + self.at_least * MOST_NODES * wanted)
        found = milp(costs, constraints=near, integrality=1, options={"time_limit": 0.5}).x
        return np.zeros(len(listed), int) if found is None else found[: len(listed)].round().astype(int)
