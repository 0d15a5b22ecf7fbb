"""A user's mistake, which the command line prints as one message."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    pass


def suggestion(given: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(given, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def number(key: str, text: str) -> float:
    """A decimal, or a fraction such as 256/60000."""
    above, slash, below = text.partition("/")
    try:
        return float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError) as error:
        raise UsageError(f"{key} must be one number, such as 0.01, 1e-5 or 256/60000; got {text!r}.") from error
