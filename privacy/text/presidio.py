"""Microsoft's Presidio, as a baseline: it masks names, places, dates and contact details, and leaves every clue."""

import re
from pathlib import Path

import spacy
from presidio_analyzer import AnalyzerEngine
from presidio_analyzer.nlp_engine import SpacyNlpEngine
from presidio_analyzer.predefined_recognizers import EmailRecognizer

from privacy.errors import PrivacyError
from privacy.text.masking import PLACEHOLDER
from privacy.text.parts import split

_PART = 20_000  # characters; spaCy refuses a million, and Presidio takes quadratic time to sort out what it finds
_JOINED = re.compile(r"[\w@+-]+(?:[.'’][\w@+-]+)*")


class _OfflineEmail(EmailRecognizer):
    """Presidio's own fetches the list of domain endings from the internet, and passes over private ones."""

    def validate_result(self, pattern_text: str) -> bool:
        return True


class Presidio:
    """`pipeline` is an installed spaCy model, or its folder. Entities that score `threshold` or more are masked."""

    def __init__(self, pipeline: str = "en_core_web_sm", threshold: float = 0.0) -> None:
        if not spacy.util.is_package(pipeline) and not Path(pipeline).is_dir():  # or Presidio would install it
            raise PrivacyError(f"Presidio needs the spaCy model {pipeline}: python -m spacy download {pipeline}")
        engine = SpacyNlpEngine([{"lang_code": "en", "model_name": pipeline}])
        self._analyzer = AnalyzerEngine(nlp_engine=engine, default_score_threshold=threshold)
        self._analyzer.registry.remove_recognizer("EmailRecognizer")
        self._analyzer.registry.add_recognizer(_OfflineEmail())

    def __call__(self, text: str) -> str:
        """The placeholders of an earlier pass are kept."""
        pieces, done = [], 0
        for found in PLACEHOLDER.finditer(text):
            pieces += [*map(self._masked, split(text[done : found.start()], _PART)), found[0]]
            done = found.end()
        return "".join([*pieces, *map(self._masked, split(text[done:], _PART))])

    def _masked(self, text: str) -> str:
        """An entity that starts or ends inside a word or an address takes all of it."""
        spans = [(one.start, one.end) for one in self._analyzer.analyze(text, "en")] if text.strip() else []
        edges = {place for start, end in spans for place in (start, end - 1)}
        for word in _JOINED.finditer(text):
            stop = word.end() - 2 * word[0].endswith(("'s", "’s"))
            spans += [(word.start(), stop)] * (not edges.isdisjoint(range(word.start(), stop)))
        pieces, done = [], 0
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            if start >= done:
                pieces += [text[done:start], "***"]
            done = max(done, end)
        return "".join(pieces) + text[done:]
