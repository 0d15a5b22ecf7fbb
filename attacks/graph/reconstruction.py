"""What an attack found, and why it found no more."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch_geometric.data import Data


@dataclass
class Reconstruction:
    """What `grain` found. Only `stopped == "solved"` means that it accounts for the whole gradient.

    Attributes:
        stopped: "solved". "approximate", where a graph fits as well as local steps or dropout allow, and can't be
            checked, or fits only one layer's gradient. "uncounted", where the neighbourhoods are known but not how
            often each occurs, and the graph is the smallest with them all. "partial", where some nodes or
            neighbourhoods leak and they make up no whole graph. "no_fit", where the search ran out, or "noise" if the
            gradient was noisy. "too_narrow", where a layer has fewer units than the client has distinct neighbourhoods.
            "time_limit" or "memory_limit".
        values: for each column of x, whether some node has it.
        nodes: distinct rows of x. Before any neighbourhood is found they are candidates, and many may be false.
        neighbourhoods: each a node and then its neighbours, as row numbers in `nodes`.
        graphs: one for each graph in the client's batch. Unless solved, they are guesses.
        unique: False if other graphs with as many nodes give the same gradient. True if no other graph of any size was
            found to, which takes one graph, a sum over its nodes, and no noise. None otherwise.
        noise: the estimated noise in one entry of the gradient.
        likely: whether it is solved, and no other graph with as many nodes was found to give the same gradient.
        reason: why the graphs may not be the client's. It is empty if they are `unique`.
        neighbourhood_edges: where edges have features, each neighbourhood's `edge_attr`, with a row for each neighbour.
    """

    stopped: str
    values: Tensor
    nodes: Tensor
    neighbourhoods: list[tuple[int, ...]] = field(default_factory=list)
    graphs: list[Data] = field(default_factory=list)
    unique: bool | None = None
    noise: float = 0.0
    seconds: float = 0.0
    likely: bool = False
    reason: str = ""
    neighbourhood_edges: list[Tensor] = field(default_factory=list)

    @cached_property
    def graph(self) -> Data | None:
        """All of `graphs` as one, or None if there are none."""
        if not self.graphs:
            return None
        starts = itertools.accumulate((len(graph.x) for graph in self.graphs), initial=0)
        edges = [graph.edge_index + start for graph, start in zip(self.graphs, starts, strict=False)]
        edge_attr = None if self.graphs[0].edge_attr is None else torch.cat([one.edge_attr for one in self.graphs])
        return Data(
            x=torch.cat([graph.x for graph in self.graphs]), edge_index=torch.cat(edges, 1), edge_attr=edge_attr
        )
