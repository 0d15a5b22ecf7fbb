"""From one graph's counts to the graph: settle what the counts leave open, then assemble."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from attacks.graph.assembly import Assembly, Edges, Prior, is_balanced
from attacks.graph.colours import Star, edge_ends
from attacks.graph.limits import Limits

MOST_NODES = 2000
_PER_NODE = 0.25  # the cost of taking a larger multiple of the counts than is needed


@dataclass(frozen=True)
class Built:
    colours: list[int]  # each node's neighbourhood
    edges: Edges
    multiple: int


def build(
    stars: list[Star], totals: dict[tuple[int, ...], int], multiples: Iterable[int], prior: Prior, limits: Limits
) -> Built | None:
    """`totals` counts the nodes in each group of `stars`, up to one of `multiples`."""
    best, lowest, smallest, size = None, float("inf"), 0, sum(totals.values())
    for multiple in multiples:
        extra = _PER_NODE * size * (multiple - smallest) if best else 0
        if extra >= lowest or size * multiple > MOST_NODES or (best and limits.expired):
            break
        colours = dealt(stars, {group: total * multiple for group, total in totals.items()})
        if colours and (done := Assembly([stars[one] for one in colours], prior).run(limits)).cost + extra < lowest:
            best, lowest, smallest = Built(colours, done.edges, multiple), done.cost + extra, smallest or multiple
    return best


def dealt(stars: list[Star], totals: dict[tuple[int, ...], int], unlike: Iterable[int] = ()) -> list[int] | None:
    """Each node's star, with each group's total shared among its stars so that all the ends of edges pair up.

    As few as possible are taken from `unlike`.
    """
    listed = [one for group in totals for one in group]
    counts = list(totals.values()) if len(listed) == len(totals) else _solved(stars, totals, listed, set(unlike))
    colours = [one for one, count in zip(listed, counts, strict=False) for _ in range(count)]
    return colours if colours and is_balanced([stars[one] for one in colours]) else None


def _solved(stars: list[Star], totals: dict[tuple[int, ...], int], listed: list[int], unlike: set[int]) -> list[int]:
    pairs, loops = edge_ends([stars[one] for one in listed])
    groups = np.repeat(np.eye(len(totals)), list(map(len, totals)), axis=1)
    rows = np.concatenate([loops, pairs, groups])
    rows = np.column_stack([rows, -2 * np.eye(len(rows), len(loops))])  # a→a ends come in pairs
    wanted = [0] * (len(rows) - len(totals)) + list(totals.values())
    costs = [float(one in unlike) for one in listed] + [0.0] * len(loops)
    result = milp(costs, constraints=LinearConstraint(rows, wanted, wanted), integrality=1, bounds=Bounds(0), options={"time_limit": 1})
    return [] if result.x is None else result.x.round().astype(int).tolist()
