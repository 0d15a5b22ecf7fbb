"""What the guarantee rests on, each marked from what the ledger and the audits observed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from privacy.accounting.ledger import BY_PERSON, Entry, Stated

AUDITED = "Clipping and noise are as stated"
_FRESH, _CRYPTOGRAPHIC = "Noise is fresh and its seed secret", "The generator is cryptographic"
_INPUTS = "The settings, the schema, and any reference set or queries get no noise, and must owe nothing to the data."
_CLAIMS = {
    "sampling": "Sampling matches the analysis",
    "model": "The model keeps examples apart",
    "loss": "The loss keeps examples apart",
}
# The worst comes first. Whatever is neither broken nor checked counts as unchecked.
_DETAILS = {
    "sampling": {
        "skipped": "The loop skipped or reordered batches. That must not depend on their size, contents or loss.",
        "transformed": "The loop transformed its batches, so the engine knew them only by their size and turn.",
        "unchecked": "It wasn't observed.",
        "checked": "Each step used up one fresh batch from the engine's loader, in the order drawn.",
    },
    "model": {
        "broken": "A later probe found that steps like those already taken mix examples.",
        "padded": "The batches' shapes varied. Run engine.validate to see that padding changes no gradient.",
        "unchecked": "No batch held two examples to compare.",
        "checked": "Forward and backward probes, on a sample of the batches, found no example reaching another.",
    },
    "loss": {
        "broken": "engine.validate found that a loss of the form used in training couples examples.",
        "unchecked": "Run engine.validate with a function that holds all that the loop does from batch to loss.",
        "checked": "On a dozen varied records, engine.validate got the same gradients alone and beside others.",
    },
}
_UNSEEN = {
    "plan": "This is a plan: nothing ran.",
    "opacus": "Opacus's history doesn't record it.",
    "release": "A release in the ledger is taken as its maker described it.",
}
_OPACUS_SAMPLING = "Opacus records a Poisson rate even for shuffled batches, for which this ε doesn't hold."


@dataclass(frozen=True)
class Assumption:
    claim: str
    status: str  # "checked", "unchecked" or "broken"
    detail: str


def assumptions(entries: list[Entry | Stated], audits: list[dict[str, Any]], *, tuned: bool) -> list[Assumption]:
    if not entries:
        return []
    watched = [entry for entry in entries if isinstance(entry, Entry)]
    origins = [entry.origin for entry in entries if isinstance(entry, Stated)]
    checks = {
        **{claim: _observed(watched, name) for name, claim in _CLAIMS.items()},
        _FRESH: _noise(watched),
        _CRYPTOGRAPHIC: _generator(watched),
        AUDITED: _audited(watched, audits),
    }
    drawn = [entry for entry in entries if entry.noise]
    if not watched and drawn == entries:  # an aggregator's releases, which have no sampling, model or loss
        return [
            Assumption("All other inputs are public", "unchecked", _INPUTS),
            Assumption("Each teacher sees only its shard", "unchecked", "Code of your own in a teacher isn't watched."),
            Assumption(_FRESH, *_noise(drawn)),
            Assumption(_CRYPTOGRAPHIC, *_generator(drawn)),
            Assumption(AUDITED, *_audited([], audits)),
            _unit(entries),
        ]
    found = []
    for claim, (status, detail) in checks.items():
        about_training = claim in (_CLAIMS["model"], _CLAIMS["loss"])  # a release has neither
        unseen = set(origins) - ({"release"} if watched and about_training else set())
        if unseen and status != "broken" and (status == "checked" or not watched):
            is_rate = "opacus" in origins and claim.startswith("Sampling")
            status, detail = "unchecked", _OPACUS_SAMPLING if is_rate else _UNSEEN[origins[0]]
        found.append(Assumption(claim, status, detail))
    if tuned:
        detail = "The other runs and their number must stay secret, and the score that picks the best must be public."
        found.append(Assumption("Only the best run is released", "unchecked", detail))
    return [*found, _unit(entries)]


def _unit(entries: list[Entry | Stated]) -> Assumption:
    if entries[0].neighbours == BY_PERSON:
        return Assumption(
            "Each id is one person", "unchecked", "Whoever has several, or shares one, is protected less."
        )
    return Assumption("Each record is one person", "unchecked", "Someone with several is protected less.")


def _observed(entries: list[Entry], name: str) -> tuple[str, str]:
    details = _DETAILS[name]
    found = {mark if (mark := entry.checks.get(name)) in details else "unchecked" for entry in entries}
    worst = next((mark for mark in details if mark in found), "unchecked")
    return worst if worst in ("broken", "checked") else "unchecked", details[worst]


def _noise(entries: Sequence[Entry | Stated]) -> tuple[str, str]:
    if any(entry.noise == "seeded" for entry in entries):
        return "unchecked", "It came from a seed or generator that the caller supplied."
    return "checked", "Every step drew on fresh system entropy, which is never stored."


def _generator(entries: Sequence[Entry | Stated]) -> tuple[str, str]:
    if all(entry.noise == "cryptographic" for entry in entries):
        return "checked", "Every bit came from a cryptographic generator (secure_mode)."
    return (
        "unchecked",
        "Only secure_mode's is. With a faster one, the guarantee assumes that nobody works out its state.",
    )


def _audited(entries: list[Entry], audits: list[dict[str, Any]]) -> tuple[str, str]:
    if refuting := next((audit["kind"] for audit in audits if audit["refuted"]), None):
        return "broken", f"The {refuting} audit measured more leakage than the claim allows."

    def vouches(audit: dict[str, Any], entry: Entry) -> bool:
        """An audit that measured half of the claimed μ would have caught half the noise."""
        noises, counts = [segment.noise_multiplier for segment in entry.segments], audit["counts"]
        alike = audit["kind"] == "canary" and (counts["clipping"], counts["denoiser"]) == (
            entry.clipping,
            entry.denoiser,
        )
        noise = counts.get("noise_multiplier", 0)
        return alike and 0.99 * min(noises) <= noise <= 1.01 * max(noises) and audit["mu"] * noise > 0.5

    if entries and all(any(vouches(audit, entry) for audit in audits) for entry in entries):
        return "checked", "With the same settings, canary gradients on each parameter leaked no more than is allowed."
    if any(audit["kind"] == "canary" for audit in audits):
        return "unchecked", "The canary audit had other settings than a run here, or too few steps to tell."
    return "unchecked", "No canary audit was run."
