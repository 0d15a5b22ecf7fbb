"""People's names, found by a tagger that ignores letter case, and by the words that introduce a name."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from privacy.errors import PrivacyError
from privacy.text.parts import split
from privacy.text.vocabulary import GRAMMAR, word_set

DEFAULT = "dslim/bert-base-NER-uncased"
Span = tuple[int, int]
WORD = re.compile(
    r"[^\W\d_][^\W\d_\u0300-\u036f]*(?:[\u0300-\u036f]+[^\W\d_]*|(?:-|['’](?!(?:s|ll|d|ve|re|m|t)\b))[^\W\d_]+)*", re.I
)
PARTICLES = word_set("van von der den de del della di da dos das du la le el al bin ibn ter ten mac st")
_TITLE = r"(?:mr|mrs|ms|mx|dr|prof)"
_INTRODUCED = re.compile(
    rf"\b(?:(?:my|his|her|their|first|last|full) (?:sur)?name(?: is|['’]s)|name:|signed:|(?<!\d ){_TITLE}\.?) +", re.I
)
_NO_NAME = GRAMMAR | word_set(
    """he she his her him said says mr mrs ms mx dr prof miss im ive regards thanks dear hi hello customer today
    yesterday tomorrow again spelled spelt misspelled wrong missing bic iban"""
)
_NEVER_A_NAME = _NO_NAME - word_set("will may can do an he so to my oh")
_ADDRESSEE = re.compile(r"(?:\b[A-ZÀ-Þ][^\W\d_]+ ){1,3}[A-ZÀ-Þ][^\W\d_]+(?=(?:,? ?\r?\n|, )\Z)")
_LEAST = 0.3  # a tagger's probability; a missed name costs more than a masked word
_PART, _TOKENS = 600, 1024  # characters in a part, and tokens in a batch


def introduced(text: str) -> Iterator[Span]:
    """The first word after "my name is" or a title."""
    for found in _INTRODUCED.finditer(text):
        if (word := WORD.match(text, found.end())) and word[0].casefold() not in _NO_NAME:
            yield word.span()


def addressee(text: str, address: int) -> Iterator[Span]:
    """The capitalised words just before the address that starts there. A tagger takes them for a place."""
    if (found := _ADDRESSEE.search(text, max(0, address - 80), address)) and not found[0].isupper():
        yield found.span()


def whole_names(text: str, spans: Sequence[Span]) -> list[Span]:
    """Spans are widened to whole words, and then over initials, particles and capitalised words that go with them."""
    marked = {place for start, end in spans for place in range(start, end)}
    words = list(WORD.finditer(text)) if marked else []
    is_name = [not marked.isdisjoint(range(*one.span())) and one[0].casefold() not in _NEVER_A_NAME for one in words]

    def adjoin(left: int) -> bool:
        between = text[words[left].end() : words[left + 1].start()]
        return between in (" ", "  ", "\u00a0") or (between in (". ", ".") and len(words[left][0]) == 1)

    for order, step in ((range(1, len(words)), -1), (range(len(words) - 2, -1, -1), 1)):
        for place in order:
            if not is_name[place] and is_name[place + step] and adjoin(min(place, place + step)):
                is_name[place] = _goes_with(text, words[place], step < 0, words[place + step][0])
    names: list[Span] = []
    for place, word in enumerate(words):
        if is_name[place]:
            goes_on = place and is_name[place - 1] and adjoin(place - 1)
            names.append((names.pop()[0] if goes_on else word.start(), word.end()))
    return names


def _goes_with(text: str, word: re.Match[str], follows: bool, neighbour: str) -> bool:
    key = word[0].casefold()
    if key in PARTICLES or (len(key) == 1 and key not in "ai" and text[word.end() : word.end() + 1] == "."):
        return True
    if key in _NO_NAME or len(key) == 1:
        return False
    opens_sentence = not re.search(r"[\w,] $", text[max(0, word.start() - 2) : word.start()])
    return (follows and neighbour.casefold() in PARTICLES) or (word[0].istitle() and (follows or not opens_sentence))


@dataclass(frozen=True)
class NameTagger:
    """`name` is a Hugging Face model for token classification that has a label for people, or its folder."""

    name: str = DEFAULT

    def __call__(self, texts: Sequence[str]) -> list[list[Span]]:
        parts = [split(text, _PART) for text in texts]
        distinct = sorted({part for own in parts for part in own if part.strip()}, key=lambda part: (-len(part), part))
        tagged: dict[str, list[Span]] = {}
        while len(tagged) < len(distinct):
            batch = distinct[len(tagged) :][: max(1, 4 * _TOKENS // (len(distinct[len(tagged)]) + 40))]
            tagged.update(zip(batch, self._tagged(batch), strict=True))
        found: list[list[Span]] = []
        for own in parts:
            found.append([])
            offset = 0
            for part in own:
                found[-1] += [(start + offset, end + offset) for start, end in tagged.get(part, ())]
                offset += len(part)
        return found

    def _tagged(self, parts: list[str]) -> list[list[Span]]:
        tokenizer, network, labels = _load(self.name)
        windows = tokenizer(
            parts,
            padding=True,
            truncation=True,
            max_length=512,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            split_special_tokens=True,
            return_tensors="pt",
        )
        chances = network(windows["input_ids"], windows["attention_mask"]).logits.softmax(-1)[..., labels].sum(-1)
        found: list[list[Span]] = [[] for _ in parts]
        for row, owner in enumerate(windows["overflow_to_sample_mapping"].tolist()):
            words = windows.word_ids(row)
            for place in (chances[row] >= _LEAST).nonzero().flatten().tolist():
                if words[place] is not None and words[place] != words[place - 1]:  # only first pieces were trained
                    found[owner].append(tuple(windows["offset_mapping"][row, place].tolist()))
        return found


@lru_cache(maxsize=1)
def _load(name: str) -> tuple[Any, Any, list[int]]:
    from transformers import AutoModelForTokenClassification, AutoTokenizer
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # or it prints a table of the weights that tagging doesn't use
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        network = AutoModelForTokenClassification.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise PrivacyError(
            f"The model {name}, which finds names, can't be loaded: {str(error).splitlines()[0]} "
            "Give its folder as name_model, or name_model=none to mask only the names that follow a title."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
    labels = [int(n) for n, label in network.config.id2label.items() if re.search(r"\bPER(SON)?\b|NAME", label.upper())]
    if not labels:
        raise PrivacyError(f"The model {name} has no label for people, such as B-PER. Use one such as {DEFAULT}.")
    return tokenizer, network.eval().requires_grad_(False), labels
