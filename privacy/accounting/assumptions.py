"""What the guarantee rests on, each marked from what the ledger observed."""

from dataclasses import dataclass

from privacy.accounting.ledger import Entry


@dataclass(frozen=True)
class Assumption:
    claim: str
    status: str  # "checked", "unchecked" or "broken"
    detail: str


def assumptions(entries: list[Entry]) -> list[Assumption]:
    if not entries:
        return []
    return [
        Assumption("Sampling matches the analysis", *_sampling(entries)),
        Assumption("The model keeps examples apart", *_model(entries)),
        Assumption("The loss keeps examples apart", *_loss(entries)),
        Assumption("Noise is secret and never replayed", *_noise(entries)),
        Assumption("Each record stands for one person", "unchecked", "Someone with several records is protected less."),
    ]


def _sampling(entries: list[Entry]) -> tuple[str, str]:
    if skipped := sum(entry.skipped_batches for entry in entries):
        return "unchecked", (
            f"The loop skipped or reordered {skipped} batches. The guarantee holds only if that didn't depend on "
            "their size, contents or loss."
        )
    return "checked", "Each step used up one fresh batch from the engine's loader, in the order drawn."


def _model(entries: list[Entry]) -> tuple[str, str]:
    if all(entry.probed for entry in entries):
        return "checked", "Forward and backward probes, on a sample of the batches, found no example reaching another."
    return "unchecked", "No batch held two examples to compare."


def _loss(entries: list[Entry]) -> tuple[str, str]:
    statuses = {status for entry in entries for status in entry.losses.values()}
    if "broken" in statuses:
        return "broken", "engine.validate found that a loss of the form used in training couples examples."
    if statuses == {"checked"}:
        return "checked", "engine.validate got the same gradient for each example alone and beside others."
    return "unchecked", "Run engine.validate with the loss that the training loop uses."


def _noise(entries: list[Entry]) -> tuple[str, str]:
    sources = {entry.noise for entry in entries}
    if "seeded" in sources:
        return "unchecked", "It came from a seed or generator that the caller supplied."
    kind = "cryptographic" if sources == {"cryptographic"} else "not cryptographic"
    return "checked", f"Every step drew on fresh system entropy, which is never stored. The generator is {kind}."
