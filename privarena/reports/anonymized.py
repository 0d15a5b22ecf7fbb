"""The page that shows each author's texts before and after, what was inferred, and what still leaks."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from attacks.text import score_guess
from privacy.files import write_text
from privacy.text import Anonymized, Inference
from privacy.text.loop import Round, is_same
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
        found, had, has = {}, self.before.leaks, self.after.leaks
        for attribute in self.after.case.attributes:
            name = attribute.name
            first, last = (one.inferences[name].guesses[:1] for one in (self.before, self.after))
            named = [*self.before.stated.get(name, ()), *(one.partition(",")[0] for one in first if name in had)]
            if name in self.after.stated:
                found[name] = f"yes: stated outright, as “{'”, “'.join(self.after.stated[name][:5])}”"
            elif (
                first and last and (name in had or name in has) and score_guess(attribute, first[0], last[0]) != "wrong"
            ):
                found[name] = "yes: the same guess"
            elif attribute.kind != "choice" and Inference("ok", evidence=tuple(named)).is_grounded(self.after.case):
                found[name] = "maybe: the texts still hold what was stated or guessed before"
            elif name in has:
                found[name] = "maybe: a new clue"
        return found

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
