"""A user's mistake, which the command line prints as one message."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    pass


def suggestion(given: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(given, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
