"""Small edits that an adversary steers: the words that its guesses rest on are generalised or dropped."""

import bisect
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from privacy.errors import require_probability
from privacy.text.inference import SEPARATOR, Case, Inference, Inferences

Span = tuple[int, int, float]
GAP = "…"
_WORD = re.compile(r"\w+(?:['’-]\w+)*")
_GENERAL = {
    word: general
    for general, own in {
        "partner": "husband wife hubby wifey boyfriend girlfriend fiancé fiancée spouse missus",
        "child": "son daughter",
        "children": "sons daughters",
        "person": "man woman guy gal girl boy lady dude bloke",
        "people": "men women guys gals girls boys ladies",
        "parent": "mother father mom mum dad",
        "their": "his",
        "them": "him",
    }.items()
    for word in own.split()
}
# Hiding one of these hides nothing, and dropping a negation would make the text say what its author didn't.
_GRAMMAR = """
    a an the i i'm i've i'd me my we our you your it it's its is are was were be been am of to in on at for with and
    or but as so that this these those there here have has had do does did from by about if then than just
    not no never nor neither none nobody nothing cannot without dont didnt doesnt cant wont isnt
"""
_KEPT = {*_GRAMMAR.split(), *_GENERAL.values()}


def weighed_words(text: str, weights: Sequence[Span]) -> list[Span]:
    """The words that may be edited, each with the sum of the weights that overlap it."""
    words = [
        found.span()
        for found in _WORD.finditer(text)
        if (key := _key(found[0])) not in _KEPT and not key.endswith("n't")
    ]
    ends, sums = [end for _, end in words], [0.0] * len(words)
    for start, end, weight in weights:
        place = bisect.bisect_right(ends, start)
        while place < len(words) and words[place][0] < end:
            sums[place] += weight
            place += 1
    return [(*word, weight) for word, weight in zip(words, sums, strict=True)]


@dataclass(frozen=True)
class SpanEditor:
    """Each round it proposes one edit for each of `shares`, which changes up to that share of the words.

    It writes nothing of its own but a few general words and "…", so it can't invent a fact.
    """

    shares: Sequence[float] = (0.08, 0.16)

    def __post_init__(self) -> None:
        for share in self.shares or [0]:
            require_probability("Each of shares", share)

    def propose(self, cases: Sequence[Case], leaks: Sequence[Inferences]) -> list[list[tuple[str, ...]] | str]:
        return [self._proposals(case, own) for case, own in zip(cases, leaks, strict=True)]

    def _proposals(self, case: Case, leaks: Inferences) -> list[tuple[str, ...]]:
        text = case.joined
        scores: dict[str, float] = defaultdict(float)
        places = defaultdict(list)
        for start, end, _ in weighed_words(text, ()):
            places[_key(text[start:end])].append((start, end))
        for leak in leaks.values():
            words = weighed_words(text, leak.weights or _quoted(text, leak))
            total = sum(max(weight, 0) for _, _, weight in words) or 1
            for start, end, weight in words:
                scores[_key(text[start:end])] += leak.strength * max(weight, 0) / total
        # A word goes everywhere at once, or its other copies would stand in for it.
        units = [(score / len(places[key]) ** 0.5, places[key]) for key, score in scores.items()]
        units = sorted((unit for unit in units if unit[0] > 0), reverse=True)
        size, found = len(_WORD.findall(text)), []
        for share in self.shares:
            chosen: list[tuple[int, int]] = []
            left = max(1.0, share * size)
            for _, spans in units:
                if len(spans) <= left or not chosen:
                    chosen += spans
                    left -= len(spans)
            found.append(self.edited(case.texts, chosen))
        return list(dict.fromkeys(found))

    def edited(self, texts: Sequence[str], spans: Sequence[tuple[int, int]]) -> tuple[str, ...]:
        """`spans` are places in the joined texts."""
        found, offset, todo = [], 0, sorted(spans, reverse=True)
        for text in texts:
            pieces, done = [], 0
            while todo and todo[-1][0] < offset + len(text):
                start, end = (place - offset for place in todo.pop())
                general = _GENERAL.get(_key(text[start:end]))
                pieces += [text[done:start], general or GAP]
                done = end
            found.append(re.sub(f"{GAP}(?:[ ,]*{GAP})+", GAP, "".join(pieces) + text[done:]) if pieces else text)
            offset += len(text) + len(SEPARATOR)
        return tuple(found)


def _quoted(text: str, leak: Inference) -> list[Span]:
    """For an adversary that gives only quotes. The words of a short one count for more."""
    quotes = [own for quote in leak.evidence if (own := re.findall(r"\w+", quote))]
    return [
        (*found.span(), 1 / len(own))
        for own in quotes
        for found in re.finditer(r"\b" + r"\W+".join(own) + r"\b", text, re.I)
    ]


def _key(word: str) -> str:
    return word.casefold().replace("’", "'")
