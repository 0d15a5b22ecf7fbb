"""A user's mistake, which the command line prints as one message."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    pass


class NotApplicableError(UsageError):
    """These parts make no sense together."""


def suggestion(given: str, known: Iterable[str]) -> str:
    names = {name.casefold(): name for name in known}
    close = [name for key, name in names.items() if len(given) > 1 and key.startswith(given.casefold())]
    close = close or [names[key] for key in difflib.get_close_matches(given.casefold(), names, n=1)]
    return f" Did you mean {close[0]}?" if close else ""


class WorkerError(RuntimeError):
    """A launcher or one of its workers stopped. The results that were written stand."""
