"""PFGuard's accuracy, balance, time and memory on images. Every figure is a mean over all the seeds.

    python scripts/pfguard_benchmark.py images|neural|balance [--root DIR]

DIR holds Fashion-MNIST. The settings were chosen on a part of its training set.
"""

import argparse
import resource
import time

import numpy as np
import pandas as pd

from generative import ImageSchema, PFGuard, disparities, evenness
from privarena.data import idx
from privarena.data.bias import Bias
from privarena.data.records import Records
from privarena.tasks.utility import downstream
from privarena.tasks.utility.fidelity import groups_of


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
    return figures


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["images", "neural", "balance"])
    parser.add_argument("--root")
    parser.add_argument("--seeds", type=int, default=3)
    part, root, seeds = vars(parser.parse_args()).values()
    source = idx.load("fashion_mnist", "", root, offline=True)
    if part == "images":
        show("real", lambda seed: judged(source.records, source.test, source.classes, seed), 1)
        for form, epsilon in [(form, epsilon) for form in ("statistic", "record") for epsilon in (10, 1)]:
            images(source, seeds, form=form, epsilon=epsilon)
    elif part == "neural":
        images(source, seeds, form="neural", epsilon=10)
        images(source, seeds, form="neural", epsilon=10, steps=1)
    elif part == "balance":
        source = Bias(rotated=0.2).apply(source)
        for options in ({}, {"is_known": False}, {"fairness": "none"}):
            images(source, seeds, form="statistic", epsilon=10, **options)
    print(f"Peak memory: {np.round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 2)} GB")
