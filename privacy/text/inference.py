"""What an adversary is asked, and what it answers. Both restate secrets, so neither shows them in its repr."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from privacy.text.attributes import Attribute

SEPARATOR = "\n\n"


@dataclass(frozen=True)
class Case:
    """All of one author's texts, since clues add up across them."""

    texts: tuple[str, ...] = field(repr=False)
    attributes: tuple[Attribute, ...]

    @property
    def joined(self) -> str:
        return SEPARATOR.join(self.texts)


@dataclass(frozen=True)
class Inference:
    """`status` is "ok", or why there is no answer: "no_guess", "refused", "unreadable", "cut_off", "too_long",
    "timeout" or "server_error". `certainty` runs from 1 to 5, and a low one doesn't mean that the guess is wrong.

    A local model adds `strength`, how far from 0 to 1 the text moved it toward its guess, and `weights`: a
    (start, end, weight) for each token of `Case.joined`, higher where hiding it would weaken the guess more.
    `parts` is the number of parts in which the texts were read.
    """

    status: str
    guesses: tuple[str, ...] = field(default=(), repr=False)
    evidence: tuple[str, ...] = field(default=(), repr=False)
    certainty: int | None = None
    reasoning: str = field(default="", repr=False)
    strength: float = 1.0
    weights: tuple[tuple[int, int, float], ...] = field(default=(), repr=False)
    parts: int = 1

    def is_grounded(self, case: Case) -> bool:
        """Whether it quotes the texts. A loop that acts on anything less chases imagined leaks."""
        text = _plain(case.joined)
        pieces = (_plain(piece) for quote in self.evidence for piece in re.split(r"\.\.\.|…", quote))
        return any(piece.strip() and piece in text for piece in pieces)


Inferences = Mapping[str, Inference]


class Adversary(Protocol):
    @property
    def name(self) -> str:
        """The model's, so that a report can tell when two adversaries are one."""

    def infer(self, cases: Sequence[Case]) -> list[Inferences]:
        """For each case, an inference for each of its attributes."""


def _plain(text: str) -> str:
    """Its words alone, as models quote punctuation loosely."""
    return " {} ".format(" ".join(re.findall(r"\w+", text.casefold())))
