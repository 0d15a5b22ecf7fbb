"""How often and how fast GRAIN recovers graphs, on one core.

    python scripts/grain_benchmark.py --root DIR [--data tox21 ...] [--models gcn ...] [--batch 4] [--development]

DIR holds the files that docs/graphs.md lists. Design choices were made on the development cases, which share no
molecule and no starting node with the reported ones.
"""

import argparse
import resource
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import binomtest
from threadpoolctl import threadpool_limits
from torch_geometric.data import Batch

from attacks.graph import MOLECULES, grain, score_batch
from privarena.data import molecules, networks
from privarena.data.tables import read_table
from privarena.models import GCN, PaperGAT, PaperGCN

LABELS = {"tox21": "SR-p53", "clintox": "CT_TOX", "bbbp": "p_np"}
WORDS = {"citeseer": 3703, "cora": 1433}
SOCIAL = {"gender": 2, "public": 2, "age": 80, "region": 180, "height": 100, "weight": 120, "job": 265}
MODELS = {
    "gcn": lambda shape, classes: GCN(shape, classes, 300, 2, "mean"),
    "gat": lambda shape, classes: GCN(shape, classes, 300, 2, "mean", heads=2),
    "paper_gcn": lambda shape, classes: PaperGCN(shape, classes, 300),
    "paper_gat": lambda shape, classes: PaperGAT(shape, classes, 300),
    "gcn3": lambda shape, classes: GCN(shape, classes, 128, 3),
}


def cases(name, root, count, development):
    """Graphs with their labels as `y`, their schema, and the number of classes."""
    random = np.random.default_rng(int(development))
    if name in LABELS:
        table = read_table(root / f"{name}.csv", ["smiles"])
        rows = list(zip(table.column("smiles"), table.column(LABELS[name]), strict=True))
        rows, graphs = [row for number, row in enumerate(rows) if (number % 4 == 0) == development], []
        for smiles, label in (rows[number] for number in random.permutation(len(rows))):
            if len(graphs) < count and (molecule := molecules.parsed(smiles)):
                graphs.append(molecules.graph_of(molecule))
                graphs[-1].y = torch.full([len(graphs[-1].x)], int(label or 0))
        return graphs, molecules.SCHEMA, 2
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


def gradient(model, graphs, per_node=False):
    batch = Batch.from_data_list(graphs)
    labels = batch.y if per_node else batch.y[batch.ptr[:-1]]
    model.zero_grad()
    F.cross_entropy(model(batch.x, batch.edge_index, batch.batch), labels).backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def build(name, schema, classes, per_node=False):
    torch.manual_seed(0)
    model = MODELS[name]((None, schema.width), classes)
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
    graphs, schema, classes = cases(
        data, options.root, options.count + 1000 * bool(options.epochs), options.development
    )
    model, scores, seconds, stops = build(name, schema, classes, options.per_node), [], [], Counter()
    train(model, graphs[options.count :], options.epochs, options.per_node)
    graphs, prior = graphs[: options.count], MOLECULES if data in LABELS and not options.no_prior else None
    for start in range(0, len(graphs), options.batch):
        own = graphs[start : start + options.batch]
        given, before = gradient(model, own, options.per_node), time.process_time()
        if options.noise:
            size = sum(one.square().sum() for one in given.values()).sqrt()
            given = {key: one / size + options.noise * torch.randn_like(one) for key, one in given.items()}
        found = grain(model, given, schema, time_limit=options.time_limit, prior=prior)
        seconds.append(time.process_time() - before)
        scores += [score for _, score in score_batch(own, found.graphs, schema)]
        stops[found.stopped] += 1
        exact = [score.exact for score in scores[-len(own) :]]
        stops["unique"] += found.unique is True
        stops["unique but wrong"] += found.unique is True and not all(exact)
        if found.stopped == "solved" and len(own) == 1 and not (exact[0] or options.per_node or options.noise):
            found.graph.y = own[0].y[:1].expand(len(found.graph.x))
            gaps = [
                (one - given[key]).norm() / (one.norm() + 1e-30) for key, one in gradient(model, [found.graph]).items()
            ]
            stops["wrong, with the same gradient" if max(gaps) < 1e-3 else "wrong, with another gradient"] += 1
        if options.verbose and (not all(exact) or seconds[-1] > 1):
            print(start, [len(one.x) for one in own], exact, found.stopped, found.unique, f"{seconds[-1]:.2f} s")
    exact, sizes = np.array([score.exact for score in scores]), np.array([len(graph.x) for graph in graphs])
    means = {key: round(float(np.mean([vars(one)[key] for one in scores])), 3) for key in list(vars(scores[0]))[1:]}
    print(f"{data} {name}: exact {share(exact)}; up to 15 nodes {share(exact[sizes <= 15])};", end=" ")
    print(f"16-25 {share(exact[(sizes > 15) & (sizes <= 25)])}; above 25 {share(exact[sizes > 25])}")
    print(
        f"  CPU seconds: mean {np.mean(seconds):.2f}, median {np.median(seconds):.2f}; {dict(+stops)}\n  {means}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--data", nargs="+", default=["tox21"], choices=[*LABELS, *WORDS, "social"])
    parser.add_argument("--models", nargs="+", default=list(MODELS)[:4], choices=list(MODELS))
    parser.add_argument("--count", type=int, default=200, help="graphs")
    parser.add_argument("--batch", type=int, default=1, help="graphs in one gradient")
    parser.add_argument("--epochs", type=int, default=0, help="of training first, on 1,000 other graphs")
    parser.add_argument("--noise", type=float, default=0, help="added to each entry, after scaling to norm 1")
    parser.add_argument("--time-limit", type=float, default=10)
    for flag in ("--development", "--per-node", "--no-prior", "--verbose"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for data in options.data:
            for name in options.models:
                measure(data, name, options)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
