"""Mechanisms as data, and the question that is asked of them."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from privacy.errors import PrivacyError, require_choice, require_count, require_positive

MOST_GROUP = 64
THRESHOLD = "threshold"
SHAPES = {"logarithmic": 0.0, "geometric": 1.0, "poisson": math.inf}


class Event(NamedTuple):
    """`times` uses of a mechanism, each on a Poisson sample drawn at `sample_rate`.

    `noise_multiplier` is the noise's scale over the sensitivity: L2 for "gaussian", and L1 for "laplace", which is
    never sampled. The last two fields are set by `Analysis`, and only on sampled events.

    For `THRESHOLD`, `noise_multiplier` holds the probability that a value which one record alone has is released.
    """

    sample_rate: float
    noise_multiplier: float
    times: int
    mechanism: str = "gaussian"
    group_size: int = 1
    replace: bool = False

    def unsampled(self) -> "Event":
        """The same with every record in every sample, which costs at least as much."""
        return Event(1.0, self.noise_multiplier / (self.group_size * (1 + self.replace)), self.times, self.mechanism)


def combine(events: Iterable[Event]) -> list[Event]:
    """The same composition, with equal mechanisms counted together."""
    counts: Counter[Event] = Counter()
    for event in events:
        counts[event._replace(times=0)] += event.times
    return [event._replace(times=times) for event, times in sorted(counts.items()) if times]


@dataclass(frozen=True)
class Tuning:
    """A random, secret number of runs with mean `runs`, of which only the best is released.

    Papernot and Steinke 2022, arXiv 2110.03620.
    """

    runs: float
    distribution: str = "logarithmic"

    def __post_init__(self) -> None:
        require_choice("tuning_distribution", self.distribution, SHAPES)
        if not 1 < require_positive("tuning_runs", self.runs) <= 1e6:
            raise PrivacyError(f"tuning_runs is a mean, above 1 and at most a million; got {self.runs!r}.")

    def draw(self, random: np.random.Generator) -> int:
        if self.distribution == "poisson":
            return int(random.poisson(self.runs))
        if self.distribution == "geometric":
            return int(random.geometric(1 / self.runs))
        low, high = 0.0, 30.0  # of t = ln(1/γ), where the mean is (e^t − 1)/t
        for _ in range(60):
            middle = (low + high) / 2
            low, high = (middle, high) if math.expm1(middle) / middle < self.runs else (low, middle)
        return int(random.logseries(-math.expm1(-high)))


@dataclass(frozen=True)
class Analysis:
    """What is protected, and by which method it is bounded. None of it changes what ran.

    Args:
        method: "pld" takes the smaller of the PLD and RDP bounds, and "rdp" the RDP bound alone.
        replace: neighbours replace a record, rather than add, remove or zero it.
        group_size: neighbours differ in this many records.
    """

    method: str = "pld"
    replace: bool = False
    group_size: int = 1
    tuning: Tuning | None = None

    def __post_init__(self) -> None:
        require_choice("accountant", self.method, ["pld", "rdp"])
        if require_count("group_size", self.group_size) > MOST_GROUP:
            raise PrivacyError(f"group_size can be {MOST_GROUP} at most; got {self.group_size}.")

    @classmethod
    def of(cls, method: str, neighbours: str | None, group_size: int, tuning: Tuning | None = None) -> "Analysis":
        require_choice("neighbours", neighbours or "add_remove", ["add_remove", "zero_out", "replace_one"])
        return cls(method, neighbours == "replace_one", group_size, tuning)

    def apply(self, event: Event) -> Event:
        event = event._replace(group_size=self.group_size, replace=self.replace)
        if event.sample_rate == 1:
            return event.unsampled()
        if self.replace and self.group_size > 1:
            raise PrivacyError(
                "No proved bound is known here for replacing a group under Poisson sampling. Ask for replace_one or "
                "for a group_size, not both."
            )
        return event


PLAIN = Analysis()
