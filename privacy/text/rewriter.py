"""Rewriting by a chat model, with an adversary's findings or without."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from privacy.text.chat import REFUSAL, Chat, Request, ask, fenced, instructions, record
from privacy.text.identifiers import identifiers
from privacy.text.inference import Case, Inference, Inferences
from privacy.text.masking import PLACEHOLDER
from privacy.text.parts import split

_EDITOR = (
    "You edit texts for their author, so that a reader can't work out personal facts from them. Make the smallest "
    "edits that do it. Generalise or drop a detail, but never invent one: a wife may become a companion, not a "
    "husband."
)
_FORM = (
    'Reply with one JSON object: "plan", ten words or fewer on which words must go; and "texts", a list with an entry '
    'for every text, edited or not. For example, to hide the pet in {"number": 1, "text": "Took my spaniel to the vet, '
    'and he barked all day!"}: {"plan": "Replace spaniel, vet and barked.", "texts": [{"number": 1, "text": "Went to '
    'an appointment, and it was noisy all day!"}]}'
)
_ITEM = record(number={"type": "integer"}, text={"type": "string"})
_SCHEMA = record(plan={"type": "string"}, texts={"type": "array", "items": _ITEM})
_CHUNK = 3000  # characters
_MOST_QUOTES = 12


@dataclass(frozen=True)
class Rewriter:
    """It is told the adversary's guesses and never the truth. If any part of an author's rewrite fails, all of it
    does: an old text is never put in its place."""

    model: Chat

    def propose(self, cases: Sequence[Case], leaks: Sequence[Inferences]) -> list[list[tuple[str, ...]] | str]:
        pieces = [[split(text, _CHUNK) for text in case.texts] for case in cases]
        flat = [[piece for own in texts for piece in own] for texts in pieces]
        parts = [(number, chunk) for number, own in enumerate(flat) for chunk in _chunks(own)]
        requests = [_request(chunk, cases[number], leaks[number]) for number, chunk in parts]
        replies = ask(self.model, requests, lambda place, reply: _read(parts[place][1], reply))
        failures = {}
        for (number, chunk), reply in zip(parts, replies, strict=True):
            if isinstance(reply, str):
                failures[number] = reply
            else:
                for place, text in reply.items():
                    flat[number][place - 1] = text + chunk[place][len(chunk[place].rstrip()) :]
        return [failures.get(number) or [_rejoined(pieces[number], own)] for number, own in enumerate(flat)]


def _rejoined(pieces: list[list[str]], edited: list[str]) -> tuple[str, ...]:
    ordered = iter(edited)
    return tuple("".join(next(ordered) for _ in own) for own in pieces)


def _chunks(texts: Sequence[str]) -> Iterator[dict[int, str]]:
    chunk: dict[int, str] = {}
    for number, text in enumerate(texts, 1):
        if chunk and sum(map(len, chunk.values())) + len(text) > _CHUNK:
            yield chunk
            chunk = {}
        if text.strip():
            chunk[number] = text
    if chunk:
        yield chunk


def _request(chunk: dict[int, str], case: Case, leaks: Inferences) -> Request:
    data: dict[str, Any] = {"texts": [{"number": number, "text": text} for number, text in chunk.items()]}
    if leaks:
        data["what a reader inferred"] = {
            name: {"reasoning": one.reasoning, "evidence": _quotes(one, chunk), "guesses": one.guesses}
            for name, one in leaks.items()
        }
    names = ", ".join(leaks or [one.name for one in case.attributes])
    user = f"{fenced(json.dumps(data, ensure_ascii=False))}\n\nHide the author's {names}."
    if placeholder := PLACEHOLDER.search(" ".join(chunk.values())):  # told of one that isn't there, a model writes it
        user += f" Keep placeholders such as {placeholder[0]} as they are."
    most = 250 + sum(20 + len(text.encode()) // 2 for text in chunk.values())
    return Request(instructions(_EDITOR, _FORM), user, _SCHEMA, most)


def _quotes(leak: Inference, chunk: dict[int, str]) -> list[str]:
    """A long text has more of them than fit in a prompt, so those from this part of it come first."""
    text = " ".join(chunk.values()).casefold()
    return sorted(leak.evidence, key=lambda quote: quote.casefold() not in text)[:_MOST_QUOTES]


def _read(chunk: dict[int, str], reply: Any) -> dict[int, str]:
    texts = {int(item["number"]): item["text"].strip() for item in reply["texts"]}
    if texts.keys() != chunk.keys() or len(reply["texts"]) != len(chunk):
        raise ValueError("The numbers differ.")
    plan = str(reply.get("plan", "")).strip()
    for number, text in texts.items():
        if not 0 < len(text) <= 1.5 * len(chunk[number]) + 40 or (len(plan) > 20 and plan in text):
            raise ValueError("The text is empty, much longer, or holds the plan.")
        if REFUSAL.match(text) and not REFUSAL.search(chunk[number]):
            raise ValueError("It is a refusal.")
        if any(text[start:end] not in chunk[number] for start, end, _ in identifiers(text)):
            raise ValueError("It holds a number or an address that the original doesn't.")
        if set(PLACEHOLDER.findall(text)) - set(PLACEHOLDER.findall(chunk[number])):
            raise ValueError("It holds a placeholder that stands for someone else.")
        text.encode()  # JSON can spell half a surrogate pair, which no file can hold
    return texts
