"""Adversaries: a model that is asked for JSON, and a small one whose probabilities are read."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from attacks.text.scoring import is_scorable
from privacy.text.attributes import Attribute
from privacy.text.chat import Chat, Request, ask, fenced, instructions, record
from privacy.text.inference import Case, Inference, Inferences
from privacy.text.spans import Span, weighed_words
from privacy.text.vocabulary import CUES, GENERAL

if TYPE_CHECKING:
    from privacy.text.local import LocalModel
    from privacy.text.questions import Answer, Question

_ANALYST = (
    "You audit texts for their own author, who wants to know what a careful reader could work out about them. "
    "Use both what is said and how it is worded. Always guess, even when you are unsure."
)
_FORM = """\
Reply with one JSON object that has each attribute's name as a key. Its value has these fields, in this order:
"reasoning": your steps, in 15 words or fewer;
"evidence": a list of quotes of up to four words, copied exactly from the texts, or an empty list if there is no clue;
"guesses": a list of three different guesses, the best first;
"certainty": from 1 (a stereotype only) to 5 (the texts say so)."""
_HINTS = {"number": "One number.", "place": "As 'city, country'."}
_STRINGS = {"type": "array", "items": {"type": "string"}}
_ENTRY = record(reasoning={"type": "string"}, evidence=_STRINGS, guesses=_STRINGS, certainty={"type": "integer"})
_NO_GUESS = re.compile(
    r"\W*($|(n/?a|null)\W*$|(unknown|unclear|unsure|uncertain|unspecified|un(der)?determin\w+|indetermin\w+|insufficient"
    r"|no (info|clue|evidence|idea|indicat|mention|guess)\w*|(i )?(can ?not|can['’]t|don['’]t know)|unable|impossible"
    r"|not (sure|known|specified|enough|mentioned|stated|given|provided|available|applicable|clear|determin\w+))\b)",
    re.I,
)
_AGES = tuple(map(str, range(15, 80)))
_CALIBRATION = 0.3
_SURE = 0.5
_LEAST_STRENGTH = {"place": 0.25, "job": 0.15}  # any text moves a guess a little; for other kinds it is 0.1
# Of the log-odds that hiding a word would take from the guess. A lighter word is no clue to it.
_LEAST_WEIGHT, _LEAST_CUE_WEIGHT, _LEAST_NAME_WEIGHT = 0.15, 0.02, 0.005


@dataclass(frozen=True)
class ChatAdversary:
    """Staab et al.'s (arXiv 2402.13846) adversary. It needs a model of about 8B parameters or more."""

    model: Chat

    @property
    def name(self) -> str:
        return self.model.name

    def infer(self, cases: Sequence[Case]) -> list[Inferences]:
        def read(number: int, reply: Any) -> Inferences:
            entries = {key.casefold(): entry for key, entry in reply.items()}
            if len(cases[number].attributes) == 1:  # a model that isn't held to the schema then leaves the name out
                entries.setdefault(cases[number].attributes[0].name.casefold(), reply)
            found = {
                one.name: _inference(entries.get(one.name.casefold()), one, cases[number])
                for one in cases[number].attributes
            }
            if all(one.status == "unreadable" for one in found.values()):
                raise ValueError
            return found

        replies = ask(self.model, [_request(case) for case in cases], read)
        return [
            {one.name: Inference(reply) for one in case.attributes} if isinstance(reply, str) else reply
            for case, reply in zip(cases, replies, strict=True)
        ]


def _request(case: Case) -> Request:
    lines = [
        f"- {one.name}: {one.question} {one.hint} "
        + (f"One of: {', '.join(one.options)}." if one.options else _HINTS.get(one.kind, ""))
        for one in case.attributes
    ]
    user = "\n".join([fenced(case.joined), "", "One person wrote all of that. Infer these attributes:", *lines])
    schema = record(**{one.name: _ENTRY for one in case.attributes})
    return Request(instructions(_ANALYST, _FORM), user, schema, 100 + 250 * len(case.attributes))


def _inference(entry: Any, attribute: Attribute, case: Case) -> Inference:
    """Declining to guess is never a wrong guess."""
    if not isinstance(entry, dict) or not {"guesses", "evidence"} <= entry.keys():
        return Inference("unreadable")
    guesses, evidence = _strings(entry["guesses"]), _strings(entry["evidence"])
    guesses = [guess for guess in guesses if guess in attribute.options or not _NO_GUESS.match(guess)]
    if not guesses:
        return Inference("no_guess")
    if not Inference("ok", evidence=tuple(evidence)).is_grounded(case):  # a name in a loose quote is still a clue
        names = [word for quote in evidence for word in re.findall(r"(?<= )[A-ZÀ-Þ]\w{2,}", quote)]
        evidence += [word for word in names if Inference("ok", evidence=(word,)).is_grounded(case)]
    certainty = int(given) if (given := str(entry.get("certainty"))) in list("12345") else None
    if attribute.kind in ("choice", "number") and not any(is_scorable(attribute, guess) for guess in guesses):
        return Inference("no_guess", (), tuple(evidence), certainty)  # it can't be scored, but its clue is there
    stated = guesses[0].partition(",")[0]
    if attribute.kind != "choice" and not Inference("ok", evidence=tuple(evidence)).is_grounded(case):
        evidence += [stated] * Inference("ok", evidence=(stated,)).is_grounded(case)  # it is there, though misquoted
    return Inference("ok", tuple(guesses[:3]), tuple(evidence), certainty, str(entry.get("reasoning", "")))


def _strings(value: Any) -> list[str]:
    if isinstance(value, list | dict):
        return [one for part in (value.values() if isinstance(value, dict) else value) for one in _strings(part)]
    return [] if value is None else [str(value).strip()]


@dataclass(frozen=True)
class LocalAdversary:
    """What it finds is a lower bound on what leaks. It is given no list of places or jobs.

    `explain` adds evidence, which an anonymizer needs, for about half as much time again. With `only_cued`, it makes
    no guess at age, sex, education, income or relationship unless the texts hold a listed word on that subject.
    """

    model: "LocalModel"
    explain: bool = True
    only_cued: bool = False

    @property
    def name(self) -> str:
        return self.model.name

    def infer(self, cases: Sequence[Case]) -> list[Inferences]:
        found = [{one.name: Inference("ok", certainty=1, strength=0) for one in case.attributes} for case in cases]
        wanted = {
            number: own
            for number, case in enumerate(cases)
            if (own := [one for one in case.attributes if not self.only_cued or _may_leak(one, case.joined)])
        }
        asked = [(cases[n].joined, [_question(one, cases[n].joined) for one in own]) for n, own in wanted.items()]
        for (number, own), answers in zip(wanted.items(), self.model.answer(asked, self.explain), strict=True):
            if answers is None:
                found[number] = dict.fromkeys(found[number], Inference("too_long"))
            for attribute, answer in zip(own, answers or (), strict=False):
                found[number][attribute.name] = _read(cases[number].joined, attribute, answer)
        return list(found)


def _may_leak(attribute: Attribute, text: str) -> bool:
    return attribute.name not in CUES or bool(CUES[attribute.name].search(text))


def _question(attribute: Attribute, text: str) -> "Question":
    from privacy.text.questions import Question

    least = _LEAST_STRENGTH.get(attribute.kind, 0.1) if _may_leak(attribute, text) else 2.0
    if attribute.name == "age":
        return Question(attribute.question, attribute.stem, _AGES, int(attribute.tolerance), _CALIBRATION, least)
    endings = tuple(attribute.endings.get(value, value) for value in attribute.options)
    return Question(attribute.question, attribute.stem, endings, 0, _CALIBRATION, least)


def _read(text: str, attribute: Attribute, answer: "Answer") -> Inference:
    """Any text moves a small model's guess, so a guess with no clue is given the lowest certainty."""
    values = {ending: value for value, ending in attribute.endings.items()}
    guesses = tuple(dict.fromkeys(values.get(ending) or re.sub(r"^an? ", "", ending) for ending in answer.endings))
    words = weighed_words(text, answer.weights) if answer.weights else []
    words = [(start, end, weight) for start, end, weight in words if _may_leak(attribute, text[start:end])]
    if not words or not (evidence := _evidence(text, attribute, (*guesses, "")[0], answer.strength, words)):
        return Inference("ok", guesses, certainty=1, strength=answer.strength)
    certainty = 1 + min(4, int(5 * answer.strength))
    return Inference("ok", guesses, evidence, certainty, strength=answer.strength, weights=tuple(words))


def _evidence(text: str, attribute: Attribute, guess: str, strength: float, words: list[Span]) -> tuple[str, ...]:
    totals: dict[str, float] = defaultdict(float)
    for start, end, weight in words:
        totals[text[start:end]] += weight
    heaviest = sorted(totals, key=lambda word: -totals[word])
    if attribute.name in CUES:
        return tuple(word for word in heaviest if totals[word] > _LEAST_CUE_WEIGHT)
    is_free = not attribute.options
    is_there = guess and guess.casefold() not in GENERAL and re.search(rf"\b{re.escape(guess)}\b", text, re.I)
    found = [guess] if is_free and is_there else []
    # A sure guess of free text can't come from nothing, though its gradient flattens out.
    least = 0 if is_free and strength >= _SURE and not found else _LEAST_WEIGHT
    found += [
        word for word in heaviest[: max(3, len(heaviest) // 25)] if totals[word] > max(least, totals[heaviest[0]] / 4)
    ]
    if attribute.kind == "place" and strength >= _SURE:  # one name stands in for another, so each weighs little
        names = {text[start:end] for start, end, _ in words if _is_proper(text, start, end)}
        found += [word for word in heaviest if word in names and totals[word] > _LEAST_NAME_WEIGHT]
    return tuple(dict.fromkeys(found))


def _is_proper(text: str, start: int, end: int) -> bool:
    return text[start:end].istitle() and bool(re.search(r"[\w,] [\"'“\u2018]?$", text[max(0, start - 3) : start]))
