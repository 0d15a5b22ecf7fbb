"""The page that shows each author's texts before and after, what was inferred, and what still leaks."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from attacks.text import score_guess
from privacy.files import write_text
from privacy.text import Anonymized, Attribute, Inference
from privacy.text.loop import Round, is_same
from privacy.text.vocabulary import CUES, GENERAL, GRAMMAR
from privarena.data.documents import WITHHELD
from privarena.reports.pages import render

_STOPS = {
    "no_evidence": "the reader finds no clue to quote",
    "rounds": "the rounds ran out",
    "utility": "any further edit would have changed too much (least_rouge)",
    "unchanged": "a clue is left, and the editor changed nothing",
    "done": "one pass was made",
}
_FAILURES = {
    "refused": "refused",
    "no_guess": "made no guess at all",
    "unreadable": "gave a reply that couldn't be used (try a larger model)",
    "cut_off": "was cut off (if it thinks before it answers, raise thinking_tokens= and context=)",
    "too_long": "couldn't fit even a part of the texts in its context (raise context=, or give fewer attributes)",
    "timeout": "timed out (raise timeout=)",
    "server_error": "had a server error",
}
_NO_VALUE = GRAMMAR | GENERAL | {"old", "year", "early", "late", "other", "better", "half"}
_MOST_MARKED = 3000  # words; comparing is quadratic at worst


@dataclass(frozen=True)
class Finding:
    """`before` is of the `given` texts with their identifiers masked."""

    name: str
    lines: list[int]
    result: Anonymized
    before: Round
    after: Round | None
    given: tuple[str, ...] = field(default=(), repr=False)
    defense: str = "adversarial"

    @property
    def originals(self) -> tuple[str, ...]:
        return self.given or self.before.case.texts

    @cached_property
    def is_withheld(self) -> bool:
        if self.after is None or self.after.failure is not None:
            return True
        unedited = self.originals if self.defense == "presidio" else self.before.case.texts
        return self.defense != "mask" and bool(self.after.leaks) and is_same(self.after.case.texts, unedited)

    @property
    def released(self) -> tuple[str, ...]:
        return self.after.case.texts if self.after and not self.is_withheld else (WITHHELD,) * len(self.lines)

    @property
    def outcome(self) -> str:
        stop = (self.after and self.after.failure) or self.result.stop
        stop = "unchanged" if self.is_withheld and stop in ("done", "no_evidence") else stop
        who, _, status = stop.partition("_")
        cause = _STOPS.get(stop) or f"the {'reader' if who == 'adversary' else who} {_FAILURES[status]}"
        state = "Withheld" if self.is_withheld else "Left as it was" if self.released == self.originals else "Edited"
        return f"{state}: {cause}."

    @cached_property
    def leaks(self) -> dict[str, str]:
        """A guess that had evidence and still stands counts, however unsure the reader has become. So does what
        the texts state outright, whatever the reader says."""
        if self.after is None or self.is_withheld:
            return {}
        causes = {one.name: self._leak(one, self.after) for one in self.after.case.attributes}
        return {name: cause for name, cause in causes.items() if cause}

    def _leak(self, attribute: Attribute, after: Round) -> str | None:
        name = attribute.name
        if name in after.stated:
            return f"yes: stated outright, as “{'”, “'.join(after.stated[name][:5])}”"
        old, new = self.before.inferences[name], after.inferences[name]
        had, has = name in self.before.leaks, name in after.leaks
        is_kept = old.guesses and new.guesses and score_guess(attribute, old.guesses[0], new.guesses[0]) != "wrong"
        if is_kept and (had or has):
            return "yes: the same guess"
        values = re.findall(r"\w+", " ".join(self.before.stated.get(name, ())).casefold())
        held = [word for word in values if len(word) > 1 and word not in _NO_VALUE]
        if had and old.guesses and attribute.kind != "choice":
            held.append(old.guesses[0].partition(",")[0])
        if had and (new.status == "no_guess" or (old.weights and name in CUES)):
            held += old.evidence
        if Inference("ok", evidence=tuple(held)).is_grounded(after.case):
            return "maybe: the texts still hold what was stated, guessed or quoted before"
        if attribute.kind in ("place", "job") and any(
            score_guess(attribute, value, guess) == "correct"
            for value in self.before.stated.get(name, ())
            for guess in new.guesses
        ):
            return "maybe: what was stated before is among the reader's guesses"
        if has:
            return "maybe: a new clue"
        if any(name in last.leaks for last in self.result.rounds[-1:]):
            return "maybe: the reader that steered the edits still finds a clue"
        if all(one.status == "no_guess" for own in (self.before, after) for one in own.inferences.values()):
            return "maybe: the reader made no guess at all, even from the original"
        return None

    @cached_property
    def unchecked(self) -> list[str]:
        """The attributes at which the reader made no guess, so that only the rules looked for them."""
        answers = self.after.inferences if self.after and not self.is_withheld else {}
        return [name for name, one in answers.items() if not one.guesses and name not in self.leaks]

    @property
    def texts(self) -> Iterator[tuple[int, list[tuple[str, bool]], list[tuple[str, bool]]]]:
        """Each text's line, and its pieces before and after, with whether they differ."""
        for line, old, new in zip(self.lines, self.originals, self.released, strict=True):
            a, b = (re.findall(r"\w+\s*|\W\s*", text) for text in (old, new))
            if self.is_withheld or len(a) > _MOST_MARKED:
                yield line, [(old, False)], [(new, False)]
                continue
            steps = difflib.SequenceMatcher(None, list(map(str.strip, a)), list(map(str.strip, b)), False).get_opcodes()
            yield (
                line,
                [("".join(a[i:j]), kind != "equal") for kind, i, j, _, _ in steps if j > i],
                [("".join(b[i:j]), kind != "equal") for kind, _, _, i, j in steps if j > i],
            )


def write_page(path: Path, findings: list[Finding], notes: list[str], method: str) -> None:
    html = render("anonymized", findings=findings, notes=notes, method=method)
    path.touch(mode=0o600)
    write_text(path, html.encode(errors="replace").decode())
