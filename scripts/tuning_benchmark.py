"""One untuned private run, and the safe form of DiSK, against tuned DP-Adam.

    python scripts/tuning_benchmark.py [TASK ...] --root DATA [--design] [--seeds 6] [--log outputs/tuning.jsonl]

The baseline is DP-Adam with a bound of 1 and weight averaging, at the best of six rates on a validation split, each
twice the last. The charged baseline does the same at the largest ε for each run at which the tuning costs the task's ε:
by composing six runs, or as a random search of six on average (Papernot and Steinke), whichever allows more. The other
columns put a form of DiSK into the tuned loop, at its rate. Scores are on the test split, over fresh seeds. A seed
fixes the initial weights and, where methods sample alike, the batches and the noise, so differences are paired.
Finished runs are kept in the log, and aren't repeated.
"""

import argparse
import itertools
import json
import math
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
from scipy.stats import t as student
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from tuning_tasks import DESIGN, HELD_OUT, Task

from privacy import DiSK, PrivacyEngine, PrivacyError
from privacy.accounting.events import Analysis, Event, Tuning
from privacy.accounting.planning import Target, calibrate_noise_multiplier
from privarena.defenses.training import moving_average

DELTA, TRIALS = 1e-5, 6
DENOISERS = {
    "safe DiSK": DiSK(keep_step_length=True),
    "paper's DiSK": DiSK(),
    "filter only": DiSK(),
}


@cache
def noise(rate: float, steps: int, epsilon: float, is_charged: bool) -> float:
    target, event = Target("epsilon", epsilon, DELTA), Event(rate, 1.0, steps)
    found = calibrate_noise_multiplier([event._replace(times=steps * (TRIALS if is_charged else 1))], target)
    with suppress(PrivacyError):  # at a small ε, a random search may be out of reach
        if is_charged:
            searched = Target("epsilon", epsilon, DELTA, Analysis(tuning=Tuning(TRIALS)))
            found = min(found, calibrate_noise_multiplier([event], searched))
    return found


def train(task: Task, method: str, rate: float, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    model, engine, records = task.new_model().train(), PrivacyEngine(), task.train
    given: dict[str, Any] = {"module": model, "insecure_noise_seed": seed}
    level: dict[str, Any] = {"target_epsilon": task.epsilon, "target_delta": DELTA, "steps": task.steps}
    if method != "untuned":
        given |= {"optimizer": torch.optim.Adam(model.parameters(), rate), "max_grad_norm": 1.0}
        given |= {"denoiser": DENOISERS.get(method)}
        level = {
            "noise_multiplier": noise(task.batch_size / len(records), task.steps, task.epsilon, method == "charged")
        }
    steps: Iterable[Any]
    if isinstance(records.features, Tensor):
        loader = DataLoader(TensorDataset(records.features, records.labels), task.batch_size)
        level["steps"] = task.steps
        steps = holder = engine.private_steps(**given, **level, data_loader=loader, loss=task.loss, progress=False)
    else:  # graphs are faster in an unchanged loop
        make: Any = engine.make_private_with_epsilon if method == "untuned" else engine.make_private
        _, holder, loader = make(**given, **level, data_loader=records.loader(task.batch_size))
        batches = itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), task.steps)
        steps = (holder.step(lambda batch=batch: task.loss(model, batch).backward()) for batch in batches)
    if method == "filter only":  # which isn't an option of the product
        holder._filter._gamma = 0.0
    averaged = None if method == "untuned" else moving_average(model, 0.1)
    for _ in steps:
        if averaged:
            averaged.update_parameters(model)
    return averaged.module if averaged else model


def scores(task: Task, methods: list[str], seeds: int, log: Path) -> dict[str, list[float]]:
    known = {tuple(key): found for *key, found in map(json.loads, log.read_text().splitlines())}

    def score(method: str, rate: float, seed: int) -> float:
        """Seed 0 is for tuning."""
        if (key := (task.title, method, rate, seed)) not in known:
            known[key] = task.score(train(task, method, rate, seed), task.test if seed else task.validation)
            with log.open("a") as file:
                print(json.dumps([*key, known[key]]), file=file)
        return known[key]

    def rate(method: str) -> float:
        rates = [float(f"{task.middle_rate * 2 ** (power - 2.5):.3g}") for power in range(TRIALS)]
        tuned = "charged" if method == "charged" else "tuned"
        return 0.0 if method == "untuned" else max(rates, key=lambda one: score(tuned, one, 0))

    return {method: [score(method, rate(method), seed) for seed in range(1, seeds + 1)] for method in methods}


def with_interval(values: list[float]) -> str:
    margin = float(student.ppf(0.975, len(values) - 1)) * stdev(values) / math.sqrt(len(values))
    return f"{mean(values):+.1f} ± {margin:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks = {make.__name__: make for make in (*DESIGN, *HELD_OUT)}
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(tasks)}; the held-out ones by default")
    parser.add_argument("--root", type=Path, required=True, help="holds tabular/, graphs/ and mnist/")
    parser.add_argument("--design", action="store_true", help="the design tasks, and the halves of DiSK")
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--log", type=Path, default=Path("outputs/tuning.jsonl"))
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(tasks):
        parser.error(f"unknown task {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    arguments.log.parent.mkdir(parents=True, exist_ok=True)
    arguments.log.touch()
    pairs = [("untuned", "tuned"), ("safe DiSK", "tuned")]
    pairs += [("paper's DiSK", "tuned"), ("filter only", "tuned")] if arguments.design else [("untuned", "charged")]
    methods, gaps = [*dict.fromkeys(itertools.chain(*pairs))], []
    print(f"| Task | ε | Steps | Tuned | {' | '.join(f'{ours} − {theirs}' for ours, theirs in pairs)} |")
    print("|---" * (4 + len(pairs)) + "|")
    for make in [tasks[name] for name in arguments.tasks] or (DESIGN if arguments.design else HELD_OUT):
        found = scores(task := make(arguments.root), methods, arguments.seeds, arguments.log)
        gaps.append([torch.tensor(found[ours]) - torch.tensor(found[theirs]) for ours, theirs in pairs])
        cells = " | ".join(with_interval(gap.tolist()) for gap in gaps[-1])
        tuned = f"{mean(found['tuned']):.1f} {task.measure}"
        print(f"| {task.title} | {task.epsilon:g} | {task.steps:,} | {tuned} | {cells} |", flush=True)
    means = (torch.stack(column).mean(0).tolist() for column in zip(*gaps, strict=True))
    print(f"| Mean | | | | {' | '.join(map(with_interval, means))} |")


if __name__ == "__main__":
    main()
