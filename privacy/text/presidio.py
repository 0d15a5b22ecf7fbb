"""Microsoft's Presidio, as a baseline: it masks names, places, dates and contact details, and leaves every clue."""

from pathlib import Path

import spacy
import tldextract
from presidio_analyzer import AnalyzerEngine
from presidio_analyzer.nlp_engine import SpacyNlpEngine
from presidio_analyzer.predefined_recognizers import EmailRecognizer

from privacy.errors import PrivacyError

_extract = tldextract.TLDExtract(suffix_list_urls=(), cache_dir=None)


class _OfflineEmail(EmailRecognizer):
    """Presidio's own fetches the list of domain endings from the internet."""

    def validate_result(self, pattern_text: str) -> bool:
        return bool(_extract(pattern_text).fqdn)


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
        pieces, done = [], 0
        for found in sorted(self._analyzer.analyze(text, "en"), key=lambda one: (one.start, -one.end)):
            if found.start >= done:
                pieces += [text[done : found.start], "***"]
            done = max(done, found.end)
        return "".join(pieces) + text[done:]
