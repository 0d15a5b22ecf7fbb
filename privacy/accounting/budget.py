"""Refusing the step that would pass a limit on ε."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from privacy.accounting.events import Event
from privacy.accounting.ledger import Entry, Segment


@dataclass
class Allowance:
    """The accountant is too slow to ask at every step, so it approves a stretch at a time: up to `until` uses of the
    entry's mechanism, at a noise multiplier of `floor` or more."""

    entry: Entry
    until: int = 0
    floor: float = math.inf

    def covers(self, step: Segment) -> bool:
        return step.noise_multiplier >= self.floor and self.entry.uses(step) <= self.until

    def extend(self, step: Segment, ahead: int, fits: Callable[[list[Event]], bool], *, whole: bool = False) -> bool:
        """Approve `step` and up to `ahead` more uses (all of them, if `whole`), if the entry's events then fit."""
        noise = step.noise_multiplier
        while True:
            # Under a falling schedule, approve somewhat less noise, so that the next steps are covered. Not under
            # shuffling, where a later step can raise the cost of its own epoch, and where asking is quick.
            falling = ahead and noise < self.floor < math.inf and self.entry.sampling.scheme == "poisson"
            floor = 0.9 * noise if falling else noise
            if fits([*self.entry.events(step), self.entry.sampling.event(floor, ahead)]):
                self.until, self.floor = self.entry.uses(step) + ahead, floor
                return True
            if ahead == 0 or whole:
                return False
            ahead //= 4
