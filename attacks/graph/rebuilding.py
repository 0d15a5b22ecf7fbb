"""From one-hop neighbourhoods to graphs: deepen them, count them, assemble them, and say how sure that is."""

import itertools
import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from attacks.graph.assembling.ambiguity import may_hide_features, rewired, swaps_reach_all
from attacks.graph.assembling.assembly import Edges, Prior
from attacks.graph.assembling.tally import Built, Tally
from attacks.graph.counting import counts
from attacks.graph.counting.estimates import MOST_CANDIDATES, Estimate
from attacks.graph.counting.fit import Fit, fit
from attacks.graph.limits import Limits, Stop
from attacks.graph.neighbourhoods.colours import Level, Star, closed, reverse
from attacks.graph.reading.convolutions import KIND
from attacks.graph.reading.gradients import Gradients
from attacks.graph.reading.probing import Dropout
from attacks.graph.reconstruction import Reconstruction
from attacks.graph.replay import Replay

_MULTIPLES = range(1, 9)
_CORRECTIONS = 3
_MOST_GAP = 50  # a thousandth of the gradient


class Rebuilder:
    """Writes into `found`. Each way to rebuild takes stars of a `level` of nodes, and says if the attack is over.

    Attributes:
        is_dealt: whether some nodes were seen only as a sum, and their features dealt out arbitrarily.
        is_rough: whether the client's steps or its dropout keep any fit from being exact.
    """

    def __init__(self, found: Reconstruction, replay: Replay, seen: Gradients, prior: Prior, limits: Limits) -> None:
        self._found, self._replay, self._seen, self._prior, self._limits = found, replay, seen, prior, limits
        self._network, self.is_dealt, self._least_gap = replay.middle, False, float("inf")
        self._most_built = 0
        shown = {Dropout.POOLED} if replay.client.graphs == 1 else set()  # in the head's gradient
        self.is_rough = replay.steps > 1 or bool(self._network.dropout.keys() - shown)

    @property
    def is_near(self) -> bool:
        """Whether there is a graph that more candidates for nodes are unlikely to improve on."""
        return self._found.stopped == "approximate"

    @property
    def can_count(self) -> bool:
        """A rough fit can't tell several graphs' amounts apart, nor those of nodes with different labels."""
        return not self.is_rough or (self._replay.client.graphs == 1 and self._network.pooling is not None)

    def settle(self, is_settled: bool) -> bool:
        """If so, the neighbourhoods that were noted are all that there is to find."""
        if is_settled and self._found.stopped == "no_fit":
            self._found.stopped = "partial"
        return is_settled

    def note(self, level: Level, stars: list[Star]) -> None:
        """Until there are counts, the best guess is one node for each distinct row of x."""
        if stars and not self.is_near:
            stars = self._name(level, stars)
            arcs = [(a, b) for a, *others in stars for b in others if a != b % KIND]
            kinds = {(min(a, b % KIND), max(a, b % KIND)): b - b % KIND for a, b in arcs}
            self._found.graphs = [
                self._data(self._found.nodes, sorted((a, b + kind) for (a, b), kind in kinds.items()))
            ]

    def rebuild(self, level: Level, stars: list[Star]) -> bool:
        network = self._network
        if not self.can_count or (deepest := self._deepened(level.above(stars))) is None:
            return False
        if self.is_rough:
            return self._estimate(deepest)
        fitted = self._fit(deepest)
        if not fitted.groups:
            return False
        if not network.open:
            return self._assemble(deepest, fitted)
        if not self._assemble_uncounted(deepest, fitted):
            return False
        if network.pooling and network.depth == 1:
            self._estimate(deepest)
        return True

    def rebuild_around_labels(self, level: Level, stars: list[Star], likeliest: list[Star]) -> bool:
        """`stars` cover the gradient of a loss on some nodes: they are those nodes' own, and their neighbours'.

        Stars with parallel rows can fit together by chance, so a graph is guessed only if the `likeliest` of each do.
        """
        is_built = bool(whole := closed(stars)) and self.rebuild(level, whole)
        if is_built and (self._found.stopped == "solved" or closed(likeliest) == likeliest):
            return True
        self.note(level, likeliest)
        self._found.stopped = "partial"
        return True

    def rebuild_from_rows(self, level: Level, rows: dict[Star, frozenset[int]], vectors: np.ndarray) -> bool:
        """Each star has its `rows` among `vectors`, which are single nodes' after dropout. Equal stars share them.

        With every node's, it is known what dropout left of each, and the next convolution can be run as it was.
        """
        network, stars, seen = self._network, closed(rows), set[int]().union(*rows.values())
        if not seen or seen != set[int]().union(*(rows[star] for star in stars)):
            return False  # the stars that fit together are only a part of the graph
        if self.can_count and len(seen) == self._seen.span(1).rank:
            each, numbers = zip(*((star, number) for star in stars for number in rows[star]), strict=True)
            kept = torch.from_numpy(vectors[list(numbers)] > 0) / (1 - network.dropout[Dropout.HIDDEN])
            deepest = self._deepened(replace(level.above(list(each)), dropout=kept))
            if deepest is not None and self._estimate(deepest, len(seen)):
                return True
        groups = defaultdict(list)
        for number, star in enumerate(stars):
            groups[rows[star] or number].append(number)
        totals = {tuple(group): max(len(rows[stars[group[0]]]), 1) for group in groups.values()}
        return self._assemble_least(level.above(stars), totals)

    def _deepened(self, level: Level) -> Level | None:
        while level.depth < self._network.depth:
            stars = level.extensions(self._limits, most=MOST_CANDIDATES if self.is_rough else math.inf)
            if level.depth + 1 < self._network.depth and not self.is_rough:
                stars = level.explaining(stars, self._seen.span(level.depth + 1), self._limits)
            if not stars:
                return None
            level = level.above(stars)
        return level

    def _fit(self, level: Level) -> Fit:
        noise = self._seen.span(level.depth - 1).noise if level.depth > 1 else self._seen.noise
        return fit(level, self._seen.last_convolution, self._seen.directions, noise, self._limits)

    def _assemble(self, level: Level, fitted: Fit) -> bool:
        if not self._network.pooling:
            counted = counts.of_nodes(fitted, self._seen.directions)
            is_solved = counted.is_exact and self._assemble_counts(level, fitted, counted)
            return is_solved or self._assemble_uncounted(level, fitted)
        self._most_built = 0
        return any(self._assemble_counts(level, fitted, counted) for counted in counts.readings(fitted, self._limits))

    def _assemble_counts(self, level: Level, fitted: Fit, counted: counts.Counts) -> bool:
        seen, network = self._seen, self._network
        bias = seen.head_bias if network.pooling == "sum" and not network.dropout else None
        known, built = None if bias is None else counts.multiples(counted, bias), []
        oddness = _oddness(level, fitted.groups) if network.schema.edge_fields else 0.0
        for number, own in enumerate(counted.graphs):
            totals = {tuple(group): int(count) for group, count in zip(fitted.groups, own, strict=True) if count}
            built += (
                self._build(Tally(level.stars, totals, oddness=oddness), fitted, known[number] if known else None)
                if totals
                else []
            )
        is_solved = fitted.is_exact and counted.is_exact and len(built) == len(counted.graphs)
        if is_solved or len(built) > self._most_built:
            self._most_built = len(built)
            self._keep(level, [one for one, _ in built])
        if is_solved and self._is_refuted():
            self._found.stopped = "approximate"
        elif is_solved:
            self._found.stopped = "solved"
            swapped = [(one, replace(tally, swaps=fitted.swaps())) for one, tally in built]
            self._judge(level, swapped, has_size=bool(known))
        return is_solved

    def _is_refuted(self) -> bool:
        """The fit reads one layer's gradient, which may miss a node: with no edge, it sends no message."""
        found = self._found
        if len(found.graphs) > 1 or found.noise or not (self._network.pooling and self._replay.is_possible):
            return False
        return self._replay.gap(self._replay.of(found.graphs[0])) > _MOST_GAP

    def _build(self, tally: Tally, fitted: Fit, multiple: int | None) -> list[tuple[Built, Tally]]:
        """The graph, if there is one. Where it is oddly large, other counts with the same gradient are tried."""
        multiples = [multiple] if multiple else _MULTIPLES
        found = [(tally.build(multiples, self._prior, self._limits), tally)]
        is_odd = not (one := found[0][0]) or one.multiple > 1 or len(one.colours) > 4 * len(tally.totals)
        if (
            is_odd
            and fitted.is_exact
            and self._network.pooling
            and (swaps := fitted.swaps()) is not None
            and swaps.size
        ):
            other = replace(tally, swaps=swaps) if multiple else replace(tally, swaps=swaps).reduced()
            found.append((other.build(multiples, self._prior, self._limits), other))
        return sorted(((one, own) for one, own in found if one), key=lambda pair: len(pair[0].colours))[:1]

    def _assemble_uncounted(self, level: Level, fitted: Fit) -> bool:
        return fitted.is_exact and self._assemble_least(level, dict.fromkeys(map(tuple, fitted.parallels), 1))

    def _assemble_least(self, level: Level, totals: dict[tuple[int, ...], int]) -> bool:
        tally = Tally(level.stars, totals, at_least=True, with_others=self.is_rough or not self._network.pooling)
        if not (one := tally.build(_MULTIPLES, self._prior, self._limits)):
            return False
        self._keep(level, [one])
        self._found.stopped = "uncounted"
        return True

    def _estimate(self, level: Level, size: int | None = None) -> bool:
        """For one graph, whose `size` may be known.

        Where the client's steps can be run on a guess, that confirms it or corrects the next.
        """
        if self._network.open:  # whose own gradient holds the weight that it gives each neighbourhood
            if not (stars := level.extensions(self._limits, most=MOST_CANDIDATES)):
                return False
            level = level.above(stars)
        if len(level.stars) > MOST_CANDIDATES:
            return False
        layer = self._network.convs[level.depth - 1].message
        path = [(level.under(network), self._seen.at_pooling(network)[:1]) for network in self._replay.path]
        estimate, guess, tried = Estimate(path, self._seen.of(layer), self._limits), None, set[tuple[int, ...]]()
        for _ in range(_CORRECTIONS):
            trials, before = [own for own in estimate.counts(size, guess) if tuple(own) not in tried], self._least_gap
            for own in trials:
                tried.add(tuple(own))
                tally = Tally(level.stars, {(number,): int(own[number]) for number in np.flatnonzero(own).tolist()})
                if not (one := tally.build(_MULTIPLES, self._prior, self._limits)):
                    continue
                if not self._replay.is_possible:
                    self._keep_guess(level, one)
                    return True
                if (gap := self._replay.gap(sent := self._replay.of(self._graph(level, one)))) <= 1:
                    self._keep(level, [one])
                    self._found.stopped = "solved"
                    self._judge(level, [(one, tally)], has_size=False)
                    return True
                if gap < self._least_gap and self.is_rough:
                    self._keep_guess(level, one)
                    self._least_gap, guess = gap, (own, sent[f"{self._network.names[layer]}.weight"].double().numpy())
            if self._least_gap == before:
                break
        return False

    def _keep_guess(self, level: Level, built: Built) -> None:
        """A guess that holds few of the neighbourhoods that were found doesn't replace them."""
        if 2 * len(set(_stars(level.node[built.colours].tolist(), built.edges))) > len(self._found.neighbourhoods):
            self._keep(level, [built])
        self._found.graphs, self._found.stopped = [self._graph(level, built)], "approximate"

    def _judge(self, level: Level, built: list[tuple[Built, Tally]], *, has_size: bool) -> None:
        """Sets `unique` and `likely`. Only a sum shows a graph's size: under a mean, two copies look like one."""
        found, rivals = self._found, list[bool | None]()
        try:
            for one, tally in built:
                stars, labels = [level.stars[colour] for colour in one.colours], level.node[one.colours].tolist()
                if self.is_dealt or rewired(stars, labels, one.edges, self._limits) or (rival := tally.has_rival(one)):
                    found.unique = False
                    return
                rivals += [rival, None if tally.swaps is None or not swaps_reach_all(stars, one.edges) else False]
        except Stop:
            return
        found.likely = not any(may_hide_features(self._network, graph) for graph in found.graphs)
        is_alone = len(built) == self._replay.client.graphs == 1
        if found.likely and has_size and is_alone and not found.noise and None not in rivals:
            found.unique = True

    def _keep(self, level: Level, built: list[Built]) -> None:
        self._name(level, list({star for one in built for star in _stars(level.node[one.colours].tolist(), one.edges)}))
        self._found.graphs = [self._graph(level, one) for one in built]

    def _name(self, level: Level, stars: list[Star]) -> list[Star]:
        """Sets the nodes and the neighbourhoods, and returns `stars` in their numbers."""
        found, used = self._found, sorted({node % KIND for star in stars for node in star})
        place = {node: number for number, node in enumerate(used)}
        stars = sorted(tuple(place[one % KIND] + one - one % KIND for one in star) for star in stars)
        found.nodes, found.neighbourhoods = level.nodes[used], [tuple(one % KIND for one in star) for star in stars]
        if self._network.schema.edge_fields:
            found.neighbourhood_edges = [self._network.edge_kinds[[one // KIND for one in star[1:]]] for star in stars]
        return stars

    def _graph(self, level: Level, built: Built) -> Data:
        return self._data(level.nodes[level.node[built.colours]], built.edges)

    def _data(self, x: Tensor, edges: Edges) -> Data:
        pairs = torch.tensor(edges, dtype=torch.long).view(-1, 2).T
        pairs, kinds = pairs % KIND, (pairs[1] // KIND).repeat(2)
        return Data(x=x, edge_index=torch.cat([pairs, pairs.flip(0)], 1), edge_attr=self._network.edge_attr(kinds))


def _oddness(level: Level, groups: list[list[int]]) -> np.ndarray:
    """Attention can be blind to an edge's kind. Then the likeliest is one that surely occurs at such a node."""
    kinds = [
        {(node, one // KIND) for one in star[1:]} for node, star in zip(level.node.tolist(), level.stars, strict=True)
    ]
    sure = set[tuple[int, int]]().union(*(set.intersection(*(kinds[one] for one in group)) for group in groups))
    return np.array([0.1 * len(own - sure) + 0.01 * len(own) + 1e-3 * sum(kind for _, kind in own) for own in kinds])


def _stars(labels: list[int], edges: Edges) -> list[Star]:
    near: list[list[int]] = [[] for _ in labels]
    for a, b in edges + list(itertools.starmap(reverse, edges)):
        near[a].append(labels[b % KIND] + b - b % KIND)
    return [(label, *sorted(own)) for label, own in zip(labels, near, strict=True)]
