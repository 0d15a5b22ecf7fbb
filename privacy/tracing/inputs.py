"""Gradients that tensors outside the model ask for. They carry no noise, so only a batch's own inputs get one."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.weak import WeakIdKeyDictionary

from privacy.core.sample_index import SampleAxis
from privacy.errors import PrivacyError
from privacy.tracing import probe, provenance
from privacy.tracing.batches import IssuedBatch
from privacy.tracing.graph import Graph
from privacy.tracing.tape import Site


class InputGradients:
    def __init__(self) -> None:
        self._given_for = WeakIdKeyDictionary()  # each tensor that got a gradient, with the batch that it was from

    def admitted(
        self,
        leaves: list[Tensor],
        graph: Graph,
        draw: IssuedBatch,
        rows: dict[Site, SampleAxis],
        void: Callable[[], None],
    ) -> list[Tensor]:
        """Those of `leaves` that the loader gave, or that have a row of their own for each example."""
        own = [leaf for leaf in leaves if draw.gave(leaf) or _has_own_rows(leaf, graph, draw, rows)]
        fresh = [
            one for one in leaves if provenance.is_followed(one) or (*one.shape[:1], draw.examples.count) == (1, 1)
        ]
        if len({*own, *fresh}) < len(leaves):
            warnings.warn(
                "A tensor outside the model requires a gradient and is shared by the examples. It gets none, as that "
                "would carry no noise. To train it, make it an nn.Parameter of the module.",
                stacklevel=2,
            )
        if any(self._given_for.setdefault(leaf, draw.identity) is not draw.identity for leaf in own):
            void()
            raise PrivacyError(
                "A tensor that got a gradient without noise from one batch is used again with another, so records "
                "reach later steps. Make it anew for each batch."
            )
        return own


def _has_own_rows(leaf: Tensor, graph: Graph, draw: IssuedBatch, rows: dict[Site, SampleAxis]) -> bool:
    """Its size doesn't tell: a shared tensor can be as long as the batch. So see which rows half the examples reach."""
    examples = draw.examples
    layouts = examples.layouts(leaf.shape, tuple(range(leaf.ndim)))
    sites = {GradientEdge(node, 0): rows[site] for node in graph.nodes if (site := getattr(node, "site", None)) in rows}
    if examples.count < 2 or not layouts or not sites:
        return False
    for site in graph.sites:
        site.sink = lambda *_: None
    reached = []
    for parity in (0, 1):
        chosen = torch.arange(examples.count) % 2 == parity
        cotangents = [probe.masked(probe.random_like(edge), axis, chosen) for edge, axis in sites.items()]
        (found,) = torch.autograd.grad(list(sites), [leaf], cotangents, retain_graph=True, allow_unused=True)
        if found is None or not (found := found.nan_to_num(0, 0, 0)).any():
            return False
        reached.append((found, chosen))
    axes = filter(None, (examples.rows(layout, leaf.shape) for layout in layouts))
    return any(not any(probe.masked(found, axis, ~chosen).any() for found, chosen in reached) for axis in axes)
