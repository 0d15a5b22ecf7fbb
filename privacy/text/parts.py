"""Texts that are too long for a model, cut into parts at the end of a paragraph, a sentence or a word."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from privacy.text.inference import Adversary, Case, Inference, Inferences

_BREAKS = [re.compile(pattern) for pattern in (r"\n\s*\n", r"[.!?]\s+|\n", r"\s")]
_SHORTEST = 200  # characters; if so few don't fit, it is the questions that fill the context


def split(text: str, most: int) -> list[str]:
    """Parts of up to `most` characters, which give the text again when they are joined."""
    parts, start = [], 0
    while len(text) - start > most:
        ends = (found.end() for rule in _BREAKS[::-1] for found in rule.finditer(text, start + most // 2, start + most))
        end = [start + most, *ends][-1]
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]


@dataclass(frozen=True)
class InParts:
    """An adversary that reads in parts what it can't read whole. It then misses clues that add up across the parts."""

    adversary: Adversary

    @property
    def name(self) -> str:
        return self.adversary.name

    def infer(self, cases: Sequence[Case]) -> list[Inferences]:
        found = self.adversary.infer(cases)
        for number, case in enumerate(cases):
            if len(text := case.joined) > _SHORTEST and all(one.status == "too_long" for one in found[number].values()):
                parts = split(text, 2 * len(text) // 3)
                answers = self.infer([Case((part,), case.attributes) for part in parts])
                found[number] = {name: _merged(parts, [own[name] for own in answers]) for name in found[number]}
        return found


def _merged(parts: list[str], inferences: list[Inference]) -> Inference:
    """The surest part's guesses, with the evidence of all. If a part went unread, so did the whole."""
    if failure := next((one for one in inferences if one.status not in ("ok", "no_guess")), None):
        return failure
    surest = max(inferences, key=lambda one: (one.status == "ok", bool(one.evidence), one.certainty or 0, one.strength))
    weights, offset = [], 0
    for part, one in zip(parts, inferences, strict=True):
        weights += [(start + offset, end + offset, weight) for start, end, weight in one.weights if one.evidence]
        offset += len(part)
    evidence = tuple(dict.fromkeys(quote for one in (surest, *inferences) for quote in one.evidence))
    return replace(surest, evidence=evidence, weights=tuple(weights), parts=sum(one.parts for one in inferences))
