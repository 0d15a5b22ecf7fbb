"""Solving for the noise or the length that meets a target, without training."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from privacy._moved import forwarder
from privacy.accounting import accountant
from privacy.accounting.events import PLAIN, Analysis, Event
from privacy.accounting.risk import Risk
from privacy.errors import PrivacyError, require_positive, require_probability

_NOISE_RANGE = (0.02, 1e7)
_MOST_USES = 10**7


@dataclass(frozen=True)
class Target:
    """At most `limit` of ε at δ = `at`; of the attack's advantage; or of its TPR at a false-positive rate of `at`."""

    kind: str  # "epsilon", "advantage" or "tpr"
    limit: float
    at: float = 0.0
    analysis: Analysis = PLAIN

    def __post_init__(self) -> None:
        (require_positive if self.kind == "epsilon" else require_probability)(f"target_{self.kind}", self.limit)
        if self.kind == "tpr" and self.limit <= require_probability("fpr", self.at):
            raise PrivacyError(f"target_tpr must be above fpr={self.at:g}, which guessing blindly reaches.")

    def excess(self, events: Sequence[Event]) -> float:
        """The logarithm of the cost over the limit."""
        if self.kind == "epsilon":
            share = accountant.epsilon(events, self.at, self.analysis).epsilon / self.limit
        elif self.kind == "advantage":
            share = float(accountant.deltas(events, np.zeros(1), self.analysis)[0]) / self.limit
        else:
            share = (float(Risk.of(events, self.analysis).tpr(self.at)) - self.at) / (self.limit - self.at)
        return math.log(min(max(share, 1e-12), 1e12))


def calibrate_noise_multiplier(planned: Sequence[Event], target: Target, spent: Sequence[Event] = ()) -> float:
    """The least factor (to 0.1%) on the noise of `planned` at which it meets the target, after `spent`."""
    if spent and target.excess(spent) > -1e-3:
        raise PrivacyError(
            f"This engine has already spent its target_{target.kind} of {target.limit:g}. The target covers all of "
            "an engine's training on a data set: plan the whole run in one call, or raise the target."
        )

    def excess(log_factor: float) -> float:
        scaled = (event._replace(noise_multiplier=event.noise_multiplier * math.exp(log_factor)) for event in planned)
        return target.excess([*spent, *scaled])

    least = min(event.noise_multiplier for event in planned)
    near = math.log(2 / least)
    stride = math.log(2) if excess(near) > 0 else -math.log(1.5)
    while (excess(far := near + stride) > 0) == (stride > 0):
        near = far
        if not _NOISE_RANGE[0] < least * math.exp(far) < _NOISE_RANGE[1]:
            raise PrivacyError(
                f"No noise multiplier between {_NOISE_RANGE[0]:g} and {_NOISE_RANGE[1]:g} gives "
                f"target_{target.kind}={target.limit:g}. Choose a less extreme target."
            )
    low, high = sorted((near, far))
    return math.exp(_crossing(excess, high, low, lambda _: 1e-4))


def most_uses(use: Event, target: Target) -> int:
    """The most repeats of `use` that meet the target."""

    def excess(log_times: float) -> float:
        return target.excess([use._replace(times=round(math.exp(log_times)))])

    if excess(0) > 0:
        raise PrivacyError(f"Even one step passes target_{target.kind}={target.limit:g}. Raise it, or the noise.")
    low, most = 0.0, math.log(_MOST_USES)
    while excess(high := min(low + math.log(16), most)) <= 0:
        if (low := high) == most:
            raise PrivacyError(f"More than {_MOST_USES:,} steps meet the target. Give steps, and solve for the noise.")
    return round(math.exp(_crossing(excess, low, high, lambda at: max(1e-4, 0.5 * math.exp(-at)))))


def _crossing(excess: Callable[[float], float], good: float, bad: float, width: Callable[[float], float]) -> float:
    """A point where `excess` is at most 0, within `width` of one where it isn't.

    By false position, as the cost is nearly a straight line in logarithms. Unlike a root finder's answer, this one
    has been seen to meet the target.
    """
    below, above = excess(good), excess(bad)
    for count in itertools.count(1):
        if (margin := 0.5 * width(max(good, bad)) / abs(bad - good)) >= 0.5:
            break
        share = 0.5 if count > 8 and count % 2 else min(max(below / (below - above), margin), 1 - margin)
        if (value := excess(point := good + share * (bad - good))) <= 0:
            good, below = point, value
        else:
            bad, above = point, value
    return good


__getattr__ = forwarder(__name__)
