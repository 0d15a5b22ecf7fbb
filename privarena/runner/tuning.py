"""Randomized tuning: run a secret, random number of a sweep's jobs, and release only the best."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from privacy import Report
from privacy.accounting.accountant import LEAST_NOISE
from privacy.accounting.events import Tuning
from privacy.files import read_json, replacing_folder, write_text
from privarena import results
from privarena.errors import UsageError
from privarena.runner import store
from privarena.runner.job import Job
from privarena.settings import essence

FORMAT = 1
FILE = "tuning.json"
_MOST_RUNS = 100
# A defense's settings that are known to change neither its cost nor its report's claims. Any other must be the same.
_FREE = {
    "name",
    "optimizer",
    "max_grad_norm",
    "clipping",
    "kappa",
    "gamma",
    "keep_step_length",
    "average",
    "ledger",
    "budget",
}


def settings(candidates: list[Job]) -> Tuning:
    """The bound is for repeats of one mechanism, so the candidates may differ only in what costs no privacy."""
    first = candidates[0].config
    tuning = Tuning(first["tuning_runs"], first["tuning_distribution"])
    if tuning.runs > _MOST_RUNS or not candidates[0].in_sweep:
        raise UsageError(f"tuning_runs needs a sweep (-m), and can be {_MOST_RUNS} at most.")
    for config in (job.config for job in candidates):
        if essence(config["defense"])["_target_"] != "privarena.training.PrivateTraining":
            raise UsageError("tuning_runs picks among private runs: use defense=dp_sgd or disk, or both.")
        if (noise := config["defense"]["noise_multiplier"]) is not None and noise < LEAST_NOISE:
            raise UsageError(f"noise_multiplier={noise:g} proves nothing, so tuning_runs has nothing to release.")
        differing = [key for key in ("data", "seed", "tuning_runs", "tuning_distribution") if config[key] != first[key]]
        own, firsts = essence(config["defense"]), essence(first["defense"])
        if differing := differing + [
            key for key in own | firsts if key not in _FREE and own.get(key) != firsts.get(key)
        ]:
            raise UsageError(
                f"With tuning_runs, all jobs need the same {differing[0]}. Sweep lr, max_grad_norm or kappa."
            )
    if not first["data"].get("held_out"):
        raise UsageError("tuning_runs picks by validation accuracy, so data.held_out must be above 0.")
    return tuning


def run(candidates: list[Job], tuning: Tuning, out: Path, launch: Callable[[list[Job]], None]) -> list[Job]:
    """Returns the jobs that were drawn. Repeating the command repeats neither the draw nor a run that has ended."""
    wanted = {"tuning": asdict(tuning), "candidates": [job.id for job in candidates]}
    if not (out / FILE).exists():
        random = np.random.default_rng(candidates[0].config["insecure_noise_seed"])
        drawn = random.integers(len(candidates), size=tuning.draw(random)).tolist()
        (out / "runs").mkdir(exist_ok=True)
        write_text(out / FILE, json.dumps({"format": FORMAT, **wanted, "drawn": drawn}))
    stored = results.read_versioned(out / FILE, FORMAT)
    known = stored.get("candidates", [])
    is_same = len(known) == len(candidates) and all(one in job.ids for one, job in zip(known, candidates, strict=True))
    if stored.get("tuning") != wanted["tuning"] or not is_same:
        raise UsageError(f"{out} holds the tuning of another sweep. Choose another folder with out=DIR.")
    jobs = [
        replace(job, config=job.config | {"trial": trial}, words=[*job.words, f"trial={trial}"])
        for trial, job in enumerate((candidates[index] for index in stored["drawn"]), 1)
    ]
    for job in jobs:
        job.kept()  # which checks a finished one's files, and charges a ledger that is new
    launch([job for job in jobs if not (job.folder / results.FILE).exists()])
    found = [(results.read(job.folder / results.FILE), job) for job in jobs]
    if cut := [result for result, _ in found if result.refuted or "BudgetExceededError" in (result.reason or "")]:
        cause = "an audit refuted a run" if cut[0].refuted else "the budget cut the number of runs short"
        print(f"Nothing is released as the best: {cause}, so the bound for tuning doesn't hold.", file=sys.stderr)
    elif released := [(result, job) for result, job in found if result.status == "ok"]:
        winner = max((result for result, _ in released), key=lambda result: result.validation)
        best = store.checked(out / "store" / str(winner.release)).folder
        report = Report.recomputed(read_json(best / "privacy.json")).extended(
            tuning=tuning, about=candidates[0].config.get("about")
        )
        with replacing_folder(out / "release") as draft:
            store.copy_covered(best, draft)  # the files' times would hint at how many runs came after the best
            for name in ("privacy.html", "privacy.json"):
                report.save(draft / name)
    return jobs
