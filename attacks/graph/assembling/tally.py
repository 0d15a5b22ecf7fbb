"""From one graph's counts to the graph: settle what the counts leave open, then assemble."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import LinearConstraint, milp

from attacks.graph.assembling.assembly import Assembly, Edges, Prior, is_balanced
from attacks.graph.limits import Limits
from attacks.graph.neighbourhoods.colours import Star, edge_ends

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
    oddness: np.ndarray | float = 0.0  # of each star's kinds of edge, well below 1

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

    def reduced(self) -> "Tally":
        """With the fewest nodes that have the same shares, up to `swaps`. The fit may have ended on larger ones."""
        if self.swaps is None or not self.swaps.size:
            return self
        listed, start = self._listed()
        seen, pairs = self._seen(listed), edge_ends([self.stars[one] for one in listed])[0]
        whole = seen @ start / np.linalg.norm(seen @ start)
        rows = np.vstack([pairs, seen - np.outer(whole, whole @ seen)])
        rules = [LinearConstraint(rows, -1e-3, 1e-3), LinearConstraint(np.ones(len(listed)), 1, start.sum())]
        found = milp(np.ones(len(listed)), constraints=rules, integrality=1, options={"time_limit": 0.5}).x
        if found is None:
            return self
        return replace(
            self, totals={(one,): round(count) for one, count in zip(listed, found, strict=True) if count > 0.5}
        )

    def has_rival(self, built: Built) -> bool | None:
        """Whether other counts are as good, or None if that isn't known. Random costs tell any two apart."""
        listed = self._listed()[0]
        pairs = edge_ends([self.stars[one] for one in listed])[0]
        if np.linalg.matrix_rank(np.vstack([pairs, self._seen(listed)]), 1e-3) == len(listed):
            return False
        costs = np.random.default_rng(0).uniform(1, 2, len(self.stars))
        others = [self.dealt(built.multiple, sign * costs) for sign in (1, -1)]
        return True if any(one not in (None, built.colours) for one in others) else None if None in others else False

    def dealt(self, multiple: int, costs: np.ndarray | None = None) -> list[int] | None:
        """Each node's star, chosen so that all the ends of edges pair up, at the least sum of the stars' `costs`.

        By default, those favour few nodes, and then the likeliest kinds of edge.
        """
        costs = np.zeros(len(self.stars)) + self.at_least + self.oddness if costs is None else costs
        listed, start = self._listed()
        counts = start * multiple
        if (self.swaps is not None and self.swaps.size) or len(listed) > len(self.totals) or self.at_least:
            counts = self._solved(listed, counts, self._seen(listed), costs)
        colours = np.repeat(listed, counts.clip(0)).tolist()
        return colours if counts.min() >= 0 and colours and is_balanced([self.stars[one] for one in colours]) else None

    def _listed(self) -> tuple[list[int], np.ndarray]:
        """The stars that may occur, and counts for them that have the totals."""
        listed = sorted(range(len(self.stars)) if self.with_others else {one for own in self.totals for one in own})
        if self.swaps is not None:
            listed = np.union1d(listed, np.flatnonzero(abs(self.swaps).sum(1) > 1e-4)).astype(int).tolist()
        start = np.zeros(len(listed), int)
        start[np.searchsorted(listed, [group[0] for group in self.totals])] = list(self.totals.values())
        return listed, start

    def _seen(self, listed: list[int]) -> np.ndarray:
        """The sums of their counts that the gradient fixes."""
        if self.swaps is not None and self.swaps.size:
            return null_space(self.swaps[listed].T).T
        return np.array([np.isin(listed, group) for group in self.totals], float)

    def _solved(self, listed: list[int], start: np.ndarray, seen: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Counts with the same `seen` sums as `start`."""
        pairs, loops = edge_ends([self.stars[one] for one in listed])
        if not self.at_least:  # where the equations leave no choice, they are quicker to solve
            both = np.concatenate([pairs, seen])
            only, _, rank, _ = np.linalg.lstsq(both, wanted := np.pad(seen @ start, (len(pairs), 0)), rcond=1e-4)
            if rank == len(listed):
                return only.round().astype(int) * (abs(both @ only.round() - wanted).max() <= 1e-3)
        rows = np.concatenate([loops, pairs, seen])
        rows = np.column_stack([rows, -2 * np.eye(len(rows), len(loops))])  # a→a ends come in pairs
        wanted = np.pad(seen @ start, (len(rows) - len(seen), 0))
        costs = np.pad(costs[listed], (0, len(loops)))
        near = LinearConstraint(rows, wanted - 1e-3, wanted + 1e-3 + self.at_least * MOST_NODES * wanted)
        found = milp(costs, constraints=near, integrality=1, options={"time_limit": 0.5}).x
        return np.zeros(len(listed), int) if found is None else found[: len(listed)].round().astype(int)
