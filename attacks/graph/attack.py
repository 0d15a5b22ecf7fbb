"""GRAIN (Drencheva et al., ICLR 2025, arXiv 2503.01838): a client's graph from what it shares."""

import time
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from attacks.graph.assembling.assembly import Prior
from attacks.graph.features import nodes, words
from attacks.graph.features.columns import Columns
from attacks.graph.limits import Limits, Stop
from attacks.graph.neighbourhoods.climbing import Climber
from attacks.graph.neighbourhoods.colours import Level, Star, closed, padded
from attacks.graph.neighbourhoods.cover import SpanCover
from attacks.graph.neighbourhoods.dropped import DroppedSearch
from attacks.graph.neighbourhoods.stars import StarSearch
from attacks.graph.neighbourhoods.terms import TermRegression
from attacks.graph.reading.gradients import Gradients
from attacks.graph.reading.probing import Dropout
from attacks.graph.reasons import explained
from attacks.graph.rebuilding import Rebuilder
from attacks.graph.reconstruction import Reconstruction
from attacks.graph.replay import Client, Replay
from attacks.graph.schema import FeatureSchema
from privacy.errors import require_count, require_positive

_TOLERANCE = 0.04  # how far a true row may be from the span after local steps, as a share of how far it moved


def grain(
    model: nn.Module,
    gradients: Mapping[str, Tensor],
    schema: FeatureSchema,
    *,
    time_limit: float = 10,
    memory_limit: float = 5e8,
    prior: Prior | None = None,
    local_steps: int = 1,
    lr: float | None = None,
    graph_count: int = 1,
) -> Reconstruction:
    """Recover the undirected graphs behind `gradients`, which map `model`'s parameter names to tensors.

    Raises `UnattackableError` for a model or a schema that docs/graphs.md doesn't list. `model` is left as it is.
    It has the weights that the client was sent, and is in training mode if the client used dropout.

    Args:
        time_limit: in seconds. At either limit, what has been found so far is returned.
        memory_limit: in bytes, for the candidates.
        prior: which graph to prefer among those with the same gradient, such as `MOLECULES`. By default, any with
            the fewest connected parts.
        local_steps: with more than one, `gradients` is the weights that the client was sent less those it returned.
        lr: the learning rate of those steps. If they were plain SGD on a cross-entropy, it lets a graph be confirmed.
        graph_count: how many graphs the client holds, as it reports in FedAvg. A plain gradient shows that itself.
            After local steps or dropout it doesn't, and several graphs then give only their neighbourhoods.
    """
    started = time.perf_counter()
    limits = Limits(require_positive("time_limit", time_limit), require_positive("memory_limit", memory_limit))
    lr = None if lr is None else require_positive("lr", lr)
    client = Client(require_count("local_steps", local_steps), lr, require_count("graph_count", graph_count))
    replay = Replay(model, gradients, schema, client)
    attack = _Attack(replay, Gradients(replay.middle, gradients, local_steps), prior or Prior(), limits)
    try:
        with torch.no_grad():
            attack.run()
    except Stop as stop:
        attack.found.stopped = stop.reason
    attack.found.reason = explained(attack.found, replay.middle, client)
    attack.found.seconds = time.perf_counter() - started
    return attack.found


class _Attack:
    """Finds the nodes, and the search for one-hop neighbourhoods that suits the client. A `Rebuilder` does the rest."""

    def __init__(self, replay: Replay, seen: Gradients, prior: Prior, limits: Limits) -> None:
        self._replay, self._network, self._seen, self._limits = replay, replay.middle, seen, limits
        self._schema = self._network.schema
        if self._schema.edge_fields:
            self._network.keep_edge_kinds(seen.edge_kinds())
        self._columns = Columns.of(self._network, seen)
        values = torch.from_numpy(self._columns.present)
        self.found = Reconstruction("no_fit", values, torch.zeros(0, self._schema.width))
        self._rebuilder = Rebuilder(self.found, replay, seen, prior, limits)
        self._least_left = 1.0

    def run(self) -> None:
        found, network = self.found, self._network
        span = self._seen.span(1) if network.depth > 1 else self._columns.span
        found.noise = self._seen.noise
        is_narrow = span.saturated and network.depth > 1
        found.stopped = "too_narrow" if is_narrow else "noise" if found.noise else "no_fit"
        if network.depth == 1:
            search = self._by_terms if network.acts_by_unit and Dropout.ATTENTION not in network.dropout else None
        elif Dropout.HIDDEN in network.dropout and network.inner_reader(1) is None:
            search = self._by_dropped_rows if self._replay.steps == 1 else None
        else:
            search = self._by_span
        if search is None or network.dropout.keys() & {Dropout.INPUTS, Dropout.INNER}:
            search, found.stopped = None, "partial" if span.rank and not found.noise else found.stopped
        for x in self._candidates():
            found.nodes = found.nodes if found.neighbourhoods else self._schema.standardised(torch.from_numpy(x))
            if is_narrow or not span.rank or (search is None and len(x)):
                return
            if search is not None and len(x) and search(self._climber(x)):
                return

    def _candidates(self) -> Iterator[np.ndarray]:
        """Ever more generous sets of nodes: a singular adjacency matrix keeps true ones out of the span."""
        given = (self._columns.span, self._columns.present, self._schema, self._limits)
        x = np.zeros((0, self._schema.width), np.float32)
        if not self._schema.multi_hot:
            yield (x := nodes.combinations(*given))
        if len(x) <= 4 * self._columns.span.rank:
            apart, self._rebuilder.is_dealt = words.separate(*given)
            if len(more := np.unique(np.concatenate([x, apart]), axis=0)) > len(x):
                yield more
        if not self._schema.multi_hot:
            yield nodes.combinations(*given, least=max(1000, 2 * len(x)))

    def _climber(self, x: np.ndarray) -> Climber:
        degrees = None if self._schema.degree is None else x[:, self._schema.columns[self._schema.degree]].argmax(1)
        first = self._network.convs[0]
        tables = 1 + len(self._network.edge_kinds) * first.mixes_edges
        self._limits.check(4 * len(x) * tables * sum(first.message.weight.shape))
        level = Level.of_nodes(self._network, x, np.zeros(len(x)) if degrees is None else degrees)
        return Climber(level, degrees, self._limits)

    # Each search returns whether the attack is over, or should go on with more candidates for nodes.

    def _by_span(self, climber: Climber) -> bool:
        span, tolerance = self._seen.span(1), _TOLERANCE * self._drift(climber)
        search = StarSearch(climber, span, tolerance)

        def attempt(patience: int, *, thorough: bool = False) -> bool:
            try:
                search.run(patience, thorough=thorough)
            finally:
                self._rebuilder.note(climber.level, search.stars or list(search.found))
            return bool(search.stars) and self._rebuilder.rebuild(climber.level, search.stars)

        if not self._rebuilder.can_count:
            attempt(8)
            return self._rebuilder.settle(bool(search.stars))
        is_hasty = bool(tolerance) and self._replay.is_possible  # since a wrong graph will be found out
        is_built = attempt(2 if is_hasty else 8)
        is_unsure = not is_built or (self.found.stopped == "uncounted" and not self._network.open)
        may_cover = not self._network.pooling or not (tolerance or span.noise)
        if (is_unsure and may_cover and self._by_cover(search)) or is_built:
            return True
        if attempt(5 if tolerance else 14, thorough=True):
            return True
        for _ in range(2 if span.noise or tolerance else 0):
            search.widen()
            if attempt(0):
                return True
        return self._rebuilder.is_near

    def _drift(self, climber: Climber) -> float:
        """How far a star's row moved during the local steps, as a share of its length."""
        if self._replay.steps == 1:
            return 0.0
        stars, path = padded(climber.starts([], 32)), self._replay.path
        first, last = (climber.level.under(network).rows_of(stars) for network in (path[0], path[-1]))
        return float((last - first).norm() / (first.norm() + 1e-30))

    def _by_cover(self, search: StarSearch) -> bool:
        """For rows that are only in the span as sums: the adjacency matrix is singular, or few nodes have a loss."""
        cover, level = SpanCover(search.climber, self._seen.span(1)), search.climber.level
        cover.run(3, list(search.found)[:600])
        if not cover.is_exact:
            return False
        stars = list(dict.fromkeys([*cover.with_dependents(), *search.found]))
        if not self._network.pooling:
            return self._rebuilder.rebuild_around_labels(level, stars, cover.likeliest(stars))
        return bool(whole := closed(stars)) and self._rebuilder.rebuild(level, whole)

    def _by_terms(self, climber: Climber) -> bool:
        """Under attention, the search starts with the main directions, which hold most of the gradient."""
        seen, rebuilder, stars = self._seen, self._rebuilder, list[Star]()
        noise = max(seen.noise, seen.rounding(self._network.convs[0].message))
        for main in [True] * self._network.convs[1].attends + [False]:
            search = TermRegression(climber, seen.last_convolution, seen.into_last_convolution(main=main), noise)
            if main or self._replay.steps > 1:  # what is left isn't random, and false stars would explain some of it
                search.significance *= 4
            search.run(2 if main else 3, stars)
            stars = search.stars
            if not self.found.neighbourhoods and not search.is_saturated:
                rebuilder.note(climber.level, stars)
        if search.is_saturated and self._least_left == 1:
            self.found.stopped = "too_narrow"
        if not stars or search.is_saturated or search.left > 0.9 * self._least_left:
            return False
        self._least_left, self.found.stopped = search.left, "noise" if seen.noise else "no_fit"
        rebuilder.note(climber.level, search.likeliest(stars := search.with_dependents()))
        if len(stars := closed(stars)) >= 0.8 * len(search.stars) and rebuilder.rebuild(climber.level, stars):
            return True
        return rebuilder.settle(search.is_exact or rebuilder.is_rough)

    def _by_dropped_rows(self, climber: Climber) -> bool:
        search = DroppedSearch(climber, self._seen.span(1))
        try:
            search.run(3)
        finally:
            if is_best := search.left < self._least_left:
                self._least_left, self.found.stopped = search.left, "partial"
                self._rebuilder.note(climber.level, list(search.found))
        if is_best and search.left < 0.1:
            self._rebuilder.rebuild_from_rows(climber.level, search.found, search.vectors)
        return search.left < 0.25
