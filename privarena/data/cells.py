"""Keeping users' text as text in a spreadsheet."""

import re
from typing import Any


def as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_risky and not re.fullmatch(r"-\d+(\.\d+)?", value) else value
