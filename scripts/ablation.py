"""Where DiSK and banded noise pay: every method on every task, at ε = 3 and δ = 1e-5.

    python scripts/ablation.py [TASK ...] --root DATA [--log outputs/ablation.jsonl]

Each method gets the same number of trials on a validation split, to find its learning rate in steps of a factor 2. The
best rate is then run on fresh seeds and scored on the test split. A seed fixes the initial weights and, where methods
sample alike, the batches and the noise, so differences are paired. Every method releases a moving average of its
weights. Finished runs are kept in the log, and aren't repeated.
"""

import argparse
import json
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
from ablation_tasks import TASKS, Task
from scipy.stats import t as student
from torch import Tensor

from privacy import DiSK, PrivacyEngine
from privarena.defenses.training import moving_average
from privarena.tasks.classification import loss

CPU = torch.device("cpu")


class CorrectedAdam(torch.optim.Optimizer):
    """Adam with the noise's known `variance` taken off its second moment (Tang et al., arXiv 2312.14334).

    What is left is floored at a tenth of that variance, where the paper tunes a constant.
    """

    variance = 0.0

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})
        self.count = 0

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        self.count += 1
        for one in (one for one in self.param_groups[0]["params"] if one.grad is not None):
            state = self.state[one] = self.state[one] or {key: torch.zeros_like(one) for key in ("mean", "square")}
            first = state["mean"].lerp_(one.grad, 0.1) / (1 - 0.9**self.count)
            second = state["square"].lerp_(one.grad.square(), 0.001) / (1 - 0.999**self.count)
            scale = (second - self.variance).clamp_(min=0.1 * self.variance).sqrt_()
            one.addcdiv_(first, scale, value=-self.defaults["lr"])


@dataclass(frozen=True)
class Method:
    optimizer: Callable[..., torch.optim.Optimizer]
    rate: Callable[[Task], float]  # where the search starts
    kappa: float = 1.0
    without: str = ""  # "filter" or "look-ahead"
    banded: bool = False


_ADAM = partial(Method, torch.optim.Adam, lambda task: task.adam_rate)
BASELINES = {
    "DP-SGD": Method(torch.optim.SGD, lambda task: task.sgd_rate),
    "DP-SGD, momentum 0.9": Method(partial(torch.optim.SGD, momentum=0.9), lambda task: task.sgd_rate / 4),
    "DP-Adam": _ADAM(),
    "DP-Adam, bias corrected": Method(CorrectedAdam, lambda task: task.adam_rate / 2),
}
METHODS = BASELINES | {
    "SGD + DiSK, κ = 0.3": Method(torch.optim.SGD, lambda task: task.sgd_rate, 0.3),
    "Adam + DiSK, κ = 0.7": _ADAM(0.7),
    "Adam + DiSK, κ = 0.3": _ADAM(0.3),
    "Adam + look-ahead only, κ = 0.3": _ADAM(0.3, "filter"),
    "Adam + filter only, κ = 0.3": _ADAM(0.3, "look-ahead"),
    "Adam + bands": _ADAM(banded=True),
    "Adam + bands + DiSK, κ = 0.7": _ADAM(0.7, banded=True),
}


def train(task: Task, method: Method, rate: float, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    model = task.new_model().train()
    model, optimizer, loader = PrivacyEngine().make_private_with_epsilon(
        module=model,
        optimizer=(base := method.optimizer(model.parameters(), lr=rate)),
        data_loader=task.train.loader(task.batch_size),
        target_epsilon=3,
        target_delta=1e-5,
        epochs=task.epochs,
        max_grad_norm=1.0,
        denoiser=DiSK(method.kappa) if method.kappa < 1 else None,
        bands=task.bands if method.banded else 1,
        insecure_noise_seed=seed,
    )
    if isinstance(base, CorrectedAdam):
        base.variance = (optimizer.noise_multiplier / task.batch_size) ** 2
    if method.without == "filter":  # the parts of DiSK aren't options of the product
        optimizer._filter._kappa = 1.0
    elif method.without == "look-ahead":
        optimizer._recorder.point = lambda parameter: parameter
    averaged = moving_average(model, 0.1)
    for batch in loader.remaining():
        loss(model, batch, CPU).backward()
        optimizer.step()
        averaged.update_parameters(model)
    return averaged.module


def tuned_scores(task: Task, name: str, log: Path) -> list[float]:
    def score(power: int, seed: int) -> float:
        rate = METHODS[name].rate(task) * 2**power
        key = [task.name, name, rate, seed]
        for *known, found in map(json.loads, log.read_text().splitlines()):
            if known == key:
                return found
        found = task.score(train(task, METHODS[name], rate, seed), task.test if seed else task.validation)
        with log.open("a") as file:
            print(json.dumps([*key, found]), file=file)
        return found

    tried = {power: score(power, 0) for power in (0, 1)}
    while len(tried) < task.trials:  # go on past the end that is nearer to the best
        best = max(tried, key=tried.__getitem__)
        is_lower = (best - min(tried), -tried[min(tried)]) < (max(tried) - best, -tried[max(tried)])
        power = min(tried) - 1 if is_lower else max(tried) + 1
        tried[power] = score(power, 0)
    return [score(max(tried, key=tried.__getitem__), seed) for seed in range(1, task.seeds + 1)]


def margin(values: list[float]) -> float:
    return float(student.ppf(0.975, len(values) - 1)) * stdev(values) / math.sqrt(len(values))


def column(scores: dict[str, list[float]]) -> list[str]:
    """Means with 95% intervals, each marked by its paired difference from the best baseline."""
    best, cells = max(BASELINES, key=lambda name: mean(scores[name])), []
    for name, own in scores.items():
        gaps = [ours - theirs for ours, theirs in zip(own, scores[best], strict=True)]
        verdict = "tie" if abs(mean(gaps)) <= margin(gaps) else "win" if mean(gaps) > 0 else "loss"
        cells.append(f"{100 * mean(own):.1f} ± {100 * margin(own):.1f} {'best baseline' if name == best else verdict}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--root", help="the folder with tox21.csv; it is downloaded if missing")
    parser.add_argument("--log", type=Path, default=Path("outputs/ablation.jsonl"))
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"unknown task {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    arguments.log.parent.mkdir(parents=True, exist_ok=True)
    arguments.log.touch()
    columns = {"Method": list(METHODS)}
    for task in (TASKS[name](arguments.root) for name in arguments.tasks or TASKS):
        columns[task.name] = column({name: tuned_scores(task, name, arguments.log) for name in METHODS})
    for row in (columns, ["---"] * len(columns), *zip(*columns.values(), strict=True)):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
