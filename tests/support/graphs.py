"""Users' graph models, and small graphs to attack them with."""

import networkx as nx
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data

from attacks.graph import FeatureSchema
from privarena.data.molecules import SCHEMA, graph_of, parsed
from privarena.models import GCN, PaperGAT, PaperGCN

ASPIRIN, CAFFEINE, NICOTINE = "CC(=O)Oc1ccccc1C(=O)O", "Cn1cnc2c1c(=O)n(C)c(=O)n2C", "CN1CCCC1c1cccnc1"
PLAIN = FeatureSchema({"colour": 6, "shape": 5, "degree": 8}, degree="degree")
W = SCHEMA.width


class Stack(nn.Module):
    def __init__(self, convs, head, pool=pyg.global_mean_pool, act=F.relu, last=True, between=None):
        super().__init__()
        self.convs, self.head, self.pool, self.act, self.last = nn.ModuleList(convs), head, pool, act, last
        self.between = between or nn.Identity()

    def forward(self, x, edge_index, batch):
        for conv in self.convs:
            x = self.between(conv(x, edge_index))
            x = self.act(x) if self.last or conv is not self.convs[-1] else x
        return self.head(self.pool(x, batch) if self.pool else x)


class Residual(nn.Module):
    """An encoder, skips, a norm, in-place activations, every layer's state, and an MLP head."""

    def __init__(self):
        super().__init__()
        self.encode, self.norm = nn.Linear(W, 128), nn.LayerNorm(128)
        self.convs = nn.ModuleList(pyg.GCNConv(128, 128) for _ in range(2))
        self.head = nn.Sequential(nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 3))

    def forward(self, x, edge_index, batch):
        first = self.encode(x)
        first = self.norm(first + F.relu(self.convs[0](first, edge_index), inplace=True))
        second = first + F.relu(self.convs[1](first, edge_index), inplace=True)
        return self.head(pyg.global_add_pool(torch.cat([first, second], 1), batch)).log_softmax(1)


def pair(kind, width=128, features=W, **options):
    return [kind(features, width, **options), kind(width, width, **options)]


def gcn(features=W, classes=2, width=128, **options):
    return Stack(pair(pyg.GCNConv, width, features), nn.Linear(width, classes), **options)


def _gin(before, after):
    return pyg.GINConv(nn.Sequential(nn.Linear(before, after), nn.ReLU(), nn.Linear(after, after)), eps=0.3)


MODELS = {
    "gcn": gcn,
    "gat": lambda: GCN((None, W), 2, 128, 2, "mean", heads=2),
    "three_layers_and_a_sum": lambda: GCN((None, W), 2, 128, 3),
    "paper_gcn": lambda: PaperGCN((None, W), 2, 200),
    "paper_gat": lambda: PaperGAT((None, W), 2, 100),
    "no_last_activation": lambda: Stack([*pair(pyg.GCNConv), pyg.GCNConv(128, 64)], nn.Linear(64, 2), last=False),
    "sage": lambda: Stack(pair(pyg.SAGEConv), nn.Linear(128, 5)),
    "graph_conv": lambda: Stack(pair(pyg.GraphConv), nn.Linear(128, 2, bias=False), act=F.gelu),
    "gin": lambda: Stack(pair(_gin), nn.Linear(128, 2), pyg.global_add_pool),
    "residual": Residual,
    "batch_norm_in_eval": lambda: gcn(between=nn.BatchNorm1d(128)).eval(),
    "sequential": lambda: pyg.Sequential(
        "x, edge_index, batch",
        [
            *((pyg.GCNConv(W, 128), "x, edge_index -> x"), nn.ReLU(inplace=True)),
            *((pyg.GCNConv(128, 128), "x, edge_index -> x"), nn.ReLU(inplace=True)),
            *((pyg.global_mean_pool, "x, batch -> x"), nn.Linear(128, 2)),
        ],
    ),
}


def molecule(smiles, bonds=False):
    return graph_of(parsed(smiles), bonds=bonds)


def coloured(graph, seed=0, schema=PLAIN):
    """A networkx graph with random features."""
    random, adjacency = np.random.default_rng(seed), torch.from_numpy(nx.to_numpy_array(graph, dtype=int))
    parts = [
        torch.from_numpy(random.random((len(graph), width)) < 0.03)
        if name in schema.multi_hot
        else F.one_hot(
            adjacency.sum(1) if name == schema.degree else torch.from_numpy(random.integers(width, size=len(graph))),
            width,
        )
        for name, width in schema.fields.items()
    ]
    return Data(x=torch.cat(parts, 1).float(), edge_index=adjacency.nonzero().T)


def gradient(model, *graphs, labels=None):
    batch = Batch.from_data_list([Data(graph.x, graph.edge_index, graph.edge_attr) for graph in graphs])
    edges = {} if batch.edge_attr is None else {"edge_attr": batch.edge_attr}
    logits = model(batch.x, batch.edge_index, batch=batch.batch, **edges)
    loss = F.cross_entropy(logits, torch.arange(len(logits)) % 2 if labels is None else labels)
    return dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, list(model.parameters())), strict=True))


def same(one, other):
    """Isomorphism by networkx alone, apart from the product's scoring."""
    graphs = []
    for data in (one, other):
        graphs.append(graph := nx.Graph())
        graph.add_nodes_from((node, {"x": row.tolist()}) for node, row in enumerate(data.x))
        kinds = [None] * data.num_edges if data.edge_attr is None else data.edge_attr.tolist()
        graph.add_edges_from(
            (*ends, {"kind": kind}) for ends, kind in zip(data.edge_index.T.tolist(), kinds, strict=True)
        )
    return nx.is_isomorphic(*graphs, node_match=dict.__eq__, edge_match=dict.__eq__)
