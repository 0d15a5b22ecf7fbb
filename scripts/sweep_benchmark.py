"""The membership attacks' strength, and the cost of the runner, of a second worker and of a large report.

    python scripts/sweep_benchmark.py attacks|runner|workers|report [--root DIR]

DIR holds Fashion-MNIST. Run `workers` on an idle machine.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd


def timed(*words):
    started = time.perf_counter()
    command, one_thread = [sys.executable, "-m", "privarena", *words], os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=one_thread, check=True, capture_output=True)
    return time.perf_counter() - started


def attacks(out, root):
    seconds = timed("run", "experiment=membership", f"out={out}", *([f"data.root={root}"] if root else []))
    table = pd.read_csv(f"{out}/results.csv")
    rates = table["ordinary.tpr_at_fpr.0.001"]
    table["times loss"] = rates / rates[table.attack == "loss"].item()
    columns = ["attack", "settings", "accuracy", "auc", rates.name, "ordinary.tpr_at_fpr.0.01", "times loss"]
    print(table[columns].to_string(), f"{seconds:.0f} s in all", sep="\n")


def runner(out, _):
    """What a further job adds, less its own training and attack."""
    for defense in ("none", "disk"):
        costs = []
        for count in (2, 22):
            folder = f"{out}/{defense}{count}"
            seconds = timed("run", "-m", f"defense={defense}", "epochs=1", f"seed=range({count})", f"out={folder}")
            costs.append(seconds - pd.read_csv(f"{folder}/results.csv").seconds.sum())
        print(f"{defense}: {(costs[1] - costs[0]) / 20:.2f} s for each job")


def workers(out, _):
    sweep = ["run", "-m", "defense=disk", "epochs=600", "seed=range(8)"]
    one = timed(*sweep, f"out={out}/one")
    two = timed(*sweep, f"out={out}/two", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    print(f"One worker {one:.0f} s, two {two:.0f} s: {one / two:.2f} times as fast")


def report(out, _):
    """Copies of 20 real runs, under 10 learning rates and 5 seeds, each with a ledger entry of its own."""
    sweep = "-m defense=dp_sgd,disk epsilon=1,2,3,5,8 attack=loss,one_run epochs=2 lr=0.01"
    timed("run", *sweep.split(), f"out={out}/few")
    stored = [path.read_text() for path in Path(out, "few").rglob("result.json")]
    for number, (text, rate, seed) in enumerate(itertools.product(stored, range(1, 11), range(5))):
        result = json.loads(text)
        result["config"]["seed"], result["config"]["defense"]["optimizer"]["lr"] = seed, rate / 1000
        result["id"], result["release"] = str(number), f"{result['release']}{rate}-{seed}"
        result["privacy"]["ledger"]["entries"][0]["id"] += f"{rate}-{seed}"
        (folder := Path(out, "many", "runs", str(number))).mkdir(parents=True)
        (folder / "result.json").write_text(json.dumps(result))
    print(f"{number + 1:,} runs: {timed('report', f'{out}/many', 'max_epsilon=3'):.1f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (attacks, runner, workers, report)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("--root")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[given.part](scratch, given.root)
