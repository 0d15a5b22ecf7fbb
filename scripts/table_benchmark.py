"""`privarena run` on three public tables, with no schema and nothing tuned; and the reader against pandas.

    python scripts/table_benchmark.py --root DATA [--seeds 3]

DATA holds bank.csv.gz, adult.data.gz and bike_hours.csv.gz. Each seed is a split of its own, and its own noise.
"""

import argparse
import contextlib
import io
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd

import privarena
from privarena.data import encoding, tables

_ADULT = "age workclass fnlwgt education education-num marital-status occupation relationship race sex"
_ADULT += " capital-gain capital-loss hours-per-week native-country income"


def runs(root: Path, folder: Path, seeds: int) -> None:
    adult = pd.read_csv(root / "adult.data.gz", names=_ADULT.split(), skipinitialspace=True)
    adult.to_csv(folder / "adult.csv", index=False)
    bikes = {"data__task": "regression", "data__drop": ("casual", "registered")}
    jobs = {
        "Bank Marketing": (root / "bank.csv.gz", "y", 1, {}),
        "Adult": (folder / "adult.csv", "income", 1, {}),
        "Bike counts": (root / "bike_hours.csv.gz", "cnt", 3, bikes),
    }
    print("| Table | ε | Measure | Private | No privacy | Predicted over true risk | Seconds |\n" + "|---" * 7 + "|")
    for name, (file, label, epsilon, more) in jobs.items():
        started, given = time.perf_counter(), {"data__file": file, "data__label": label, "epsilon": epsilon, **more}
        with contextlib.redirect_stdout(io.StringIO()):
            found = [
                privarena.run(data="table", seed=seed, out=folder / f"{label}{seed}", **given)[0]
                for seed in range(seeds)
            ]
        seconds, key = (time.perf_counter() - started) / seeds, found[0].measure
        own, best = [one.utility[key] for one in found], mean(one.baseline[key] for one in found)
        risks = [
            one.utility["mean_probability_by_class"][rare] / shares[rare]
            for one in found
            if (shares := one.utility.get("share_by_class"))
            for rare in [min(shares, key=shares.get)]
        ]
        risk = f"{min(risks):.2f}–{max(risks):.2f}" if risks else ""
        span = f"{mean(own):.3f} ({min(own):.3f}–{max(own):.3f})"
        print(f"| {name} | {epsilon} | {key} | {span} | {best:.3f} | {risk} | {seconds:.0f} |")


def reading(folder: Path) -> None:
    """100,000 rows of 14 categories with 140 values each, a number and a label."""
    random, path = np.random.default_rng(0), folder / "wide.csv"
    columns = {f"c{place}": np.char.add("v", random.integers(140, size=100_000).astype(str)) for place in range(14)}
    pd.DataFrame(columns | {"x": random.normal(size=100_000).round(2), "y": random.integers(2, size=100_000)}).to_csv(
        path, index=False
    )

    def seconds(read) -> float:
        started = time.perf_counter()
        read()
        return time.perf_counter() - started

    pairs = [(seconds(lambda: tables.read_table(path, ["y"])), seconds(lambda: pd.read_csv(path))) for _ in range(5)]
    tracemalloc.start()
    assert encoding.table(str(path), "y").fingerprint
    peak, size = tracemalloc.get_traced_memory()[1], path.stat().st_size
    ratio = np.median([ours / theirs for ours, theirs in pairs])
    print(f"\nReading {size / 1e6:.1f} MB takes {ratio:.1f} times as long as pandas.read_csv.")
    print(f"Reading and encoding peak at {peak / size:.1f} times the file's size, by tracemalloc.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs(arguments.root, Path(folder), arguments.seeds)
        reading(Path(folder))


if __name__ == "__main__":
    main()
