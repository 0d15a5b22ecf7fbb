"""What the guarantee rests on, each marked from what the ledger and the audits observed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from privacy.accounting.ledger import BY_PERSON, Basis, DeclaredEntry, Entry, is_aggregation, is_statistics
from privacy.reporting import graphs

AUDITED = "Clipping and noise are as stated"
_FRESH, _CRYPTOGRAPHIC = "Noise is fresh and its seed secret", "The generator is cryptographic"
_INPUTS = "The settings, the schema, and any reference set or queries get no noise, and must owe nothing to the data."
_CLAIMS = {
    "sampling": "Sampling matches the analysis",
    "model": "The model keeps examples apart",
    "loss": "The loss keeps examples apart",
}
_BUILT = "built"  # stands for "checked" in an entry whose basis is construction
# The worst comes first. Whatever is neither broken, checked nor built counts as unchecked.
_DETAILS = {
    "sampling": {
        "broken": "A schedule counted the parts of split batches, so the weights may show the batches' sizes.",
        "skipped": "The loop skipped or reordered batches, or drew two for one step. That must not depend on their "
        "size, contents or loss, and only one may reach the step.",
        "transformed": "The loop transformed its batches, so the engine knew them only by their size and turn.",
        "counted": "Batches were split without padding, so the number of parts tells their sizes. Nothing that shapes "
        "the model, such as an average of weights or a last step, may have counted parts.",
        "failed": "A step ended in an error. That must not depend on which records were drawn.",
        "unchecked": "It wasn't observed.",
        "checked": "Each step used up one fresh batch from the engine's loader, in the order drawn.",
        _BUILT: "The engine drew every batch itself, and took one step on each.",
    },
    "model": {
        "broken": "The model was found to mix examples, or to have had data written into it.",
        "padded": "The batches' shapes varied. Run engine.validate to see that padding changes no gradient.",
        "rewritten": "The loop changed weights or buffers between steps. It must not have used the data to do so.",
        "carried": "The model read a tensor that it had computed from an earlier batch. It must hold nothing of it.",
        "indexed": "The records look like row numbers. Whatever is looked up by them counts as public.",
        "undecided": "A probe couldn't tell mixing from rounding or from the model's own randomness.",
        "public": "Between steps, the loop could change the model inside optimizer.public(). Any data that it used "
        "there must be public, as ε doesn't cover it.",
        "unchecked": "No batch held two examples to compare.",
        "checked": "Forward and backward probes, on a sample of the batches, found no example reaching another.",
        _BUILT: "It was run on one record at a time, and couldn't write to its parameters or buffers.",
    },
    "loss": {
        "broken": "A loss that was used in training was found to couple examples, or to keep state between them.",
        "differs": "The loop's gradients weren't those of the loss that engine.validate was given.",
        "drifts": "A record's loss changed between steps, with the same weights. It must keep nothing of earlier "
        "batches.",
        "reweighted": "An unclipped penalty on the weights changed between steps. That must not depend on the data.",
        "uncompared": "engine.validate found no fault in a dozen records, but the real steps couldn't be compared "
        "closely with each record's own gradient. That takes a call before training, and full precision.",
        "unchecked": "Run engine.validate with a function that holds all that the loop does from batch to loss.",
        "checked": "In engine.validate's trials, each record had the same gradient alone and beside others.",
        _BUILT: "It was called on one record at a time, each read and collated alone.",
    },
}
_STATELESS = (
    "The data set, the collator and the loss keep nothing between records",
    "Python can't forbid a global variable. Private data must reach the loss through its record alone, and leave it "
    "through the loss's value alone. The body of the loop must not train on it.",
)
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


def assumptions(entries: list[Entry | DeclaredEntry], audits: list[dict[str, Any]], *, tuned: bool) -> list[Assumption]:
    if not entries:
        return []
    of_graph = [Assumption(claim, "unchecked", detail) for claim, detail in graphs.conditions(entries)]
    if graphs.is_of_edges(entries):
        return [*_of_edges(entries, audits), *of_graph]
    watched = [entry for entry in entries if isinstance(entry, Entry)]
    noisy = [*watched, *filter(is_statistics, entries), *filter(is_aggregation, entries)]
    origins = [entry.origin for entry in entries if isinstance(entry, DeclaredEntry) and entry not in noisy]
    checks = {
        **{claim: _observed(watched, name) for name, claim in _CLAIMS.items()},
        _FRESH: _noise(noisy),
        _CRYPTOGRAPHIC: _generator(noisy),
        AUDITED: _audited(watched, audits),
    }
    if checks[AUDITED][0] == "checked" and len(noisy) > len(watched):
        checks[AUDITED] = "checked", f"{checks[AUDITED][1]} The noisy counts beside the training weren't audited."
    drawn = [entry for entry in entries if entry.noise]
    if (
        not watched and not of_graph and drawn == entries
    ):  # an aggregator's releases, which have no sampling, model or loss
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
    if any(entry.basis == Basis.CONSTRUCTION for entry in watched):
        found.append(Assumption(_STATELESS[0], "unchecked", _STATELESS[1]))
    if any(entry.commitment for entry in watched):
        detail = "It must read nothing but the model and its one record. A few steps were tested for that."
        found.append(Assumption("A noisy mean's function keeps records apart", "unchecked", detail))
    if tuned:
        detail = "The other runs and their number must stay secret, and the score that picks the best must be public."
        found.append(Assumption("Only the best run is released", "unchecked", detail))
    return [*found, *of_graph, _unit(entries)]


def _of_edges(entries: list[Entry | DeclaredEntry], audits: list[dict[str, Any]]) -> list[Assumption]:
    """Sums over a graph have no sampling, model or loss."""
    unseen = "unchecked", _UNSEEN["release"]
    is_drawn, is_built = all(entry.noise for entry in entries), all(map(is_aggregation, entries))
    status, detail = _audited([], audits)
    if status != "broken" and audits:
        detail = "One run's canary edges leaked no more than is allowed, which rules out gross faults only."
    own = ("checked", graphs.BOUNDED) if is_built else ("unchecked", "Code of your own isn't watched.")
    return [
        Assumption("Edges reach the release only through noisy sums", *own),
        Assumption(_FRESH, *(_noise(entries) if is_drawn else unseen)),
        Assumption(_CRYPTOGRAPHIC, *(_generator(entries) if is_drawn else unseen)),
        Assumption(AUDITED, status, detail),
    ]


def _unit(entries: list[Entry | DeclaredEntry]) -> Assumption:
    if entries[0].neighbours == BY_PERSON:
        return Assumption(
            "Each id is one person", "unchecked", "Whoever has several, or shares one, is protected less."
        )
    return Assumption("Each record is one person", "unchecked", "Someone with several is protected less.")


def _observed(entries: list[Entry], name: str) -> tuple[str, str]:
    details = _DETAILS[name]
    marks = ((entry.checks.get(name, "unchecked"), entry.basis == Basis.CONSTRUCTION) for entry in entries)
    found = {
        _BUILT if mark == "checked" and built else mark if mark in details else "unchecked" for mark, built in marks
    }
    worst = next((mark for mark in details if mark in found), "unchecked")
    return {"broken": "broken", "checked": "checked", _BUILT: "checked"}.get(worst, "unchecked"), details[worst]


def wording(assumption: dict[str, str]) -> str:
    """A stored status, as a reader sees it. "checked" alone would promise more than a test gives."""
    if assumption["status"] != "checked":
        return assumption["status"]
    if assumption["detail"] in (graphs.BOUNDED, *(details[_BUILT] for details in _DETAILS.values())):
        return "holds by construction"
    return "holds" if assumption["claim"] in (_FRESH, _CRYPTOGRAPHIC) else "tested, no fault found"


def _noise(entries: Sequence[Entry | DeclaredEntry]) -> tuple[str, str]:
    if any(entry.noise == "seeded" for entry in entries):
        return "unchecked", "It came from a seed or generator that the caller supplied."
    return "checked", "Every step drew on fresh system entropy, which is never stored."


def _generator(entries: Sequence[Entry | DeclaredEntry]) -> tuple[str, str]:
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
        noise, alike = counts.get("noise_multiplier", 0), alike and counts.get("bands", 1) == entry.sampling.bands
        return alike and 0.99 * min(noises) <= noise <= 1.01 * max(noises) and audit["mu"] * noise > 0.5

    if entries and all(any(vouches(audit, entry) for audit in audits) for entry in entries):
        if any(entry.commitment for entry in entries):
            return "unchecked", "Canary gradients leaked no more than is allowed, but noisy means aren't audited."
        detail = "With the same settings, canary gradients on each parameter leaked no more than is allowed."
        is_adaptive = any(entry.clipping == "adaptive" for entry in entries)
        return "checked", detail + " That tests the gradient, and not the count that moves the bound." * is_adaptive
    if any(audit["kind"] == "canary" for audit in audits):
        return (
            "unchecked",
            "The canary audit had other settings (noise, clipping, denoiser or bands), or too few steps.",
        )
    return "unchecked", "No canary audit was run."
