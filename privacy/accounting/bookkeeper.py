"""Charging one private optimizer's steps, within its target and the budget of its ledger file."""

import math
from dataclasses import dataclass, replace

from filelock import FileLock

from privacy.accounting.budget import Allowance
from privacy.accounting.events import Event
from privacy.accounting.ledger import Commitment, Entry, Ledger, Segment
from privacy.accounting.ledger_store import Contents, Store
from privacy.accounting.planning import Target
from privacy.errors import BudgetExceededError, PrivacyError


@dataclass(frozen=True)
class Plan:
    """`uses` and `steps` count all of the engine's, once the plan is done. With no `target`, none is enforced."""

    noise_multiplier: float
    uses: int = 0
    steps: int = 0
    target: Target | None = None


class Bookkeeper:
    """Under a file's budget, the whole plan is reserved at the first step, so that two runs can't both start on room
    that only one can have. A reservation lapses when its process ends; the steps that were taken stay."""

    def __init__(self, ledger: Ledger, entry: Entry, plan: Plan, store: Store | None) -> None:
        self._ledger, self._entry, self.plan, self._store = ledger, entry, plan, store
        self._own, self._reserved, self._others = Allowance(entry), Allowance(entry), -1
        self._alive: FileLock | None = None

    def require_room(self) -> None:
        """An early refusal, unless this may be about to resume a run that the file holds a part of."""
        is_over = self.plan.noise_multiplier == math.inf or (self.plan.uses and not self._left())
        if self._store is None or is_over:
            return
        entry, noise = self._entry, self.plan.noise_multiplier
        planned = entry.sampling.event(noise, max(1, self._left()))
        with self._store.editing() as contents:
            contents.ledger.require_compatible(entry.neighbours)
            like = (one for one in contents.ledger.used if isinstance(one, Entry) and one.sampling == entry.sampling)
            like = (one for one in like if one.commitment or one.uses() != planned.times)
            resumable = any(one.segments[0].noise_multiplier == noise for one in like)
            if not resumable and not self._store.fits(contents, entry.id, [planned]):
                raise self._store.refusal(contents, "This run")

    def charge(self, step: Segment) -> None:
        """Runs before the step is released. If it raises, nothing is charged."""
        self._ledger.require_compatible(self._entry.neighbours)
        if self._entry.clipping == "adaptive" and self._entry.segments:  # or every step would be a segment of its own
            step = replace(step, max_grad_norm=self._entry.segments[0].max_grad_norm)
        if self._store is None:
            self._keep_commitment(step)
            self._keep_target(step)
        else:
            with self._store.editing() as contents:
                contents.ledger.require_compatible(self._entry.neighbours)
                if (known := contents.ledger.entries.get(self._entry.id)) and known.steps > self._entry.steps:
                    raise PrivacyError(
                        "Another process has stepped a copy of this optimizer. Call make_private in each."
                    )
                contents.exchange(self._ledger)
                self._keep_commitment(step)
                self._keep_target(step)
                self._reserve(contents, step)
                (charged := self._entry.copy()).charge(step)
                contents.put(charged)
        self._entry.charge(step)

    def steps_left(self, per_use: int, in_this_use: int) -> int:
        """Of the plan, given the steps that one use of the mechanism covers, and that the current one still does."""
        if not self.plan.steps:
            raise PrivacyError("remaining() needs a plan of so many epochs. Use make_private_with_epsilon.")
        return max(0, min(self.plan.steps - self._ledger.steps, self._left() * per_use + in_this_use))

    def catch_up(self) -> None:
        """Take in the steps that the file holds of a run that was killed after its last checkpoint."""
        if self._store:
            self._store.exchange(self._ledger)

    def mark(self, assumption: str, status: str) -> None:
        """Record what was found of the steps that were taken, or of one that failed."""
        if (self._entry.segments or status == "failed") and self._entry.checks.get(assumption) != "broken":
            self._entry.checks[assumption] = status
            self.catch_up()

    def take_over(self, stored: Commitment) -> None:
        """Draw on the plan that a checkpoint names, if this run is the same mechanism and no longer."""
        entry, earlier = self._entry, self._ledger.sharing(stored)
        mechanisms = {(one.sampling, one.segments[0].noise_multiplier) for one in earlier}
        is_same = mechanisms == {(entry.sampling, self.plan.noise_multiplier)}
        if not entry.segments and is_same and (entry.commitment or stored).uses <= stored.uses:
            entry.commitment = stored

    def prepaid(self, *pending: Segment) -> int:
        """The uses that are left of this run's commitment."""
        entry = self._entry
        others = sum(one.uses() for one in self._ledger.sharing(entry.commitment) if one is not entry)
        return entry.commitment.uses - others - entry.uses(*pending) if entry.commitment else 0

    def _keep_commitment(self, step: Segment) -> None:
        if not (self._entry.commitment and self._entry.commitment.uses):
            return
        if any(
            one.segments[0].noise_multiplier != step.noise_multiplier
            for one in self._ledger.sharing(self._entry.commitment)
        ):
            raise PrivacyError(
                "With noisy_means, the whole plan is charged at its first noise multiplier, which can't change. "
                "Leave out the noise scheduler, or the means."
            )
        if self.prepaid(step) < 0:
            raise BudgetExceededError(
                "With noisy_means, a run ends with its plan, which this run and any other from the same checkpoint "
                "have used up. Plan more steps from the start."
            )

    def _left(self, *pending: Segment) -> int:
        earlier = sum(event.times for event in self._ledger.events(without=self._entry))
        return max(0, self.plan.uses - earlier - self._entry.uses(*pending))

    def _keep_target(self, step: Segment) -> None:
        target, others = self.plan.target, self._ledger.steps - self._entry.steps
        if target is None or (self._own.covers(step) and others == self._others):
            return
        plan = self._entry.commitment
        earlier = [*self._ledger.events(without=self._entry), *self._ledger.unused(but=[plan])]
        is_whole = bool(plan and plan.uses)
        ahead = self.prepaid(step) if is_whole else self._left(step)
        if not self._own.extend(step, ahead, lambda own: target.excess([*earlier, *own]) <= 0, whole=is_whole):
            raise BudgetExceededError(
                f"This step would bring ε past the privacy budget of target_epsilon={target.limit:g} (δ = "
                f"{target.at:g}), so it was not taken. The plan is for its length at constant noise: "
                "loader.remaining() ends in time, also after a resume, unless the noise was lowered. Plan a schedule "
                "with `privarena account schedule=`, and a longer run from the start; or set enforce_budget=False for "
                "a larger ε."
            )
        self._others = others

    def _reserve(self, contents: Contents, step: Segment) -> None:
        store, entry, reserved = self._store, self._entry, self._reserved
        if store is None or contents.budget is None:
            return

        def fits(events: list[Event]) -> bool:
            return store.fits(contents, entry.id, events, entry.commitment)

        # A reservation that is gone from the file may have been given to another run.
        if not (reserved.covers(step) and entry.id in contents.reserved):
            ahead = self._left(step) if self.plan.uses else max(8, entry.uses() // 4)
            ahead = self.prepaid(step) if entry.commitment and entry.commitment.uses else ahead
            whole = bool(self.plan.uses and not entry.segments)
            if not reserved.extend(step, ahead, fits, whole=whole):
                raise store.refusal(contents, "This run" if whole else "This step")
        contents.reserved.pop(entry.id, None)
        if (left := reserved.until - entry.uses(step)) > 0:
            contents.reserved[entry.id] = list(entry.sampling.event(reserved.floor, left)[:3])
            self._alive = self._alive or store.hold(entry.id)
        elif self._alive:
            store.let_go(self._alive)
            self._alive = None
