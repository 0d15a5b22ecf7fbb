"""Lower bounds on privacy loss from an audit's guesses. Each holds except with probability `significance`."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import bdtrc, betaincinv, expit, log_ndtr, ndtr, ndtri


def one_run_epsilon(canaries: int, guesses: int, correct: int, delta: float, significance: float = 0.05) -> float:
    """Steinke et al. 2023, arXiv 2305.08846. Each canary must have been included by its own fair coin."""

    def rejected(epsilon: float) -> bool:
        tails = bdtrc(np.arange(correct - 1, -2, -1), guesses, expit(epsilon))  # P[W ≥ correct − i], for i from 0
        nearly = (tails[1:] - tails[0]) / np.arange(1, correct + 1)
        return tails[0] + 2 * canaries * delta * nearly.max(initial=0) < significance

    return _largest(rejected, 40)


def rejects_curve(
    least_fpr: Callable[[float], float], canaries: int, guesses: int, correct: int, significance: float = 0.05
) -> bool:
    """Whether the guesses are too good for a mechanism that needs a false-positive rate of least_fpr(y) to reach a
    true-positive rate of y (Mahloujifar et al. 2024, arXiv 2410.22235)."""
    right, wrong = significance * correct / canaries, significance * (guesses - correct) / canaries
    for count in range(correct - 1, -1, -1):
        if (needed := least_fpr(right)) <= wrong:
            break
        right, wrong = min(1.0, right + (needed - wrong) * count / (guesses - count)), needed
    return right + wrong > guesses / canaries


def one_run_mu(canaries: int, guesses: int, correct: int, significance: float = 0.05) -> float:
    """The largest μ whose Gaussian curve `rejects_curve` rejects."""

    def rejected(mu: float) -> bool:
        return rejects_curve(lambda tpr: float(ndtr(ndtri(tpr) - mu)), canaries, guesses, correct, significance)

    return _largest(rejected, 16)


def gaussian_epsilon(mu: float, delta: float) -> float:
    """The ε of μ-GDP."""

    def short(epsilon: float) -> bool:
        return ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu)) > delta

    return _largest(short, mu * (mu + 40)) if mu > 0 else 0.0


def threshold_bounds(
    absent: int, false_alarms: int, present: int, misses: int, delta: float, significance: float = 0.05
) -> tuple[float, float]:
    """μ and ε from a fixed test's errors, by Clopper and Pearson's intervals (Nasr et al. 2023, arXiv 2302.07956)."""
    pairs = ((false_alarms, absent), (misses, present))
    a, b = (float(betaincinv(k + 1, n - k, 1 - significance / 2)) if k < n else 1.0 for k, n in pairs)
    epsilon = math.log(max(1.0, (1 - delta - b) / a, (1 - delta - a) / b))
    return max(0.0, float(-ndtri(a) - ndtri(b))), epsilon


def _largest(holds: Callable[[float], bool], high: float) -> float:
    low = 0.0
    for _ in range(32):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
