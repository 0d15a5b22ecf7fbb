"""ROUGE, from Google's library."""

import re
from functools import lru_cache

from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

_stems = lru_cache(maxsize=100_000)(DefaultTokenizer(use_stemmer=True).tokenize)


class _AnyScript:
    """The library's own tokenizer drops every letter outside a to z."""

    def tokenize(self, text: str) -> list[str]:
        return [_stems(word)[0] if word.isascii() else word.casefold() for word in re.findall(r"[^\W_]+", text)]


def rouge(original: str, edited: str, kind: str = "rouge1") -> float:
    """Stemmed F1."""
    if original == edited:
        return 1.0
    return float(RougeScorer([kind], tokenizer=_AnyScript()).score(original, edited)[kind].fmeasure)
