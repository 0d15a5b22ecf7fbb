"""What the steps and `validate` showed of one model's assumptions, and its marks on the ledger.

The details depend on the data, so they stay in memory. The ledger gets one mark for each assumption.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from torch import Tensor

from privacy.accounting.ledger import Entry
from privacy.errors import PrivacyError

_WORST_FIRST = ["broken", "unchecked", "checked"]


class Doubt(StrEnum):
    """Something that may be harmless, but leaves an assumption unchecked. Its value is the ledger's mark."""

    SKIPPED = "skipped"
    COUNTED = "counted"
    TRANSFORMED = "transformed"
    PADDED = "padded"
    REWRITTEN = "rewritten"
    PUBLIC = "public"
    CARRIED = "carried"
    INDEXED = "indexed"
    UNDECIDED = "undecided"
    DIFFERS = "differs"
    DRIFTS = "drifts"
    REWEIGHTED = "reweighted"
    UNCOMPARED = "uncompared"


_ABOUT = {
    "sampling": [Doubt.SKIPPED, Doubt.TRANSFORMED, Doubt.COUNTED],
    "model": [Doubt.PADDED, Doubt.REWRITTEN, Doubt.CARRIED, Doubt.INDEXED, Doubt.UNDECIDED, Doubt.PUBLIC],
    "loss": [Doubt.DIFFERS, Doubt.DRIFTS, Doubt.REWEIGHTED, Doubt.UNCOMPARED],
}
_WARNINGS = {
    Doubt.PADDED: "The batches' shapes vary, as when each is padded to its longest example. If padding changes an "
    "example's gradient, the privacy guarantee doesn't hold. Run engine.validate to find out.",
    Doubt.SKIPPED: "The loop skipped or reordered batches, or drew two for one step. If that depends on their size, "
    "contents or loss, or if both reach the step, the privacy guarantee doesn't hold. Empty batches and NaNs need no "
    "skipping.",
    Doubt.REWRITTEN: "The loop changed the model's weights or buffers outside optimizer.step(). If it used the batch "
    "to do so, the privacy guarantee doesn't hold. If it used only the weights or public data, make the change inside "
    "`with optimizer.public():`.",
    Doubt.REWEIGHTED: "The penalty on the weights has come, gone or changed its coefficients or its centre. It isn't "
    "clipped, so if that depends on an earlier batch or its loss, the privacy guarantee doesn't hold. A schedule is "
    "harmless.",
    Doubt.CARRIED: "The model read a tensor that it computed from an earlier batch. If that holds anything of the "
    "batch's records, as a recurrent state or a memory bank does, the privacy guarantee doesn't hold.",
    Doubt.DIFFERS: "The loop's gradients aren't those of the loss that engine.validate was given, so its loss is "
    "unchecked. Validate a function that holds all that the loop does from batch to loss, or use private_steps.",
    Doubt.DRIFTS: "One record's loss changed between two steps, with the same weights. If the loss keeps something of "
    "earlier batches, such as a memory bank, the privacy guarantee doesn't hold. A schedule is harmless.",
}


@dataclass
class Observed:
    """Of one step, or of many. A loss's form names its operations, and whether the loop made inputs of its own."""

    loss_forms: set[str] = field(default_factory=set)
    doubts: set[Doubt] = field(default_factory=set)
    probed: bool = False
    compared: set[str] = field(default_factory=set)  # the forms that matched the core's gradients in a real step


@dataclass
class Validation:
    """What one call of `validate` established."""

    loss: Callable[..., Tensor]
    losses: dict[str, str] = field(default_factory=dict)  # form of a loss -> "checked", "unchecked" or "broken"
    padding_checked: bool = False
    has_penalty: bool = False
    mixes: bool | None = None  # whether the probes saw one example reach another; None if they didn't finish


@dataclass
class Observations:
    entries: list[tuple[Entry, Observed]] = field(default_factory=list)
    verdicts: dict[str, str] = field(default_factory=dict)  # form of a loss -> its status
    functions: dict[str, Callable[..., Tensor]] = field(default_factory=dict)  # form -> the function that was validated
    padding_checked: bool = False
    mixes: bool = False
    passed: Validation | None = None  # the latest, unless it found a problem

    def admit(self, step: Observed) -> None:
        if self.mixes or any(self.verdicts.get(form) == "broken" for form in step.loss_forms):
            raise PrivacyError(
                f"A test found that this {'model or its loss' if self.mixes else 'loss'} couples examples. Mend it and "
                "run engine.validate again, or train with private_steps, which shows it one record at a time."
            )

    def seen_in(self, entry: Entry) -> Observed:
        return next(seen for known, seen in self.entries if known is entry)

    def note(self, entry: Entry, step: Observed) -> None:
        seen = self.seen_in(entry)
        for doubt in sorted(step.doubts - seen.doubts - self._settled()):
            if doubt in _WARNINGS:
                warnings.warn(_WARNINGS[doubt], stacklevel=6)
        seen.loss_forms |= step.loss_forms
        seen.doubts |= step.doubts
        seen.compared |= step.compared
        seen.probed = step.probed
        self._mark(entry, seen)

    def judge(self, result: Validation) -> None:
        self.passed = result if result.losses and "broken" not in result.losses.values() else None
        self.verdicts |= result.losses
        self.functions |= dict.fromkeys(result.losses, result.loss)
        self.padding_checked |= result.padding_checked
        self.mixes = self.mixes if result.mixes is None else result.mixes
        for entry, seen in self.entries:
            if entry.steps:
                self._mark(entry, seen)

    def _settled(self) -> set[Doubt]:
        return {Doubt.PADDED} if self.padding_checked else set()

    def _mark(self, entry: Entry, seen: Observed) -> None:
        verdicts = [self.verdicts.get(form, "unchecked") for form in seen.loss_forms] or ["unchecked"]
        loss = min(verdicts, key=_WORST_FIRST.index)
        doubts = (seen.doubts - self._settled()) | ({Doubt.UNCOMPARED} if seen.loss_forms - seen.compared else set())
        found = {"sampling": "checked", "model": "checked" if seen.probed else "unchecked", "loss": loss}
        for name, mark in found.items():
            if entry.checks.get(name) == "broken" or (name == "model" and self.mixes):
                mark = "broken"
            elif name != "loss" or mark == "checked":
                mark = next((doubt.value for doubt in _ABOUT[name] if doubt in doubts), mark)
            entry.checks[name] = mark
