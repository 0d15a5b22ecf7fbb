"""Text as the scorer compares it."""

import re
import unicodedata

Words = tuple[str, ...]


def words(text: str) -> Words:
    """Without case, accents, punctuation or a plural's s."""
    plain = "".join(one for one in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(one))
    found = re.findall(r"[^\W_]+", re.sub(r"['’.]", "", plain))
    return tuple(word[:-1] if len(word) > 3 and word[-1] == "s" and word[-2] != "s" else word for word in found)


def holds(whole: Words, part: Words) -> bool:
    return bool(part) and any(whole[start : start + len(part)] == part for start in range(len(whole)))


def alternatives(text: str) -> list[str]:
    return re.split(r" or |/", text)
