"""PFGuard's accuracy, balance, time and memory. Every figure is a mean over all the seeds.

    python scripts/pfguard_benchmark.py images|neural|balance|adult|scaling [--root DIR]

DIR holds Fashion-MNIST or Adult. The settings were chosen on a part of each training set.
"""

import argparse
import resource
import tempfile
import time
from contextlib import redirect_stdout
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from sklearn.metrics import roc_auc_score

from generative import ImageSchema, PFGuard, disparities, evenness
from privarena.cli import main
from privarena.data import idx, tabular
from privarena.data.bias import Bias
from privarena.data.records import Records
from privarena.tasks.utility import downstream
from privarena.tasks.utility.fidelity import groups_of

ADULT = yaml.safe_load(files("privarena.conf").joinpath("data/adult.yaml").read_text())["data"]


def show(title, measure, seeds):
    found = pd.DataFrame([measure(seed) for seed in range(seeds)])
    print(title, "|", ", ".join(f"{key} {own.mean():.4f} ± {own.std():.4f}" for key, own in found.items()), flush=True)


def judged(drawn, test, classes, seed):
    logits = downstream.applied(downstream.trained(drawn.tensor, drawn.labels, classes, seed), test.tensor)
    right = (logits.argmax(1) == test.labels).double()
    figures = {"accuracy": float(right.mean())}
    if test.groups is not None:
        figures |= {f"group {group}": float(right[test.groups == group].mean()) for group in (0, 1)}
        figures |= disparities(test.labels, logits.argmax(1), test.groups)
    return figures | ({"AUC": roc_auc_score(test.labels, logits.softmax(1)[:, 1])} if classes == 2 else {})


def images(source, seeds, is_known=True, **options):
    train, test = source.records, source.test.take(range(0 if source.test.groups is None else 1200, len(source.test)))
    known = {"groups": train.groups} if is_known else {"reference": source.test.tensor[:1200]}
    schema = ImageSchema((1, 28, 28), 10, 1 + (known.get("groups") is not None))

    def measure(seed):
        started = time.perf_counter()
        generator = PFGuard(schema, seed=seed, **options).fit(train.tensor, train.labels, **known)
        figures, drawn = {"fit seconds": time.perf_counter() - started}, Records(*generator.sample(60_000)[:2])
        if test.groups is not None:
            figures |= evenness(2 * drawn.labels + groups_of(drawn, test), 20)
        return figures | judged(drawn, test, 10, seed)

    show(f"{options}{'' if is_known else ', groups unknown'}", measure, seeds)


def adult(source, seeds, **options):
    table = tabular.as_table(source.records, source.table)

    def measure(seed):
        drawn = PFGuard(source.table, epsilon=1, seed=seed, **options).fit(table).sample(30_000)
        return judged(tabular.as_records(drawn, source.table), source.test, 2, seed)

    show(options, measure, seeds)


def scaling(source):
    """Of `privarena synthesize`, from the file to the file, after a first run that loads the libraries."""
    table, seconds = tabular.as_table(source.records, source.table), []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "schema.yaml").write_text(yaml.safe_dump({"columns": ADULT["columns"]}))
        for number, copies in enumerate((1, 1, 10)):
            pd.concat([table] * copies).to_csv(Path(folder, "in.csv"), index=False)
            words, started = [f"input={folder}/in.csv", f"schema={folder}/schema.yaml"], time.perf_counter()
            with redirect_stdout(None):
                assert not main(
                    ["synthesize", *words, "label=income", "group=sex", "epsilon=1", f"out={folder}/{number}"]
                )
            seconds.append(time.perf_counter() - started)
    print(f"Adult: {seconds[1]:.1f} s. Ten times its rows: {seconds[2] / seconds[1]:.1f} times as long.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["images", "neural", "balance", "adult", "scaling"])
    parser.add_argument("--root")
    parser.add_argument("--seeds", type=int, default=3)
    part, root, seeds = vars(parser.parse_args()).values()
    if part in ("adult", "scaling"):
        source = tabular.adult(ADULT["columns"], "sex", ADULT["url"], root, offline=True)
    else:
        source = idx.load("fashion_mnist", "", root, offline=True)
    if part in ("images", "adult"):
        show("real", lambda seed: judged(source.records, source.test, source.classes, seed), 1)
    if part == "images":
        for form, epsilon in [(form, epsilon) for form in ("statistic", "record") for epsilon in (10, 1)]:
            images(source, seeds, form=form, epsilon=epsilon)
    elif part == "neural":
        images(source, seeds, form="neural", epsilon=10)
        images(source, seeds, form="neural", epsilon=10, steps=1)
    elif part == "balance":
        source = Bias(rotated=0.2).apply(source)
        for options in ({}, {"is_known": False}, {"fairness": "none"}):
            images(source, seeds, epsilon=10, **options)
    elif part == "adult":
        for form, fairness in [(form, one) for form in ("statistic", "record") for one in ("none", "decouple")]:
            adult(source, max(seeds, 5), form=form, fairness=fairness)
    else:
        scaling(source)
    print(f"Peak memory: {np.round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 2)} GB")
