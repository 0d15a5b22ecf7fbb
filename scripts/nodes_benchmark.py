"""Private node classification: its accuracy, the attacks on its links, and its cost on a large graph.

    python scripts/nodes_benchmark.py PART --root DATA

PART is accuracy, nodes, attacks or scale. DATA holds the node and edge files of Cora and CiteSeer.
"""

import argparse
import resource
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

from attacks import links
from attacks.audit import one_run_audit
from attacks.membership import score_membership
from privacy.graphs import EdgeAggregator, fit_edge_private, fit_node_private
from privarena.data import nodes
from privarena.models import nodes as networks

WORDS = {"cora": 1433, "citeseer": 3703}
DELTA = 1e-5


def _splits(root: Path, name: str, count: int, share: float = 0.75):
    """The graph once for each random split. All the labelled nodes that aren't trained on are for testing."""
    source = nodes.load(f"{name}_nodes.csv", f"{name}_edges.csv", str(root), words={"words": WORDS[name]}, sizes=[])
    for seed in range(count):
        yield _split(Data(x=source.x, y=source.labels, edge_index=source.edge_index), seed, share)


def _split(data: Data, seed: int, share: float = 0.75) -> Data:
    order = np.random.default_rng(seed).permutation(np.flatnonzero(data.y >= 0))
    data.train_mask = torch.zeros(len(data.y), dtype=torch.bool)
    data.train_mask[order[: round(share * len(order))]] = True
    return data


def _accuracy(probabilities: torch.Tensor, data: Data) -> float:
    return float((probabilities.argmax(1) == data.y)[~data.train_mask & (data.y >= 0)].double().mean())


def _gcn(data: Data):
    """As a run's baseline is trained."""
    torch.manual_seed(0)
    model = networks.gcn((None, data.x.shape[1]), int(data.y.max()) + 1, 32, 2, 0.5)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    networks.train(model, optimizer, data.x, data.edge_index, data.train_mask, data.y[data.train_mask], 40).double()
    return lambda x: model(x.double(), data.edge_index).softmax(1).detach()


def _show(title: str, found: dict[str, list[float]]) -> None:
    cells = (f"{name} {100 * np.mean(own):.1f} ± {100 * np.std(own, ddof=1):.1f}" for name, own in found.items())
    print(f"{title}: {'; '.join(cells)}", flush=True)


def _capped(count: int, degree: int, classes: int, width: int) -> Data:
    """Each node lists `degree` recipients, four in five of them of its own class."""
    random, y = torch.Generator().manual_seed(0), torch.arange(count) % classes
    senders = torch.arange(count).repeat_interleave(degree)
    alike = classes * torch.randint(count // classes, senders.shape, generator=random) + y[senders]
    anyone = torch.randint(count, senders.shape, generator=random)
    receivers = torch.where(torch.rand(senders.shape, generator=random) < 0.8, alike, anyone)
    x = torch.randn(count, width, generator=random) + torch.eye(classes, width)[y]
    return Data(x=x, y=y, edge_index=torch.stack([senders, receivers]))


def accuracy(root: Path, splits: int) -> None:
    grid = [(epsilon, 1) for epsilon in (1, 2, 4, 8)] + [(8, 2)]
    for name, share in (("cora", 0.75), ("citeseer", 0.75), ("cora", 0.05)):
        found = defaultdict(list)
        for data in _splits(root, name, splits, share):
            for epsilon, hops in grid:
                model = fit_edge_private(data, epsilon=epsilon, delta=DELTA, hops=hops)
                found[f"ε = {epsilon}, hops = {hops}"].append(_accuracy(model.predict(data.x), data))
            found["no edges"].append(_accuracy(model.predict(data.x, use_edges=False), data))
            found["GCN"].append(_accuracy(_gcn(data)(data.x), data))
        _show(f"{name}, {share:.0%} for training", found)


def node_privacy(root: Path, splits: int) -> None:
    generated = [_split(_capped(6000, 8, 4, 16), seed) for seed in range(splits)]
    for title, graphs, cap in (("cora", _splits(root, "cora", splits), 168), ("generated", generated, 8)):
        found = defaultdict(list)
        for data in graphs:
            settings = {"delta": DELTA, "classes": int(data.y.max()) + 1, "directed": title == "generated"}
            for hops in (0, 1):
                model = fit_node_private(data, epsilon=8, hops=hops, max_degree=cap, **settings)
                found[f"ε = 8, hops = {hops}"].append(_accuracy(model.predict(data.x), data))
        _show(f"{title}, max_degree = {cap}", found)


def attacks(root: Path, splits: int) -> None:
    """On one split."""
    data = next(_splits(root, "cora", 1))
    planted, x = data.clone(), data.x.double()
    planted.edge_index = (canaries := links.plant_canary_edges(data.edge_index, data.train_mask, 600)).edge_index
    many, few = (links.candidate_pairs(data.edge_index, len(x), count) for count in (5000, 200))
    matched = links.candidate_pairs(data.edge_index, len(x), 5000, classes=data.y)

    def line(title: str, predict, canary_scores: np.ndarray) -> None:
        aucs = (score_membership(links.link_stealing(predict(x), pairs), truth).auc for pairs, truth in (many, matched))
        stealing = "{:.3f} ({:.3f} in the same classes)".format(*aucs)
        teller = score_membership(links.linkteller(predict, x, few[0]), few[1]).auc
        audit = one_run_audit(canary_scores, canaries.included)
        print(f"{title}: link stealing {stealing}, LinkTeller {teller:.3f}, ε ≥ {audit.epsilon(DELTA):.2f}")

    line("GCN", _gcn(data), links.linkteller(_gcn(planted), x, canaries.pairs))
    for epsilon in (8, 4, 1):
        model, audited = (fit_edge_private(one, epsilon=epsilon, delta=DELTA) for one in (data, planted))
        line(f"ε = {epsilon}", model.predict, links.score_canary_edges(audited, data.edge_index, canaries.pairs))
    line("No edges", lambda x: model.predict(x, use_edges=False), np.zeros(len(canaries.included)))


def scale(root: Path, splits: int) -> None:
    """100,000 nodes, with 64 features and 10 classes, and a million undirected edges."""
    data, started = _split(_capped(100_000, 10, 10, 64), 0), time.process_time()

    def line(title: str) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{title}: {time.process_time() - started:.1f} CPU seconds; the process peaks at {peak:.2f} GB")

    EdgeAggregator(data.edge_index, len(data.x), epsilon=4, delta=1e-7).sum(data.x)
    line("One hop of width 64")
    started = time.process_time()
    model = fit_edge_private(data, epsilon=4, delta=1e-7)
    own, floor = (_accuracy(model.predict(data.x, use_edges=edges), data) for edges in (True, False))
    line(f"The whole fit, with accuracy {own:.1%} ({floor:.1%} with no edges)")


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "nodes": node_privacy, "attacks": attacks, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--root", type=Path, default=Path())
    parser.add_argument("--splits", type=int, default=5)
    given = parser.parse_args()
    parts[given.part](given.root, given.splits)
