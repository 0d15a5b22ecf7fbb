"""Direct identifiers are replaced by placeholders such as [PERSON 1], the same one wherever the same thing stands."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from privacy.text.identifiers import Entity, identifiers
from privacy.text.names import PARTICLES, WORD, NameTagger, Span, addressee, introduced, whole_names
from privacy.text.vocabulary import GENERAL, GRAMMAR, word_set

PLACEHOLDER = re.compile(r"\[(PERSON|ADDRESS|EMAIL|URL|USERNAME|IP|PHONE|CARD|ACCOUNT|NUMBER) (\d{1,9})\]")
# Names that are everyday words too. Another copy of one is masked only if it is written as a name is.
_EVERYDAY = word_set(
    """mark bill rose grace hope joy faith art pat sue rob ray dawn jack frank guy june april august summer autumn
    amber holly ivy lily daisy ruby pearl penny chase grant drew miles max sandy rich nick chuck bob don brown white
    black green gray young long short little small king cook baker hall wood woods stone bell price rice fox bush
    banks love best good west north south case lane page ward house field fields rivers waters snow frost strong
    he she her his him man sun son"""
)
_MONTHS = ("april", "may", "june", "august")
_COMMON = _EVERYDAY | GRAMMAR | GENERAL
Tagger = Callable[[Sequence[str]], list[list[Span]]]
_TAGGER = NameTagger()


def mask(texts: Sequence[str], tagger: Tagger | None = _TAGGER) -> list[str]:
    """The texts with names, addresses, contact details and long numbers replaced. It is no guarantee: some are missed.

    A name that is found once is masked in all the texts. `tagger` gives the spans of names in each text; with None, a
    name is found only after a title or "my name is".
    """
    tagged = tagger(texts) if tagger else [[] for _ in texts]
    others = [list(identifiers(_blanked(text, []))) for text in texts]
    names = [
        whole_names(_blanked(text, own), [*spans, *introduced(text), *_addressees(text, own)])
        for text, spans, own in zip(texts, tagged, others, strict=True)
    ]
    people = [_words(text[start:end]) for text, own in zip(texts, names, strict=True) for start, end in own]
    known = {word for person in people for word in person}
    pairs = {pair for person in people for pair in pairwise(person)}
    entities = []
    for text, spans, own in zip(texts, names, others, strict=True):
        rest = _blanked(text, own)
        entities.append(
            _merged(
                own + [Entity(*span, "PERSON") for span in whole_names(rest, [*spans, *_copies(rest, known, pairs)])]
            )
        )
    placeholders = _Placeholders(texts, entities)
    return [placeholders.put(text, own) for text, own in zip(texts, entities, strict=True)]


def _addressees(text: str, entities: Sequence[Entity]) -> list[Span]:
    return [span for one in entities if one.kind == "ADDRESS" for span in addressee(text, one.start)]


def _blanked(text: str, entities: Sequence[Entity]) -> str:
    """So that nothing is found inside another entity, or inside the placeholder of an earlier pass."""
    letters = list(text)
    for start, end in (*(one[:2] for one in entities), *(found.span() for found in PLACEHOLDER.finditer(text))):
        letters[start:end] = "\0" * (end - start)
    return "".join(letters)


def _folded(text: str) -> str:
    return "".join(one for one in unicodedata.normalize("NFKD", text.casefold()) if one.isalnum())


def _words(name: str) -> tuple[str, ...]:
    return tuple(key for word in WORD.findall(name) if len(key := _folded(word)) > 1 and key not in PARTICLES)


def _copies(text: str, known: set[str], pairs: set[tuple[str, str]]) -> Iterator[Span]:
    """`known` holds the words of the names that were found, and `pairs` those that stood side by side."""
    words = [(word, key) for word in WORD.finditer(text) if (key := _folded(word[0])) in known]
    for word, key in words:
        is_proper = word[0].istitle() and re.fullmatch(r"[\w,] ", text[max(0, word.start() - 2) : word.start()])
        is_month = key in _MONTHS and text[max(0, word.start() - 4) : word.start()] in (" in ", " of ")
        if key not in _COMMON or (is_proper and not is_month):
            yield word.span()
    for word in WORD.finditer(text):  # "the Oldfields", "#MartaOldfield"
        key = _folded(word[0])
        is_plural = key.endswith("s") and len(key) > 4 and key[:-1] in known and not {key, key[:-1]} & _COMMON
        if is_plural or any((key[:cut], key[cut:]) in pairs for cut in range(2, min(len(key), 30))):
            yield word.span()
    for (first, a), (second, b) in pairwise(words):
        if (a, b) in pairs and first.end() + 1 == second.start():
            yield first.start(), second.end()


def _merged(entities: list[Entity]) -> list[Entity]:
    """Those that overlap become one, so that no part of either is left."""
    merged: list[Entity] = []
    for one in sorted(entities, key=lambda one: (one.start, -one.end)):
        if merged and one.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, one.end))
        else:
            merged.append(one)
    return merged


class _Placeholders:
    def __init__(self, texts: Sequence[str], entities: Sequence[list[Entity]]) -> None:
        self._given: dict[tuple[str, object], str] = {}
        self._counts: Counter[str] = Counter()
        self._full_names: dict[str, set[frozenset[str]]] = defaultdict(set)
        for text, own in zip(texts, entities, strict=True):
            for kind, number in PLACEHOLDER.findall(text):
                self._counts[kind] = max(self._counts[kind], int(number))
            for name in self._names(text, own):
                for word in name:
                    self._full_names[word].add(name)

    @staticmethod
    def _names(text: str, entities: Sequence[Entity]) -> set[frozenset[str]]:
        return {frozenset(_words(text[start:end])) for start, end, kind in entities if kind == "PERSON"}

    def put(self, text: str, entities: Sequence[Entity]) -> str:
        pieces, done, nearby = [], 0, self._names(text, entities)
        for start, end, kind in entities:
            value = text[start:end]
            if kind == "PERSON":
                key: tuple[str, object] = (kind, self._person(frozenset(_words(value)), nearby) or _folded(value))
            else:
                key = ("", _folded(value))  # a number keeps its placeholder, whatever is said of it next
            if key not in self._given:
                self._counts[kind] += 1
                self._given[key] = f"[{kind} {self._counts[kind]}]"
            pieces += [text[done:start], self._given[key]]
            done = end
        return "".join(pieces) + text[done:]

    def _person(self, name: frozenset[str], nearby: set[frozenset[str]]) -> frozenset[str]:
        """Part of a name stands for the one longer name that holds it: in the same text, or else in any."""
        longer = [one for one in self._full_names[min(name, default="")] if name < one]
        longest = [one for one in longer if not any(one < other for other in longer)]
        for choices in ([one for one in longest if one in nearby], longest):
            if len(choices) == 1:
                return choices[0]
        return name
