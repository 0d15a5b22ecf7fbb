"""Comparing a stored report with what its own inputs give."""

import math
import re
from collections.abc import Iterator
from typing import Any

_SENTENCES = re.compile(r"(summary|warnings)\[\d+\]|assumptions\[\d+\]\.detail")


def differences(stored: dict[str, Any], recomputed: dict[str, Any]) -> list[str]:
    """One line for each thing that differs. Another release may word things otherwise, so there only numbers count."""
    worded_alike = stored.get("versions") == recomputed["versions"]
    found = []
    inputs = {"versions": None, "ledger": None}
    if not worded_alike and "basis" not in stored:  # reports have had one since version 0.3
        inputs["basis"] = None
    for path, theirs, ours in _leaves(stored | inputs, recomputed | inputs):
        if _SENTENCES.fullmatch(path) and not worded_alike:
            theirs, ours = (re.findall(r"\d+(?:\.\d+)?(?:e[-+]?\d+)?", str(side)) for side in (theirs, ours))
        is_close = isinstance(theirs, float) and isinstance(ours, float) and math.isclose(theirs, ours, rel_tol=1e-9)
        if theirs != ours and not is_close:
            found.append(f"{path}: the file has {theirs!r:.200}; recomputed, {ours!r:.200}")
    return found


def _leaves(stored: Any, recomputed: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(stored, dict) and isinstance(recomputed, dict):
        for key in recomputed | stored if path else recomputed:  # a reader may add keys of their own at the top
            yield from _leaves(stored.get(key, "nothing"), recomputed.get(key, "nothing"), f"{path}.{key}".lstrip("."))
    elif isinstance(stored, list) and isinstance(recomputed, list) and len(stored) == len(recomputed):
        for index, (theirs, ours) in enumerate(zip(stored, recomputed, strict=True)):
            yield from _leaves(theirs, ours, f"{path}[{index}]")
    else:
        yield path, stored, recomputed
