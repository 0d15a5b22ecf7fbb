"""GRAIN (Drencheva et al., ICLR 2025, arXiv 2503.01838): a client's graph from one gradient."""

import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from attacks.graph.assembling.ambiguity import may_hide_features, rewired
from attacks.graph.assembling.assembly import Edges, Prior
from attacks.graph.assembling.tally import Built, Tally
from attacks.graph.counting import counts
from attacks.graph.counting.fit import Fit, fit
from attacks.graph.features import nodes, words
from attacks.graph.limits import Limits, Stop
from attacks.graph.neighbourhoods.colours import Level, Star
from attacks.graph.neighbourhoods.stars import StarSearch
from attacks.graph.reading.gradients import Gradients
from attacks.graph.reading.network import Network
from attacks.graph.reading.spans import Span
from attacks.graph.schema import FeatureSchema
from privacy.errors import require_positive

_MULTIPLES = range(1, 9)


@dataclass
class Reconstruction:
    """What `grain` found. Only `stopped == "solved"` means that it accounts for the whole gradient.

    Attributes:
        stopped: "solved". "uncounted", where every neighbourhood is known but not how often it occurs, and the graph
            is the smallest with them all. "no_fit", where the search ran out, or "noise" if the gradient was noisy.
            "too_narrow", where a layer has fewer units than the client has distinct neighbourhoods. "time_limit" or
            "memory_limit".
        values: for each column of x, whether some node has it.
        nodes: distinct rows of x. Before any neighbourhood is found they are candidates, and many may be false.
        neighbourhoods: each a node and then its neighbours, as row numbers in `nodes`.
        graphs: one for each graph in the client's batch. Unless solved, they are guesses.
        unique: False if other graphs with as many nodes give the same gradient, and None if that isn't known.
            Under a mean, larger graphs with the same share of each neighbourhood always do.
        noise: the estimated noise in one entry of the gradient.
    """

    stopped: str
    values: Tensor
    nodes: Tensor
    neighbourhoods: list[Star] = field(default_factory=list)
    graphs: list[Data] = field(default_factory=list)
    unique: bool | None = None
    noise: float = 0.0
    seconds: float = 0.0

    @cached_property
    def graph(self) -> Data | None:
        """All of `graphs` as one, or None if there are none."""
        if not self.graphs:
            return None
        starts = itertools.accumulate((len(graph.x) for graph in self.graphs), initial=0)
        edges = [graph.edge_index + start for graph, start in zip(self.graphs, starts, strict=False)]
        return Data(x=torch.cat([graph.x for graph in self.graphs]), edge_index=torch.cat(edges, 1))


def grain(
    model: nn.Module,
    gradients: Mapping[str, Tensor],
    schema: FeatureSchema,
    *,
    time_limit: float = 10,
    memory_limit: float = 5e8,
    prior: Prior | None = None,
) -> Reconstruction:
    """Recover the undirected graphs behind `gradients`, which map `model`'s parameter names to tensors.

    Raises `UnattackableError` for a model or a schema that docs/graphs.md doesn't list. `model` is left as it is.

    Args:
        time_limit: in seconds. At either limit, what has been found so far is returned.
        memory_limit: in bytes, for the candidates.
        prior: which graph to prefer among those with the same gradient, such as `MOLECULES`. By default, any with
            the fewest connected parts.
    """
    started = time.perf_counter()
    limits = Limits(require_positive("time_limit", time_limit), require_positive("memory_limit", memory_limit))
    network = Network(model, schema)
    attack = _Attack(network, Gradients(network, gradients), schema, prior or Prior(), limits)
    try:
        with torch.no_grad():
            attack.run()
    except Stop as stop:
        attack.found.stopped = stop.reason
    attack.found.seconds = time.perf_counter() - started
    return attack.found


class _Attack:
    def __init__(self, network: Network, seen: Gradients, schema: FeatureSchema, prior: Prior, limits: Limits) -> None:
        self._network, self._seen, self._schema, self._prior, self._limits = network, seen, schema, prior, limits
        self._features = Span.of(seen.features, zeros_count=True)
        self._present = nodes.occurring(seen.features, self._features)
        self._is_dealt = False
        self.found = Reconstruction("no_fit", torch.from_numpy(self._present), torch.zeros(0, schema.width))

    def run(self) -> None:
        found, span = self.found, self._seen.span(1)
        found.noise = span.noise
        found.stopped = "too_narrow" if span.saturated else "noise" if span.noise else "no_fit"
        for x in self._candidates():
            found.nodes = found.nodes if found.neighbourhoods else torch.from_numpy(x)
            if span.saturated or not span.rank:
                return
            if not (search := self._search(x)):
                continue
            if self._attempt(search, 8) or self._attempt(search, 14, thorough=True):
                return
            for _ in range(2 if span.noise else 0):
                search.widen()
                if self._attempt(search, 0):
                    return

    def _candidates(self) -> Iterator[np.ndarray]:
        """Ever more generous sets of nodes: a singular adjacency matrix keeps true ones out of the span."""
        given = (self._features, self._present, self._schema, self._limits)
        x = np.zeros((0, self._schema.width), np.float32)
        if not self._schema.multi_hot:
            yield (x := nodes.combinations(*given))
        if len(x) <= 4 * self._features.rank:
            apart, self._is_dealt = words.separate(*given)
            if len(more := np.unique(np.concatenate([x, apart]), axis=0)) > len(x):
                yield more
        if not self._schema.multi_hot:
            yield nodes.combinations(*given, least=max(1000, 2 * len(x)))

    def _search(self, x: np.ndarray) -> StarSearch | None:
        if not len(x):
            return None
        degrees = None if self._schema.degree is None else x[:, self._schema.columns[self._schema.degree]].argmax(1)
        level = Level.of_nodes(self._network, x, np.zeros(len(x)) if degrees is None else degrees)
        return StarSearch(level, degrees, self._seen.span(1), self._limits)

    def _attempt(self, search: StarSearch, patience: int, *, thorough: bool = False) -> bool:
        level = search.level
        try:
            search.run(patience, thorough=thorough)
        finally:
            self._note(level, stars := search.stars or list(search.found))
        if not search.stars:
            return False
        level = level.above(stars)
        while level.depth < self._network.depth:
            stars = level.extensions(self._limits)
            if level.depth + 1 < self._network.depth:
                stars = level.explaining(stars, self._seen.span(level.depth + 1), self._limits)
            if not stars:
                return False
            level = level.above(stars)
        gradient, directions = self._seen.last_convolution, self._seen.directions
        fitted = fit(level, gradient, directions, self._seen.span(level.depth - 1).noise, self._limits)
        return bool(fitted.groups) and self._assemble(level, fitted)

    def _note(self, level: Level, stars: list[Star]) -> None:
        """Until there are counts, the best guess is one node for each distinct row of x."""
        if used := sorted({node for star in stars for node in star}):
            place = {node: number for number, node in enumerate(used)}
            self.found.nodes = level.nodes[used]
            self.found.neighbourhoods = sorted(tuple(place[node] for node in star) for star in stars)
            edges = {(min(a, b), max(a, b)) for a, *others in self.found.neighbourhoods for b in others if a != b}
            self.found.graphs = [_data(self.found.nodes, sorted(edges))]

    def _assemble(self, level: Level, fitted: Fit) -> bool:
        limits, seen, pooling = self._limits, self._seen, self._network.pooling
        if self._network.open:
            return self._assemble_uncounted(level, fitted)
        counted = counts.of_graphs(fitted, limits) if pooling else counts.of_nodes(fitted, seen.directions)
        if not (pooling or counted.is_exact):
            return self._assemble_uncounted(level, fitted)
        known = counts.multiples(counted, seen.head_bias) if pooling == "sum" and seen.head_bias is not None else None
        built = []
        for number, own in enumerate(counted.graphs):
            totals = {tuple(group): int(count) for group, count in zip(fitted.groups, own, strict=True) if count}
            tally, multiples = Tally(level.stars, totals), [known[number]] if known else _MULTIPLES
            one = tally.build(multiples, self._prior, limits) if totals else None
            if totals and fitted.is_exact and (not one or one.multiple > 1) and pooling:
                other = replace(tally, swaps=fitted.swaps()).build(multiples, self._prior, limits)
                one = other if not one or (other and other.multiple < one.multiple) else one
            built += [(one, tally)] if one else []
        if not built:
            return False
        self._keep(level, [one for one, _ in built])
        if not (fitted.is_exact and counted.is_exact and len(built) == len(counted.graphs)):
            return False
        self.found.stopped = "solved"
        try:
            self.found.unique = not self._is_dealt and all(self._is_unique(level, fitted, *pair) for pair in built)
            if self.found.unique and any(may_hide_features(self._network, graph) for graph in self.found.graphs):
                self.found.unique = None
        except Stop:
            self.found.unique = None
        return True

    def _assemble_uncounted(self, level: Level, fitted: Fit) -> bool:
        tally = Tally(level.stars, dict.fromkeys(map(tuple, fitted.groups), 1), at_least=True)
        if not (fitted.is_exact and (one := tally.build(_MULTIPLES, self._prior, self._limits))):
            return False
        self._keep(level, [one])
        self.found.stopped = "uncounted"
        return True

    def _keep(self, level: Level, built: list[Built]) -> None:
        pairs = [(level.node[one.colours].tolist(), one.edges) for one in built]
        self._note(level, list({star for pair in pairs for star in _stars(*pair)}))
        self.found.graphs = [_data(level.nodes[labels], edges) for labels, edges in pairs]

    def _is_unique(self, level: Level, fitted: Fit, one: Built, tally: Tally) -> bool:
        stars, labels = [level.stars[colour] for colour in one.colours], level.node[one.colours].tolist()
        if rewired(stars, labels, one.edges, self._limits) is not None:
            return False
        return replace(tally, swaps=fitted.swaps()).dealt(one.multiple, unlike=set(one.colours)) in (None, one.colours)


def _stars(labels: list[int], edges: Edges) -> list[Star]:
    near: list[list[int]] = [[] for _ in labels]
    for a, b in edges:
        near[a].append(labels[b])
        near[b].append(labels[a])
    return [(label, *sorted(own)) for label, own in zip(labels, near, strict=True)]


def _data(x: Tensor, edges: Edges) -> Data:
    pairs = torch.tensor(edges, dtype=torch.long).view(-1, 2).T
    return Data(x=x, edge_index=torch.cat([pairs, pairs.flip(0)], 1))
