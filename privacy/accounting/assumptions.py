"""What the guarantee rests on, each marked from what the ledger observed."""

from dataclasses import dataclass

from privacy.accounting.ledger import Entry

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


@dataclass(frozen=True)
class Assumption:
    claim: str
    status: str  # "checked", "unchecked" or "broken"
    detail: str


def assumptions(entries: list[Entry]) -> list[Assumption]:
    if not entries:
        return []
    return [
        *(Assumption(claim, *_observed(entries, name)) for name, claim in _CLAIMS.items()),
        Assumption("Noise is secret and never replayed", *_noise(entries)),
        Assumption("Each record stands for one person", "unchecked", "Someone with several records is protected less."),
    ]


def _observed(entries: list[Entry], name: str) -> tuple[str, str]:
    details = _DETAILS[name]
    found = {mark if (mark := entry.checks.get(name)) in details else "unchecked" for entry in entries}
    worst = next(mark for mark in details if mark in found)
    return worst if worst in ("broken", "checked") else "unchecked", details[worst]


def _noise(entries: list[Entry]) -> tuple[str, str]:
    sources = {entry.noise for entry in entries}
    if "seeded" in sources:
        return "unchecked", "It came from a seed or generator that the caller supplied."
    kind = "cryptographic" if sources == {"cryptographic"} else "not cryptographic"
    return "checked", f"Every step drew on fresh system entropy, which is never stored. The generator is {kind}."
