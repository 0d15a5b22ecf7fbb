"""Comparing a stored report with what its own inputs give."""

import math
import re
from collections.abc import Iterator
from typing import Any

_WORDING = {"versions", "detail", "ledger"}  # free to change between releases, or an input
_SENTENCES = {"summary", "warnings"}


def differences(stored: Any, recomputed: Any, path: str = "") -> Iterator[str]:
    """One line for each figure, status or verdict that differs. Sentences are compared by the numbers in them."""
    if path in _SENTENCES:
        stored, recomputed = (re.findall(r"\d+(?:\.\d+)?(?:e[-+]?\d+)?", str(side)) for side in (stored, recomputed))
        if stored != recomputed:
            yield f"{path}: the file's has the numbers {', '.join(stored)}; recomputed, {', '.join(recomputed)}"
    elif isinstance(stored, dict) and isinstance(recomputed, dict):
        for key in (key for key in recomputed | stored if key not in _WORDING):
            both = (side.get(key, "nothing") for side in (stored, recomputed))
            yield from differences(*both, f"{path}.{key}" if path else key)  # type: ignore[call-arg]
    elif isinstance(stored, list) and isinstance(recomputed, list) and len(stored) == len(recomputed):
        for index, (theirs, ours) in enumerate(zip(stored, recomputed, strict=True)):
            yield from differences(theirs, ours, f"{path}[{index}]")
    elif stored != recomputed and not _close(stored, recomputed):
        yield f"{path}: the file has {stored!r:.80}; recomputed, {recomputed!r:.80}"


def _close(first: Any, second: Any) -> bool:
    return isinstance(first, float) and isinstance(second, float) and math.isclose(first, second, rel_tol=1e-9)
