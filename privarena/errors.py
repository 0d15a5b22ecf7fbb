"""A user's mistake, which the command line prints as one message."""

import difflib
from collections.abc import Collection, Iterable


class UsageError(ValueError):
    pass


class NotApplicableError(UsageError):
    """These parts make no sense together."""


def suggestion(given: str, known: Iterable[str]) -> str:
    names = {name.casefold(): name for name in known}
    close = [name for key, name in names.items() if len(given) > 1 and key.startswith(given.casefold())]
    close = close or [names[key] for key in difflib.get_close_matches(given.casefold(), names, n=1)]
    return f" Did you mean {close[0]}?" if close else ""


def number(key: str, text: str) -> float:
    """A decimal, or a fraction such as 256/60000."""
    above, slash, below = text.partition("/")
    try:
        return float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError) as error:
        raise UsageError(f"{key} must be one number, such as 0.01, 1e-5 or 256/60000; got {text!r}.") from error


def settings(words: Iterable[str], known: Collection[str], command: str) -> dict[str, str]:
    given = {}
    for key, equals, value in (word.partition("=") for word in words):
        if not equals and key not in known:
            raise UsageError(f"Expected KEY=VALUE; got {key!r}. `privarena {command} --help` lists the keys.")
        if key not in known:
            raise UsageError(f"Unknown key {key}.{suggestion(key, known)} `privarena {command} --help` lists the keys.")
        if not value or key in given:
            raise UsageError(f"Give {key} one value, as {key}=VALUE.")
        given[key] = value
    return given
