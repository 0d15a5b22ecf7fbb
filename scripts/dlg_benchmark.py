"""DLG and TabLeak beside GRAIN on Tox21, after a search for their best settings on the development molecules.

python scripts/dlg_benchmark.py --root DIR
"""

import argparse
import itertools
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from grain_benchmark import build, cases, gradient
from threadpoolctl import threadpool_limits

from attacks.graph import MOLECULES, dlg, grain, score_graph

RATES = {"adam": (0.03, 0.1, 0.3, 1.0), "lbfgs": (0.01, 0.1, 1.0)}


def measure(attack, model, graphs, schema):
    started = time.process_time()
    found = [attack(model, gradient(model, [graph]), schema, [len(graph.x)]) for graph in graphs]
    seconds = (time.process_time() - started) / len(graphs)
    scores = [vars(score_graph(graph, one.graph, schema)) for graph, one in zip(graphs, found, strict=True)]
    return {key: round(float(np.mean([one[key] for one in scores])), 3) for key in scores[0]} | {
        "seconds": round(seconds, 2)
    }


def main(options):
    tuning, schema, classes = cases("tox21", options.root, options.tuning, development=True)
    graphs, model, tried = (
        cases("tox21", options.root, options.count, development=False)[0],
        build(options.model, schema, classes),
        [],
    )
    for optimizer, distance in itertools.product(RATES, ("cosine", "squared")):
        for rate in RATES[optimizer]:
            settings = {"optimizer": optimizer, "distance": distance, "rate": rate}
            figures = measure(partial(dlg, **settings), model, tuning, schema)
            tried.append((figures["node_recall"] + figures["edge_recall"] + figures["gsm0"], len(tried), settings))
            print(settings, figures, flush=True)
    print("Chosen:", best := max(tried)[2])
    attacks = {
        "GRAIN": lambda *given: grain(*given[:3], prior=MOLECULES),
        "DLG, 300 steps": partial(dlg, **best),
        "DLG, 2,000 steps": partial(dlg, **best, steps=2000),
        "TabLeak, 10 runs of 300 steps": partial(dlg, **best, runs=10),
    }
    for name, attack in attacks.items():
        print(name, measure(attack, model, graphs, schema), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--model", default="gcn")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--tuning", type=int, default=5, help="development molecules")
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main(parser.parse_args())
