"""What the steps and `validate` showed of one model's assumptions, and its mark on the ledger.

The details depend on the data, so they stay in memory. The ledger gets one status for each assumption.
"""

import warnings
from dataclasses import dataclass, field

from privacy.accounting.ledger import Entry
from privacy.errors import PrivacyError

_WORST_FIRST = ["broken", "unchecked", "checked"]


@dataclass
class Observed:
    """Of one step, or of many. A loss's form names its operations, and whether the loop made inputs of its own."""

    loss_forms: set[str] = field(default_factory=set)
    padded: bool = False
    transformed: bool = False
    probed: bool = False
    skipped: int = 0


@dataclass
class Observations:
    entries: list[tuple[Entry, Observed]] = field(default_factory=list)
    verdicts: dict[str, str] = field(default_factory=dict)  # form of a loss -> its status
    padding_checked: bool = False

    def admit(self, step: Observed) -> None:
        if any(self.verdicts.get(form) == "broken" for form in step.loss_forms):
            raise PrivacyError("engine.validate found that this loss couples examples. Mend it, and validate it again.")

    def note(self, entry: Entry, step: Observed) -> None:
        seen = next(seen for known, seen in self.entries if known is entry)
        if step.padded and not seen.padded and not self.padding_checked:
            warnings.warn(
                "The batches' shapes vary, as when each is padded to its longest example. If padding changes an "
                "example's gradient, the privacy guarantee doesn't hold. Run engine.validate to find out.",
                stacklevel=7,
            )
        if step.skipped and not seen.skipped:
            warnings.warn(
                "The loop skipped or reordered batches. If that depends on their size, contents or loss, the "
                "privacy guarantee doesn't hold. Empty batches and NaNs need no skipping.",
                stacklevel=7,
            )
        seen.loss_forms |= step.loss_forms
        seen.padded, seen.probed, seen.skipped = seen.padded or step.padded, step.probed, seen.skipped + step.skipped
        seen.transformed |= step.transformed
        self._mark(entry, seen)

    def judge(self, verdicts: dict[str, str], padding_checked: bool) -> None:
        self.verdicts |= verdicts
        self.padding_checked |= padding_checked
        for entry, seen in self.entries:
            self._mark(entry, seen)

    def _mark(self, entry: Entry, seen: Observed) -> None:
        losses = [self.verdicts.get(form, "unchecked") for form in seen.loss_forms] or ["unchecked"]
        found = {
            "sampling": "skipped" if seen.skipped else "transformed" if seen.transformed else "checked",
            "model": "padded"
            if seen.padded and not self.padding_checked
            else "checked"
            if seen.probed
            else "unchecked",
            "loss": min(losses, key=_WORST_FIRST.index),
        }
        entry.checks = {name: "broken" if entry.checks.get(name) == "broken" else found[name] for name in found}
