"""Trains in forked processes, and kills each at a random moment until one finishes. Each step's noise is logged."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

from privacy import DiSK, PrivacyEngine
from support.loops import Case, Loop, labelled


def start(folder, options):
    torch.manual_seed(0)
    case = Case(torch.nn.Linear(5, 3).double(), labelled(torch.randn(40, 5)), lambda m, b: (0 * m(b[0])).mean())
    plan = {"target_epsilon": 2, "target_delta": 1e-5, "epochs": 20, "batch_size": 8}
    return Loop.of(case, engine=PrivacyEngine(ledger=folder / "ledger.json"), **plan, **options)


def train(folder, options, ready):
    loop = start(folder, options)
    run = {"path": folder / "run.pt", "module": loop.model, "optimizer": loop.optimizer}
    if run["path"].exists():
        loop.engine.load_checkpoint(**run)
    with (folder / "released.txt").open("a") as log:
        for step, batch in enumerate(loop.loader.remaining()):
            print(float(loop.step(batch)[0]), file=log, flush=True)
            if step % 3 == 0:
                loop.engine.save_checkpoint(**run)
            os.write(ready, b".")


if __name__ == "__main__":
    random.seed(0)
    for name, options in {"fresh": {"denoiser": DiSK()}, "seeded": {"insecure_noise_seed": 1}}.items():
        (folder := Path(sys.argv[1], name)).mkdir()
        start(folder, options)  # so that each fork finds the noise calibrated
        kills, status = -1, signal.SIGKILL
        while status == signal.SIGKILL:
            kills, (heard, ready) = kills + 1, os.pipe()
            if (child := os.fork()) == 0:
                train(folder, options, ready)
                os._exit(0)
            os.close(ready)
            for _ in range(random.randint(1, 20)):
                os.read(heard, 1)
            time.sleep(random.uniform(0, 0.01))
            os.kill(child, signal.SIGKILL)
            status = os.waitpid(child, 0)[1]
        assert status == 0
        print(kills)
