"""How often and how fast GRAIN recovers graphs, on one core.

    python scripts/grain_benchmark.py --root DIR [--data tox21 ...] [--models gcn ...] [--batch 4] [--development]
        [--local-steps 5 --lr 0.01] [--standardise] [--labelled 0.5] [--dropout 0.5]

DIR holds the files that docs/graphs.md lists. Design choices were made on the development cases, which share no
molecule and no starting node with the reported ones. The time limit is in CPU seconds.
"""

import argparse
import copy
import math
import resource
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import binomtest
from threadpoolctl import threadpool_limits
from torch_geometric.data import Batch

from attacks.graph import MOLECULES, grain, score_batch, score_leak
from attacks.graph.limits import Limits
from privarena.data import molecules, networks
from privarena.data.tables import read_table
from privarena.models import GCN, GINE, PaperGAT, PaperGCN, StockGNN

LABELS = {"tox21": "SR-p53", "clintox": "CT_TOX", "bbbp": "p_np"}
WORDS = {"citeseer": 3703, "cora": 1433}
SOCIAL = {"gender": 2, "public": 2, "age": 80, "region": 180, "height": 100, "weight": 120, "job": 265}
MODELS = {
    "gcn": partial(GCN, width=300, layers=2, pool="mean"),
    "gat": partial(GCN, width=300, layers=2, pool="mean", heads=2),
    "paper_gcn": partial(PaperGCN, width=300),
    "paper_gat": partial(PaperGAT, width=300),
    "gcn3": partial(GCN, width=128, layers=3),
    "pyg_gcn": partial(StockGNN, width=300, layers=2),
    "pyg_gat": partial(StockGNN, width=300, layers=2, heads=2),
    "gine": partial(GINE, width=300, layers=2, edge_dim=7),
    "gine_no_encoder": partial(GINE, width=300, layers=2, edge_dim=7, encoder=False),
    "gat_bonds": partial(GCN, width=300, layers=2, pool="mean", heads=2, edge_dim=7),
}


def cases(name, root, count, development, bonds=False):
    """Graphs with their labels as `y`, their schema, and the number of classes."""
    random = np.random.default_rng(int(development))
    if name in LABELS:
        table = read_table(root / f"{name}.csv", ["smiles"])
        rows = list(zip(table.column("smiles"), table.column(LABELS[name]), strict=True))
        rows, graphs = [row for number, row in enumerate(rows) if (number % 4 == 0) == development], []
        for smiles, label in (rows[number] for number in random.permutation(len(rows))):
            if len(graphs) < count and (molecule := molecules.parsed(smiles)):
                graphs.append(molecules.graph_of(molecule, bonds=bonds))
                graphs[-1].y = torch.full([len(graphs[-1].x)], int(label or 0))
        return graphs, replace(molecules.SCHEMA, edge_fields=molecules.BOND_FIELDS if bonds else {}), 2
    if name in WORDS:
        files = root / f"{name}_nodes.csv", root / f"{name}_edges.csv"
        network = networks.read(*files, "label", [], {"words": WORDS[name]}, ["node", "source", "target"])
    else:
        network = networks.generate(4000, SOCIAL)
    graphs = []
    for start in random.permutation(len(network.columns)).tolist():
        size = 10 + len(graphs) * 7 % 31
        if len(graphs) < count and (start % 4 == 0) == development:
            nodes = network.around(start, size, random, set())
            graphs += [network.subgraph(nodes, 40)] if len(nodes) == size else []
    return graphs, network.schema(40), int(network.labels.max()) + 1


def gradient(model, graphs, per_node=False, labelled=1):
    batch = Batch.from_data_list(graphs)
    logits, labels = model(batch.x, batch.edge_index, batch.batch, batch.edge_attr), batch.y
    used = torch.randperm(len(labels))[: math.ceil(labelled * len(labels))] if labelled < 1 else slice(None)
    model.zero_grad()
    F.cross_entropy(*((logits[used], labels[used]) if per_node else (logits, labels[batch.ptr[:-1]]))).backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def shared(model, graphs, options):
    """A gradient, or the change in the weights over several steps of SGD."""
    if options.local_steps == 1:
        return gradient(model, graphs, options.per_node, options.labelled)
    client, size = copy.deepcopy(model), options.local_batch or len(graphs)
    optimizer = torch.optim.SGD(client.parameters(), options.lr)
    for step in range(options.local_steps):
        start = step * size % len(graphs)
        gradient(client, graphs[start : start + size], options.per_node, options.labelled)
        optimizer.step()
    return {name: one - client.state_dict()[name] for name, one in model.state_dict().items()}


def build(name, schema, classes, per_node=False, dropout=0):
    torch.manual_seed(0)
    model = MODELS[name]((None, schema.width), classes, **{"dropout": dropout} if dropout else {})
    if per_node:
        model.pool = Unpooled()
    return model


class Unpooled(torch.nn.Module):
    def forward(self, x, batch):
        return x


def train(model, graphs, epochs, per_node):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for start in list(range(0, len(graphs), 32)) * epochs:
        gradient(model, graphs[start : start + 32], per_node)
        optimizer.step()


def share(hits):
    if not len(hits):
        return "–"
    low, high = binomtest(int(sum(hits)), len(hits)).proportion_ci(method="wilson")
    return f"{np.mean(hits):.1%} ({low:.0%}–{high:.0%}) of {len(hits)}"


def measure(data, name, options):
    count, bonds = options.count + 1000 * bool(options.epochs), "edge_dim" in MODELS[name].keywords
    graphs, schema, classes = cases(data, options.root, count, options.development, bonds)
    if options.standardise:
        x = torch.cat([graph.x for graph in cases(data, options.root, 1000, development=True)[0]])
        schema = replace(schema, mean=x.mean(0), std=x.std(0))
        for graph in graphs:
            graph.x = schema.standardised(graph.x)
    model = build(name, schema, classes, options.per_node, options.dropout)
    scores, leaks, seconds, stops = [], [], [], Counter()
    train(model, graphs[options.count :], options.epochs, options.per_node)
    graphs, prior = graphs[: options.count], MOLECULES if data in LABELS and not options.no_prior else None
    for start in range(0, len(graphs), options.batch):
        own = graphs[start : start + options.batch]
        given, before = shared(model, own, options), time.process_time()
        if options.noise:
            size = sum(one.square().sum() for one in given.values()).sqrt()
            given = {key: one / size + options.noise * torch.randn_like(one) for key, one in given.items()}
        steps = {"local_steps": options.local_steps, "lr": options.lr, "graph_count": len(own)}
        found = grain(model, given, schema, time_limit=options.time_limit, prior=prior, **steps)
        seconds.append(time.process_time() - before)
        scores += [score for _, score in score_batch(own, found.graphs, schema)]
        leaks.append(score_leak(own, found, schema))
        stops[found.stopped] += 1
        exact = [score.exact for score in scores[-len(own) :]]
        for word in ("unique", "likely"):
            stops[word] += getattr(found, word) is True
            stops[f"{word} but wrong"] += getattr(found, word) is True and not all(exact)
        is_random = options.per_node or options.noise or options.dropout
        if found.stopped == "solved" and len(own) == 1 and not (exact[0] or is_random):
            found.graph.y = own[0].y[:1].expand(len(found.graph.x))
            again = shared(model, [found.graph], options)
            gaps = [(one - given[key]).norm() / (one.norm() + 1e-30) for key, one in again.items() if one.ndim == 2]
            stops["wrong, with the same gradient" if max(gaps) < 1e-3 else "wrong, with another gradient"] += 1
        if options.verbose and (not all(exact) or seconds[-1] > 1):
            print(start, [len(one.x) for one in own], exact, found.stopped, found.unique, f"{seconds[-1]:.2f} s")
    exact, sizes = np.array([score.exact for score in scores]), np.array([len(graph.x) for graph in graphs])
    means = {key: round(float(np.mean([vars(one)[key] for one in scores])), 3) for key in list(vars(scores[0]))[1:]}
    leaked = {key: round(float(np.mean([vars(one)[key] for one in leaks])), 3) for key in vars(leaks[0])}
    print(f"{data} {name}: exact {share(exact)}; up to 15 nodes {share(exact[sizes <= 15])};", end=" ")
    print(f"16-25 {share(exact[(sizes > 15) & (sizes <= 25)])}; above 25 {share(exact[sizes > 25])}")
    print(f"  CPU seconds: mean {np.mean(seconds):.2f}, median {np.median(seconds):.2f}; {dict(+stops)}")
    print(f"  graphs: {means}\n  named nodes and neighbourhoods: {leaked}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--data", nargs="+", default=["tox21"], choices=[*LABELS, *WORDS, "social"])
    parser.add_argument("--models", nargs="+", default=list(MODELS)[:4], choices=list(MODELS))
    parser.add_argument("--count", type=int, default=200, help="graphs")
    parser.add_argument("--batch", type=int, default=1, help="graphs in one gradient")
    parser.add_argument("--epochs", type=int, default=0, help="of training first, on 1,000 other graphs")
    parser.add_argument("--noise", type=float, default=0, help="added to each entry, after scaling to norm 1")
    parser.add_argument("--local-steps", type=int, default=1, help="of SGD, after which the client sends its weights")
    parser.add_argument("--local-batch", type=int, help="graphs in each local step, if not all of the client's")
    parser.add_argument("--lr", type=float, default=0.01, help="of the local steps")
    parser.add_argument("--labelled", type=float, default=1, help="with --per-node, the share of nodes in the loss")
    parser.add_argument("--dropout", type=float, default=0)
    parser.add_argument("--time-limit", type=float, default=10)
    for flag in ("--development", "--per-node", "--no-prior", "--standardise", "--verbose"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    Limits.clock = staticmethod(time.process_time)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for data in options.data:
            for name in options.models:
                measure(data, name, options)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
