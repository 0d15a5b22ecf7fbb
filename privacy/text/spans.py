"""Small edits that an adversary steers: the words that its guesses rest on give way to more general ones."""

import bisect
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from privacy.errors import require_probability
from privacy.text.attributes import Attribute
from privacy.text.inference import SEPARATOR, Case, Inference, Inferences
from privacy.text.masking import PLACEHOLDER
from privacy.text.statements import stated
from privacy.text.vocabulary import DETERMINERS, GRAMMAR, NEUTRAL

if TYPE_CHECKING:
    from privacy.text.local import LocalModel
    from privacy.text.phrases import Slot

Span = tuple[int, int, float]
GAP = "…"
_WORD = re.compile(r"\w+(?:['’-]\w+)*")
_KEPT = GRAMMAR | ({word for own in NEUTRAL.values() for phrase in own for word in phrase.split()} - NEUTRAL.keys())
# "Oh man," moves a model's guess of the author's sex, and is no evidence of it.
_ADDRESS = re.compile(r"(?:^|(?<=[,.!?] )|(?<=\b[oa]h ))(?:man|mate|dude|bro|guys|lad|boy|pal|buddy)(?=[,.!?])", re.I)
_LEAST_SHARE = 0.4  # of the weight of a guess's heaviest word; the guess doesn't rest on a lighter one
_LEAST_FIT = -9.0  # the log-probability of a phrase that is still better than a gap
_CONTEXT = 6  # words on each side of a span that the model sees


def weighed_words(text: str, weights: Sequence[Span]) -> list[Span]:
    """The words that may be edited, each with the sum of the weights that overlap it."""
    for rule in (PLACEHOLDER, _ADDRESS):
        text = rule.sub(lambda one: " " * len(one[0]), text)
    words = [
        (found.start(), found.end() - 2 * key.endswith("'s"))
        for found in _WORD.finditer(text)
        if (key := _key(found[0])) not in _KEPT and key.removesuffix("'s") not in _KEPT and not key.endswith("n't")
    ]
    ends, sums = [end for _, end in words], [0.0] * len(words)
    for start, end, weight in weights:
        place = bisect.bisect_right(ends, start)
        while place < len(words) and words[place][0] < end:
            sums[place] += weight
            place += 1
    return [(*word, weight) for word, weight in zip(words, sums, strict=True)]


@dataclass(frozen=True)
class Clue:
    """A span of `Case.joined`, and the guess that rests on it."""

    start: int
    end: int
    attribute: Attribute
    guess: str = field(repr=False)
    is_stated: bool = False


@dataclass(frozen=True)
class SpanEditor:
    """Each round it proposes one edit for each of `shares`. That changes up to that share of the words, and all that
    is stated outright.

    `model` proposes general phrases for each span, and the one after which it least believes the adversary's guess is
    kept. They come from a closed list of words, so they state no name, number, job or negation. A span for which no
    phrase fits is cut to "…". With no model, that is every span but words such as "wife".
    """

    shares: Sequence[float] = (0.12,)
    model: "LocalModel | None" = None

    def __post_init__(self) -> None:
        for share in self.shares or [0]:
            require_probability("Each of shares", share)

    def propose(self, cases: Sequence[Case], leaks: Sequence[Inferences]) -> list[list[tuple[str, ...]] | str]:
        chosen = [[_clues(*pair, share) for share in self.shares] for pair in zip(cases, leaks, strict=True)]
        pairs = zip([case.joined for case in cases], chosen, strict=True)
        phrases = iter(self._phrases([(text, clue) for text, own in pairs for clues in own for clue in clues]))
        return [
            list(
                dict.fromkeys(
                    _replaced(case.texts, [(one.start, one.end, next(phrases)) for one in clues]) for clues in own
                )
            )
            for case, own in zip(cases, chosen, strict=True)
        ]

    def edited(self, texts: Sequence[str], spans: Sequence[tuple[int, int]]) -> tuple[str, ...]:
        """The texts with these spans of the joined texts cut, or made neutral. No model is asked."""
        text = SEPARATOR.join(texts)
        return _replaced(texts, [(a, b, NEUTRAL.get(_key(text[a:b]), (GAP,))[0]) for a, b in spans])

    def _phrases(self, clues: list[tuple[str, Clue]]) -> list[str]:
        choices = [_neutral(text[clue.start : clue.end], clue.attribute) for text, clue in clues]
        if self.model is None:
            return [(*own, GAP)[0] for own in choices]
        from privacy.text.questions import Question

        slots = [_slot(*pair) for pair in clues]
        open_ones = [number for number, own in enumerate(choices) if not own]
        for number, proposed in zip(open_ones, self.model.phrases([slots[n] for n in open_ones]), strict=True):
            fitting = (_fitted(slots[number].before, phrase) for phrase, fit in proposed if fit >= _LEAST_FIT)
            choices[number] = tuple(dict.fromkeys(filter(None, fitting)))[:2]
        asked = {}
        for number, ((_, clue), slot, own) in enumerate(zip(clues, slots, choices, strict=True)):
            question = Question(clue.attribute.question, clue.attribute.stem, (_ending(clue),))
            for phrase in own if len(own) > 1 and clue.guess else ():
                asked[number, phrase] = (f"{slot.before} {phrase} {slot.after}", question)
        beliefs = dict(zip(asked, self.model.likelihoods(list(asked.values())), strict=True))
        return [
            min(own, key=lambda phrase: beliefs.get((number, phrase), 0), default=GAP)
            for number, own in enumerate(choices)
        ]


def _neutral(span: str, attribute: Attribute) -> tuple[str, ...]:
    """ "My partner" hides the author's sex, and still states a relationship."""
    return tuple(phrase for phrase in NEUTRAL.get(_key(span), ()) if not stated(f"my {phrase}", attribute))


def _clues(case: Case, leaks: Inferences, share: float) -> list[Clue]:
    text = case.joined
    scores: dict[str, float] = defaultdict(float)
    causes: dict[str, Any] = {}
    places, clues = defaultdict(list), []
    for start, end, _ in weighed_words(text, ()):
        places[_key(text[start:end])].append((start, end))
    for attribute in (one for one in case.attributes if one.name in leaks):
        leak = leaks[attribute.name]
        guess = (*leak.guesses, "")[0]
        clues += [Clue(*span, attribute, guess, True) for span in stated(text, attribute)]
        words = weighed_words(text, leak.weights or _quoted(text, leak))
        most = max((weight for _, _, weight in words), default=0)
        quoted = {_key(word).removesuffix("'s") for quote in leak.evidence for word in _WORD.findall(quote)}
        for start, end, weight in words:
            if (key := _key(text[start:end])) in quoted or (weight > max(0, _LEAST_SHARE * most) and not quoted):
                score = leak.strength * max(_LEAST_SHARE, weight / most if most > 0 else 0)
                scores[key] += score
                causes[key] = max(causes.get(key, (0.0,)), (score, attribute, guess), key=lambda cause: cause[0])
    left, has_chosen = max(1.0, share * len(_WORD.findall(text))), False
    # A word goes everywhere at once, or its other copies would stand in for it.
    for key in sorted(scores, key=lambda key: -scores[key] / len(places[key]) ** 0.5):
        if scores[key] > 0 and (len(places[key]) <= left or not has_chosen):
            clues += [Clue(*_whole(text, *span), *causes[key][1:]) for span in places[key]]
            left, has_chosen = left - len(places[key]), True
    return _joined(text, clues)


def _whole(text: str, start: int, end: int) -> tuple[int, int]:
    """All of a proper name, as "Buenos Aires" for "Aires"; and a sum with its currency."""
    if text[start].isupper():
        while (more := re.match(r" (?!I\b)[A-ZÀ-Þ][\w’'-]+", text[end : end + 40])) and _key(more[0][1:]) not in _KEPT:
            end += more.end()
        while more := re.search(r"(?<=[\w,] )[A-ZÀ-Þ][\w’'-]+ $", text[max(0, start - 40) : start]):
            if _key(more[0][:-1]) in _KEPT or _key(more[0]).endswith("n't "):
                break
            start -= len(more[0])
    elif text[start].isdigit():
        start -= len(re.findall(r"[$£€]?(?:\d+[,.])*$", text[max(0, start - 20) : start])[0])
        end += len(re.findall(r"^(?:[,.]\d+)*", text[end : end + 20])[0])
    return start, end


def _joined(text: str, clues: list[Clue]) -> list[Clue]:
    """Spans that overlap or touch get one phrase between them."""
    joined: list[Clue] = []
    for clue in sorted(clues, key=lambda one: (one.start, not one.is_stated)):
        if joined and text[joined[-1].end : clue.start] in ("", " "):
            first = joined.pop()
            lead = clue if clue.is_stated and not first.is_stated else first
            clue = Clue(first.start, max(first.end, clue.end), lead.attribute, lead.guess, lead.is_stated)
        joined.append(clue)
    return joined


def _slot(text: str, clue: Clue) -> "Slot":
    from privacy.text.phrases import Slot

    before = re.split(r"[.!?]\s|\n", text[max(0, clue.start - 200) : clue.start])[-1].split()[-_CONTEXT:]
    after = re.split(r"(?<=[.!?])\s|\n", text[clue.end : clue.end + 200])[0].split()[: _CONTEXT - 2]
    is_own = clue.is_stated and clue.attribute.name == "location"
    return Slot(" ".join(before), text[clue.start : clue.end][:200], " ".join(after), is_own)


def _fitted(before: str, phrase: str) -> str:
    """With one determiner where a place needs it; or nothing, if it would say what the author does."""
    (first, _, rest), last = phrase.partition(" "), _key(before.rpartition(" ")[2])
    if last in ("i", "we") and first in ("work", "study", "travel", "exercise", "research", "ride"):
        return ""
    if last in ("in", "into", "to", "from", "of", "around") and phrase in ("city", "area", "country", "region"):
        return f"the {phrase}"
    return rest if first in DETERMINERS and last in DETERMINERS else phrase


def _ending(clue: Clue) -> str:
    if clue.attribute.kind == "job":
        return f"{_article(clue.guess)} {clue.guess}"
    return clue.attribute.endings.get(clue.guess, clue.guess)


def _article(phrase: str) -> str:
    return "an" if re.match(r"[aeio]|hour|u(?!s|ni)", phrase, re.I) else "a"


def _replaced(texts: Sequence[str], edits: Sequence[tuple[int, int, str]]) -> tuple[str, ...]:
    """Each of `edits` is a start and an end in the joined texts, and the phrase to put there."""
    found, offset, todo = [], 0, sorted(edits, reverse=True)
    for text in texts:
        pieces, done = [], 0
        while todo and todo[-1][0] < offset + len(text):
            start, end, phrase = todo.pop()
            before = text[done : start - offset]
            if phrase != GAP:
                before = re.sub(r"\b([aA])n? $", rf"\g<1>{_article(phrase)[1:]} ", before)
                opens = re.search(r"(^|[.!?\n])\s*$", text[max(0, start - offset - 4) : start - offset])
                phrase = phrase[0].upper() + phrase[1:] if opens and text[start - offset].isupper() else phrase
            pieces += [before, phrase]
            done = end - offset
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
