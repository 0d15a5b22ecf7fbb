"""Time, memory and answers of `privarena account`, start-up included, and the power of the canary audit.

    python scripts/accounting_benchmark.py

The peer is a process that gets one ε from dp-accounting's PLD accountant at its defaults.
"""

import os
import re
import subprocess
import sys
import time
from functools import partial

ORDINARY = [
    "sample_rate=0.01 noise_multiplier=1 steps=1000",
    "sample_rate=256/60000 noise_multiplier=1.1 steps=14063",
    "dataset_size=60000 batch_size=256 epochs=20 target_epsilon=3",
    "sample_rate=0.01 noise_multiplier=1 target_epsilon=3",
    "sample_rate=0.01 steps=1000 target_tpr=0.02 fpr=0.01",
    "sample_rate=0.01 noise_multiplier=1 steps=1000 group_size=4",
    "sample_rate=0.01 noise_multiplier=1 steps=1000 tuning_runs=10",
]
HARD = [
    "sample_rate=0.01 noise_multiplier=50 steps=100",
    "sample_rate=1e-4 noise_multiplier=0.8 steps=1e6 delta=1e-7",
    "sample_rate=0.1 noise_multiplier=0.5 steps=1000",
    "sample_rate=0.5 noise_multiplier=0.3 steps=1000",
    "sample_rate=0.01 noise_multiplier=1 steps=1000 delta=1e-16",
    "sample_rate=0.01 noise_multiplier=0 steps=10",
    "sample_rate=0.001 noise_multiplier=10 steps=1 delta=0.1",
    "sample_rate=0.01 schedule=" + ",".join(f"{2 - level / 100:.2f}:10" for level in range(100)),
]
PEER = """
import dp_accounting as d
event = d.SelfComposedDpEvent(d.PoissonSampledDpEvent(0.01, d.GaussianDpEvent(1)), 1000)
print("ε =", round(d.pld.PLDAccountant().compose(event).get_epsilon(1e-5), 4))"""


def measure(*arguments: str) -> tuple[float, float, str]:
    """Seconds, peak megabytes and the answer."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    answer = re.search(r"ε = [\d.]+|No privacy guarantee", output)[0]
    return time.perf_counter() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), answer


def audit() -> None:
    from attacks.audit import canary_audit
    from privacy import DiSK, PrivacyEngine
    from privarena.models import mlp

    make_private = partial(PrivacyEngine().make_private, noise_multiplier=1, max_grad_norm=1, denoiser=DiSK())
    started = time.perf_counter()
    found = canary_audit(mlp((64,), 10, [256]), make_private)
    print(f"canary audit through DiSK at σ = 1: μ ≥ {found.mu:.3f} of 1, in {time.perf_counter() - started:.0f} s")


def main() -> None:
    for words in ORDINARY + HARD:
        peer = measure("-c", PEER)[0]
        seconds, megabytes, answer = measure("-m", "privarena", "account", *words.split())
        print(f"{seconds:5.1f} s {seconds / peer:4.1f}× peer {megabytes:5.0f} MB  {answer:<21}{words[:70]}", flush=True)
    audit()


if __name__ == "__main__":
    main()
