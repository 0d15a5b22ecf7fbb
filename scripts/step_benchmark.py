"""Time and peak memory of one training step: plain PyTorch, Opacus's two modes and Privarena, interleaved.

    python scripts/step_benchmark.py [WORKLOAD ...] [--batch 10] [--length 4] [--device cuda]

A time is the median, over rounds, of the ratio to the plain step of the same round. It runs from reading a batch to
updated weights, under SGD in float32. Memory is the peak of torch's allocator over the first three steps, so it holds
the weights, DiSK's state and the first step's probes. "DP-SGD" and "DiSK" trace an unchanged loop, and the methods
with "steps" use private_steps. --compile adds that and the plain step under torch.compile, which takes minutes.
Every batch has one size, so a compiled step pads nothing.
"""

import argparse
import gc
import itertools
import logging
import math
import time
import warnings
from collections.abc import Callable
from statistics import median
from typing import Any

import opacus
import torch
from opacus.validators import ModuleValidator
from torch import nn
from workloads import ALL, Workload

from privacy import DiSK, PrivacyEngine

METHODS = ["plain", "Opacus hooks", "Opacus ghost", "DP-SGD", "DiSK", "two-point DiSK", "secure DiSK"]
METHODS += ["DP-SGD steps", "DiSK steps"]
COMPILED = ["plain compiled", "DiSK steps compiled"]
_DENOISERS = {"DP-SGD": None, "DiSK": DiSK(), "two-point DiSK": DiSK(0.7, 0.5), "secure DiSK": DiSK()}
_MOST_BYTES = 6e9  # of per-example gradients, past which Opacus isn't tried


def stepper(workload: Workload, method: str, device: str) -> Callable[[], float]:
    """A function that takes one step and returns its seconds."""
    torch.manual_seed(0)
    method, is_compiled = method.removesuffix(" compiled"), method in COMPILED
    model, criterion = workload.new_model().to(device).train(), nn.CrossEntropyLoss()
    if method.startswith("Opacus"):
        model = _for_opacus(model, len(workload.records), is_ghost=method == "Opacus ghost")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = source = workload.loader()
    given = {
        "module": model,
        "optimizer": optimizer,
        "data_loader": loader,
        "noise_multiplier": 1.0,
        "max_grad_norm": 1.0,
    }

    def loss(model: nn.Module, batch: Any) -> torch.Tensor:
        return criterion(workload.logits(model, batch[0]), batch[1].flatten())

    if method.endswith(" steps"):
        denoiser = _DENOISERS[method.removesuffix(" steps")]
        steps = PrivacyEngine().private_steps(**given, loss=loss, steps=10**6, denoiser=denoiser, compile=is_compiled)
        return _timed(lambda: next(steps), device)
    if method == "Opacus hooks":
        model, optimizer, _ = opacus.PrivacyEngine().make_private(**given)
    elif method == "Opacus ghost":
        model, optimizer, criterion, _ = opacus.PrivacyEngine().make_private(
            **given, criterion=criterion, grad_sample_mode="ghost"
        )
    elif is_compiled:
        model.compile()
    elif method != "plain":
        engine = PrivacyEngine(secure_mode=method == "secure DiSK")
        model, optimizer, source = engine.make_private(**given, denoiser=_DENOISERS[method])

    def backward(batch: Any) -> None:
        optimizer.zero_grad()
        loss(model, batch).backward()

    def step() -> None:
        batch = [part.to(device) for part in next(iter(source))]
        if method == "two-point DiSK":
            optimizer.step(lambda: backward(batch))
        else:
            backward(batch)
            optimizer.step()

    return _timed(step, device)


def _for_opacus(model: nn.Module, batch: int, *, is_ghost: bool) -> nn.Module:
    """With Opacus's own recurrent layers. Its ghost mode forms the gradients of all but linear and embedding layers."""
    layers = [one for one in model.modules() if not (is_ghost and isinstance(one, nn.Linear | nn.Embedding))]
    formed = {one for layer in layers for one in layer.parameters(recurse=False) if one.requires_grad}
    if batch * sum(one.nbytes for one in formed) > _MOST_BYTES:
        raise MemoryError(f"its per-example gradients pass {_MOST_BYTES / 1e9:g} GB")
    return ModuleValidator.fix(model) if any(isinstance(one, nn.RNNBase) for one in layers) else model


def _timed(step: Callable[[], object], device: str) -> Callable[[], float]:
    def seconds() -> float:
        started = _clock(device)
        step()
        return _clock(device) - started

    return seconds


def _clock(device: str) -> float:
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def peak_bytes(workload: Workload, method: str, device: str) -> int:
    gc.collect()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step = stepper(workload, method, device)
        for _ in range(3):
            step()
        del step
        gc.collect()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    own = (event for event in events if event.name() == "[memory]" and event.device_type().name.lower() in device)
    return max(itertools.accumulate(event.nbytes() for event in own))


def compare(name: str, workload: Workload, methods: list[str], device: str, seconds: float) -> None:
    peaks, failures = {}, {}
    for method in methods:
        try:
            peaks[method] = math.nan if method in COMPILED else peak_bytes(workload, method, device)
        except Exception as error:
            if not method.startswith("Opacus"):
                raise
            failures[method] = str(error).strip().splitlines()[0][:70]
    steps = {method: stepper(workload, method, device) for method in peaks}
    for step in [*steps.values()] * 2:
        step()
    rounds: list[dict[str, float]] = []
    while len(rounds) < 4 or sum(times[method] for times in rounds for method in steps) < seconds:
        if len(rounds) == 3:  # a method that is ten times slower needs no more rounds
            steps = {method: step for method, step in steps.items() if rounds[2][method] < 10 * rounds[2]["plain"]}
        order = [list(steps)[index] for index in torch.randperm(len(steps))]
        rounds.append({method: steps[method]() for method in order})
    plain = median(times["plain"] for times in rounds)
    print(f"\n{name}: plain step {1000 * plain:.0f} ms, {peaks['plain'] / 2**20:.0f} MiB; {len(rounds)} rounds")
    for method in methods[1:]:
        if method in failures:
            print(f"  {method:<20}can't run: {failures[method]}")
        else:
            ratio = median(times[method] / times["plain"] for times in rounds if method in times)
            line = f"  {method:<20}{ratio:6.2f}× time"
            line += "" if method in COMPILED else f" {peaks[method] / peaks['plain']:7.2f}× memory"
            if (traced := method.removesuffix(" steps")) != method and traced in peaks:
                ratio = median(times[method] / times[traced] for times in rounds if method in times)
                line += f"; over tracing, {ratio:.2f}× and {peaks[method] / peaks[traced]:.2f}×"
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(ALL)}; all by default")
    parser.add_argument("--batch", type=int, default=1, help="multiply the batch size")
    parser.add_argument("--length", type=int, default=1, help="multiply the sequence length")
    parser.add_argument("--skip", nargs="+", default=[], choices=METHODS[1:], metavar="METHOD")
    parser.add_argument("--seconds", type=float, default=30, help="time to spend on each workload's rounds")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(ALL):
        parser.error(f"unknown workload {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(
        f"torch {torch.__version__}, Opacus {opacus.__version__}, {arguments.device}, {torch.get_num_threads()} threads"
    )
    methods = [method for method in METHODS if method not in arguments.skip] + COMPILED * arguments.compile
    for name in arguments.workloads or ALL:
        compare(name, ALL[name](arguments.batch, arguments.length), methods, arguments.device, arguments.seconds)


if __name__ == "__main__":
    main()
