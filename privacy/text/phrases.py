"""A more general phrase for a span, chosen by a causal model from a closed list of words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from privacy.text.forest import ROOT, Forest
from privacy.text.vocabulary import GENERAL

_BEAM, _LONGEST, _BATCH = 3, 3, 24
_MARGIN = 2.0  # of log-probability; a phrase that is further behind the best fits its sentence badly
_EXAMPLES = [
    ("We have lived in", "Glasgow", "for years now", "my city"),
    ("another long day on the", "ward", "and I am tired", "job"),
    ("I am a", "dental hygienist", ", so I see it", "worker"),
    ("nothing beats a hot", "pierogi", "on a cold day", "snack"),
    ("we walked along the", "Danube", "after dinner", "river"),
    ("back when I was", "34", ", things were easy", "a certain age"),
    ("spent the night", "debugging", "with my team", "working"),
    ("my", "patients", "always ask me that", "people"),
    ("love the", "Norwegian", "winters, honestly", "local"),
    ("after I finished my", "PhD in biology", "I took a break", "studies"),
    ("it cost me", "300 francs", "last time", "some money"),
    ("if you ever visit", "Portugal", ", try it", "the country"),
    ("had to redo my", "mascara", "twice today", "look"),
    ("cheering for", "Arsenal", "every weekend", "the team"),
    ("I have been", "divorced", "for a while", "in a certain situation"),
    ("a stroll past", "Sagrada Familia", "at sunset", "a local landmark"),
]


@dataclass(frozen=True)
class Slot:
    """A span with the few words around it. "My" is allowed only where the text says that the thing is the author's."""

    before: str = field(repr=False)
    span: str = field(repr=False)
    after: str = field(repr=False)
    is_own: bool = False

    @property
    def prompt(self) -> str:
        return f"{self.before} [ {self.span} ] {self.after} => {' '.join(self.before.split()[-2:])} ["


class Phraser:
    """Beam search in which each token is one of the general words, so nothing else can be written."""

    def __init__(self, network: Any, tokenizer: Any) -> None:
        self._tokenizer, self._device = tokenizer, network.device
        start = len(self._tokens("["))
        spelled = {word: self._tokens(f"[ {word}")[start:] for word in sorted({*GENERAL, "my", "]"})}
        self._words = {tokens[0]: word for word, tokens in spelled.items() if len(tokens) == 1 and word != "]"}
        self._end = spelled["]"][0]
        lines = [f"{Slot(*example[:3]).prompt} {example[3]} ]\n" for example in _EXAMPLES]
        self._examples = Forest(network)
        prompt = "The words in brackets are replaced by more general ones that fit the sentence.\n\n" + "".join(lines)
        self._root = self._examples.grow(ROOT, tokenizer.encode(prompt))[-1]
        self._examples.read([])

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def propose(self, slots: Sequence[Slot]) -> list[list[tuple[str, float]]]:
        """For each slot, up to three phrases with their log-probabilities, the best first."""
        return [one for start in range(0, len(slots), _BATCH) for one in self._search(slots[start : start + _BATCH])]

    def _search(self, slots: Sequence[Slot]) -> list[list[tuple[str, float]]]:
        forest = self._examples.fork()
        beams: list[list[tuple[float, list[str], int]]] = [
            [(0.0, [], forest.grow(self._root, self._tokens(slot.prompt))[-1])] for slot in slots
        ]
        ended: list[list[tuple[str, float]]] = [[] for _ in slots]
        allowed = [self._allowed(slot) for slot in slots]
        for length in range(_LONGEST + 1):
            forest.read([node for beam in beams for _, _, node in beam])
            for beam, done, tokens in zip(beams, ended, allowed, strict=True):
                longer = []
                for score, words, node in beam:
                    after = forest.after(node)
                    if words:
                        done.append((" ".join(words), score + float(after[self._end])))
                    values, places = after[tokens].topk(_BEAM)
                    for value, token in zip(values.tolist(), tokens[places].tolist(), strict=True):
                        longer.append((score + value, [*words, self._words[token]], node, token))
                least = max((score for _, score in done), default=-math.inf) - _MARGIN
                done[:] = sorted((one for one in done if one[1] >= least), key=lambda one: -one[1])[:_BEAM]
                kept = [one for one in sorted(longer, reverse=True)[:_BEAM] if one[0] > least and length < _LONGEST]
                beam[:] = [(score, words, forest.grow(node, [token])[-1]) for score, words, node, token in kept]
        return ended

    def _allowed(self, slot: Slot) -> Any:
        """A word of the span itself would hide nothing."""
        banned = {*slot.span.casefold().split(), *([] if slot.is_own else ["my"])} - {"a", "an", "the"}
        return torch.tensor([token for token, word in self._words.items() if word not in banned], device=self._device)
