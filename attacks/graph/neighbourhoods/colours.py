"""Rooted neighbourhoods of growing depth. One of depth k is a star of those of depth k - 1, as in Weisfeiler-Leman."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from attacks.graph.limits import Limits
from attacks.graph.reading.convolutions import KIND, Senders
from attacks.graph.reading.network import Network
from attacks.graph.reading.spans import Pursuit, Span

Star = tuple[int, ...]  # the centre, then its neighbours in ascending order, each plus `KIND` × the kind of its edge
Arc = tuple[int, int]  # a centre and one of its neighbours


def reverse(centre: int, neighbour: int) -> Arc:
    """The same edge, as the neighbour's star lists it."""
    node = neighbour % KIND
    return node, centre + neighbour - node


def padded(stars: Collection[Star]) -> np.ndarray:
    width = max(map(len, stars), default=1)
    return np.array([star + (-1,) * (width - len(star)) for star in stars], int).reshape(-1, width)


def closed(stars: Iterable[Star]) -> list[Star]:
    """The most stars among which each neighbour is the centre of a star that lists this centre."""
    kept = list(stars)
    while True:
        edges = {(star[0], other) for star in kept for other in star[1:]}
        fewer = [star for star in kept if all(reverse(star[0], other) in edges for other in star[1:])]
        if len(fewer) == len(kept):
            return kept
        kept = fewer


def edge_ends(stars: list[Star]) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of kinds, and each star: its a→b ends less its b→a ends. Then the same for its a→a ends."""
    rows: dict[tuple[int, int], np.ndarray] = defaultdict(lambda: np.zeros(len(stars)))
    for place, (centre, *others) in enumerate(stars):
        for other in others:
            rows[min((centre, other), reverse(centre, other))][place] += 1 if centre <= other % KIND else -1
    table = np.array(list(rows.values())).reshape(-1, len(stars))
    is_loop = np.array([a == b % KIND for a, b in rows], bool)
    return table[~is_loop], table[is_loop]


@dataclass(frozen=True)
class Level:
    """Candidates of one depth. At depth 0 they are the rows of `nodes`, and above it, `stars` of those `below`.

    `nodes` holds features as the model is given them.
    """

    network: Network
    nodes: Tensor
    node: Tensor  # each candidate's root, as a row of `nodes`
    degrees: Tensor
    stars: list[Star]
    below: "Level | None" = None
    dropout: Tensor | None = None  # what each candidate's row was multiplied by, where that is known

    @classmethod
    def of_nodes(cls, network: Network, nodes: np.ndarray, degrees: np.ndarray) -> "Level":
        x = network.schema.standardised(torch.from_numpy(nodes))
        return cls(network, x, torch.arange(len(nodes)), torch.from_numpy(degrees).float(), [])

    def under(self, network: Network) -> "Level":
        """The same candidates at other weights."""
        return replace(self, network=network, below=self.below and self.below.under(network))

    def above(self, stars: list[Star]) -> "Level":
        node, degrees = self.node[[star[0] for star in stars]], torch.tensor([len(star) - 1.0 for star in stars])
        return Level(self.network, self.nodes, node, degrees, stars, self)

    @property
    def depth(self) -> int:
        return self.below.depth + 1 if self.below else 0

    @cached_property
    def members(self) -> Tensor:
        return torch.from_numpy(padded(self.stars))

    @cached_property
    def sums(self) -> list[Tensor]:
        return self.below.sums_of(self.members) if self.below else []

    @cached_property
    def senders(self) -> Senders:
        inputs = self.network.run(self.nodes, self.node, [one.clone() for one in self.sums])
        inputs = inputs if self.dropout is None else inputs * self.dropout
        return self.network.convs[self.depth].prepare(inputs, self.degrees)

    def sums_of(self, members: Tensor) -> list[Tensor]:
        """Each convolution's sums at the centres of stars of these candidates."""
        earlier = [one[members[:, 0]] for one in self.sums]
        return [*earlier, self.network.convs[self.depth].gather(self.senders, members)]

    def rows_of(self, stars: np.ndarray) -> Tensor:
        """What the next span would hold for the centres of stars of these candidates."""
        members, until = torch.from_numpy(stars), self.network.inner_reader(self.depth + 1)
        return self.network.run(self.nodes, self.node[members[:, 0]], self.sums_of(members), until=until)

    def extensions(self, limits: Limits, *, most: float = math.inf) -> list[Star]:
        """Every star of these candidates in which each neighbour agrees with the centre on what they share.

        There are none if they would be more than `most`.
        """
        listing = defaultdict(list)
        for number, star in enumerate(self.stars):
            for other in set(star[1:]):
                listing[reverse(star[0], other)].append(number + other - other % KIND)
        slots = [[(listing[star[0], other], n) for other, n in Counter(star[1:]).items()] for star in self.stars]
        total = sum(math.prod(math.comb(len(options) + n - 1, n) for options, n in own) for own in slots)
        if total > most:
            return []
        limits.check(total * (self.network.row_bytes + 8 * self.members.shape[1]))
        found = []
        for number, own in enumerate(slots):
            choices = itertools.product(*itertools.starmap(itertools.combinations_with_replacement, own))
            found += [(number, *sorted(itertools.chain(*choice))) for choice in choices]
            limits.check()
        return closed(found)

    def explaining(self, stars: list[Star], span: Span, limits: Limits) -> list[Star]:
        """Those of `stars` that are needed to explain `span`, or lie within it."""
        if span.saturated or not stars:
            return stars
        rows, pursuit = self.rows_of(padded(stars)).double().numpy(), Pursuit(span)
        for _ in range(2 * span.rank + 1):
            limits.check()
            passes, gains = pursuit.judge(rows)
            if not pursuit.missing.rank:
                break
            new = passes & (gains > 1)
            pursuit.add(rows[new] if new.any() else rows[[gains.argmax()]])
        return closed(itertools.compress(stars, passes)) or stars
