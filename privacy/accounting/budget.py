"""Refusing the step that would pass a target ε."""

from dataclasses import dataclass, replace

from privacy.accounting import accountant
from privacy.accounting.ledger import Entry, Ledger, Segment
from privacy.errors import BudgetExceededError


@dataclass
class Budget:
    """A limit on the whole ledger, enforced on one entry's steps.

    The accountant is too slow to ask at every step, so it approves a stretch at a time: up to `_until` uses of the
    mechanism, at a noise multiplier of `_floor` or more, while the other entries stay at `_others` steps.
    """

    ledger: Ledger
    entry: Entry
    epsilon: float
    delta: float
    method: str
    planned_uses: int  # the ledger's uses of the mechanism once the planned epochs are done
    _until: int = 0
    _floor: float = 0.0
    _others: int = -1

    def check(self, step: Segment) -> None:
        own = self.entry.events(step)
        uses = sum(event.times for event in own)
        others = self.ledger.steps - self.entry.steps
        noise = step.noise_multiplier
        if uses <= self._until and noise >= self._floor and others == self._others:
            return
        earlier = self.ledger.events(without=self.entry)
        ahead = max(0, self.planned_uses - sum(event.times for event in earlier) - uses)
        # Under a falling schedule, approve somewhat less noise than this step's, so that the next steps are covered.
        # This step is costed at that floor too: under shuffling, later steps of its epoch fall in the same use.
        floor = 0.9 * noise if noise < self._floor and ahead else noise
        while True:
            stretch = [
                *self.entry.events(replace(step, noise_multiplier=floor)),
                self.entry.sampling.event(floor, ahead),
            ]
            if (cost := self._cost([*earlier, *stretch])) <= self.epsilon:
                break
            if ahead == 0:
                raise BudgetExceededError(
                    f"This step would bring ε to {cost:.5g}, past the privacy budget of target_epsilon="
                    f"{self.epsilon:g} (δ = {self.delta:g}), so it was not taken. Stop here, plan for more epochs, "
                    "or pass enforce_budget=False to train on at a larger ε."
                )
            ahead //= 4
            floor = floor if ahead else noise
        self._until, self._floor, self._others = uses + ahead, floor, others

    def _cost(self, events: list[accountant.Gaussian]) -> float:
        return accountant.epsilon(events, self.delta, self.method).epsilon
