"""Choosing the coefficients and the number of bands. Both follow from the plan alone, and neither changes ε."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.signal import lfilter

from privacy.core import banded_noise

Array = NDArray[np.float64]
MOST_BANDS = 64  # that are chosen
_MOST_HELD = 2**27  # values of past noise, where the count is chosen
_MOST_OPTIMISED = 1024
_LONGEST = 20_000  # steps that are optimised for. Coefficients for these are as good for more.


@lru_cache(maxsize=64)
def coefficients(bands: int, steps: int = 0) -> Array:
    """The first column of the Toeplitz matrix M, with norm 1.

    With no `steps`, they are the first terms of (1 − z)^(−1/2). From there, L-BFGS lowers the noise that builds up over
    so many steps (McKenna 2024, arXiv 2405.15913).
    """
    terms = banded_noise.coefficients(bands).numpy()
    if 1 < bands <= _MOST_OPTIMISED and (steps := min(steps, _LONGEST)) >= bands:
        with np.errstate(all="ignore"):  # a trial point may have an inverse that overflows
            found = minimize(_log_error, terms, (steps,), "L-BFGS-B", jac=True, options={"maxiter": 100})
        terms = found.x if found.fun < _log_error(terms, steps)[0] else terms
    return terms / np.linalg.norm(terms)


def error(bands: int, steps: int) -> float:
    """The root mean square, over the run, of the sum of all noise so far, at a noise multiplier of 1."""
    return math.exp(_log_error(coefficients(bands, steps), min(steps, _LONGEST))[0] / 2)


def shortening(bands: int, steps: int) -> float:
    """How many times shorter the sum of all steps' noise is than that of white noise with the same deviation."""
    inverse = lfilter([1.0], coefficients(bands, steps), np.eye(1, steps := min(steps, _LONGEST))[0])
    return float(math.sqrt(steps) * np.linalg.norm(inverse) / np.linalg.norm(inverse.cumsum()))


def best_count(noise_multiplier: Callable[[int], float], most: int, steps: int, weights: int) -> int:
    """More bands cancel more noise, but each costs memory and some of what sampling earns: `noise_multiplier(bands)`
    grows. This doubles the count while that lowers the error."""
    most = max(1, min(most, steps, MOST_BANDS, 1 + _MOST_HELD // weights))
    best, least = 1, noise_multiplier(1) * error(1, steps)
    for count in sorted({min(2**power, most) for power in range(1, MOST_BANDS.bit_length())} - {1}):
        if (found := noise_multiplier(count) * error(count, steps)) < least:
            best, least = count, found
        elif found > 1.02 * least:
            break
    return best


def _log_error(terms: Array, steps: int) -> tuple[float, Array]:
    """The logarithm of ‖A M⁻¹‖² / steps for the matrix A of prefix sums, with M scaled to columns of norm 1; and its
    gradient. The first column of A M⁻¹ is ones / terms, as power series."""
    column = lfilter([1.0], terms, np.ones(steps))
    weighted, twice = column * np.arange(steps, 0, -1) / steps, lfilter([1.0], terms, column)
    total, size = weighted @ column, terms @ terms
    slopes = np.array([weighted[lag:] @ twice[: max(0, steps - lag)] for lag in range(len(terms))])
    return math.log(total * size) if total < math.inf else 1e9, np.nan_to_num(2 * (terms / size - slopes / total))
