"""Remembering what the probes found, so that most steps need none."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from privacy.core.sample_index import SampleAxis, SampleIndex
from privacy.errors import PrivacyError
from privacy.tracing import probe
from privacy.tracing.graph import Graph
from privacy.tracing.independence import MixingError, require_independent
from privacy.tracing.layouts import Examples, Layout
from privacy.tracing.tape import OUTPUT, Site

_EVIDENCE = 6  # examples that must have been seen at a site before its layout is trusted
_FIRST_RECHECK = 16  # trusted layouts are probed again at this step, and at each fourfold of it
_MOST_PLANS = 256


@dataclass
class _Plan:
    """For one sequence of operations: each site's layouts that no probe has ruled out."""

    layouts: dict[int, list[Layout]] = field(default_factory=dict)
    seen: dict[int, int] = field(default_factory=dict)
    steps: int = 0
    recheck: int = _FIRST_RECHECK

    def recall(self, sites: dict[int, Site], examples: Examples) -> dict[Site, SampleAxis] | None:
        known = {}
        for position, site in sites.items():
            options = [examples.rows(layout, site.shape) for layout in self.layouts.get(position, [])]
            if not options or options[0] is None or self.seen[position] < _EVIDENCE:
                return None
            if not all(other and other.same(options[0]) for other in options[1:]):
                return None
            known[site] = options[0]
        return known

    def learn(self, sites: dict[int, Site], findings: dict[Site, probe.Finding]) -> None:
        for position, site in sites.items():
            found = findings[site]
            self.layouts[position] = [one for one in self.layouts.get(position, found.layouts) if one in found.layouts]
            self.seen[position] = self.seen.get(position, 0) + found.examples_seen


class Planner:
    """Gives the owners of every site's rows. They are never inferred from sizes alone."""

    def __init__(self, anchor: Tensor, batch_dim: int) -> None:
        self._anchor, self._batch_dim = anchor, batch_dim
        self._plans: dict[int, _Plan] = {}
        self.probed = False
        self.undecided = False  # a probe couldn't tell mixing from rounding or from randomness
        self.on_late_mixing: Callable[[], None] = lambda: None  # a kind of step that had passed turned out to mix
        self.irregular: list[str] = []  # what makes the latest kind of step need a probe each time

    def sample_axes(self, graph: Graph, gradient: Tensor | None, examples: Examples) -> dict[Site, SampleAxis]:
        if examples.count == 1:
            return {site: _single(site) for site in graph.sites if site.shape.numel()}
        edges, after = graph.frontier(examples)
        passed = {node.site for node in after if hasattr(node, "site")}
        sites = {at: site for at, site in enumerate(graph.sites) if site.shape.numel() and site not in passed}
        plan = self._plans.pop(key := hash((graph.signature(), tuple(sites))), None) or _Plan()
        self._plans[key] = plan
        if len(self._plans) > _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        plan.steps += 1
        # In a batch of graphs, rows move along edges, and the loader has checked that those stay within a graph.
        moves = set() if examples.nodes is not None else graph.routed_dims(after)
        moves |= {True} if any(call.packs for call in graph.calls) else set()  # rows are then sorted by length
        known = plan.recall(sites, examples) if plan.steps < plan.recheck else None
        if known is not None and not _routed(moves, known):
            return known
        try:
            if not plan.layouts:
                probe.require_no_pairs(edges, after, examples.count)
            findings = self._probe(graph, gradient, examples, edges, after, list(sites.values()), moves)
        except MixingError:
            if plan.layouts:
                plan.recheck = 0
                self.on_late_mixing()
            raise
        plan.learn(sites, findings)
        plan.recheck *= 4 if plan.steps >= plan.recheck else 1
        rows = {site: found.rows for site, found in findings.items()}
        self.probed = True
        self.irregular = [site.name for at, site in sites.items() if not plan.layouts[at]]
        if not self.irregular and _routed(moves, rows):
            self.irregular = ["an operation that picks rows by data"]
        return rows

    def _probe(
        self,
        graph: Graph,
        gradient: Tensor | None,
        examples: Examples,
        edges: list[GradientEdge],
        after: set[Any],
        sites: list[Site],
        moves: set[bool],
    ) -> dict[Site, probe.Finding]:
        refusals: list[PrivacyError] = []
        for seeds in probe.guesses(edges, examples, self._batch_dim):
            try:
                findings = probe.find_owners(sites, seeds, examples, self._anchor)
                regular = {site: found.rows for site, found in findings.items() if _is_regular(found)}
                if any(site.name == OUTPUT and not found.layouts for site, found in findings.items()):
                    raise probe.no_rows(next((site.name for site in sites if site.call is None), OUTPUT))
                if _routed(moves, regular):  # inner rows may move when the batch changes; the outputs may not
                    regular = {site: rows for site, rows in regular.items() if site.use is None}
                undecided = not _require_independent(graph, findings, regular)
            except PrivacyError as refusal:
                refusals.append(refusal)
                continue
            probe.require_separable(graph, gradient, seeds, examples.count)
            probe.require_linear_after_pooling(after, seeds, examples.count)
            self.undecided |= undecided
            return findings
        raise refusals[0]


def _require_independent(graph: Graph, findings: dict[Site, probe.Finding], regular: dict[Site, SampleAxis]) -> bool:
    """The forward probe of each call. Returns False if one is left undecided."""
    is_decided, probed, unprobed = True, set(), set()
    for call in graph.calls:
        seen = [site for site, found in findings.items() if site.call is call and found.examples_seen]
        if own := {site: rows for site, rows in regular.items() if site.call is call and site.number >= 0}:
            is_decided &= require_independent(call, own)
            probed.add(call.function)
        elif any(site.number < 0 for site in seen):  # only the gradient of its input is used
            unprobed.add(call.function)
        elif seen:
            raise probe.no_rows(OUTPUT)
    return is_decided and unprobed <= probed


def _is_regular(found: probe.Finding) -> bool:
    return bool(found.layouts) and found.examples_seen > 0 and found.rows.dim is not None


def _routed(moves: set[bool], rows: dict[Site, SampleAxis]) -> bool:
    return True in moves or (bool(moves) and any(one.dim != 0 for one in rows.values()))


def _single(site: Site) -> SampleAxis:
    """With one example in the batch, every row is its own."""
    dim = site.dims[0] if site.dims else None
    return SampleAxis(dim, SampleIndex(1, 1 if dim is None else site.shape[dim]))
