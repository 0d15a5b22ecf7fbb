"""The KEY=VALUE words of the commands that take no Hydra config."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from privacy.errors import require_choice
from privarena.errors import UsageError, suggestion


def settings(words: Iterable[str], kinds: Mapping[Any, Iterable[str]], command: str) -> dict[str, Any]:
    """`kinds` lists the known keys under the function that reads them, as read(key, text)."""
    readers = {key: read for read, keys in kinds.items() for key in keys}
    given: dict[str, Any] = {}
    hint = f"`privarena {command} --help` lists the keys."
    for key, equals, value in (word.partition("=") for word in words):
        if not equals and key not in readers:
            raise UsageError(f"Expected KEY=VALUE; got {key!r}. {hint}")
        if key not in readers:
            raise UsageError(f"Unknown key {key}.{suggestion(key, readers)} {hint}")
        if not value or key in given:
            raise UsageError(f"Give {key} one value, as {key}=VALUE.")
        given[key] = readers[key](key, value)
    return given


def require_keys(given: Mapping[str, Any], keys: Iterable[str], example: str) -> None:
    if absent := [key for key in keys if key not in given]:
        raise UsageError(f"{absent[0]}= is needed, as in: {example}")


def number(key: str, text: str) -> float:
    """A decimal, or a fraction such as 256/60000."""
    above, slash, below = text.partition("/")
    try:
        return float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError) as error:
        raise UsageError(f"{key} must be one number, such as 0.01, 1e-5 or 256/60000; got {text!r}.") from error


def count(key: str, text: str) -> float:
    """Whole where it can be, as 1e6 is. What takes it refuses the rest."""
    if text.isdecimal() and len(text) < 100:
        return int(text)
    return int(value) if (value := number(key, text)).is_integer() else value


def flag(key: str, text: str) -> bool:
    require_choice(key, text.lower(), ["true", "false"])
    return text.lower() == "true"


def word(key: str, text: str) -> str:
    return text


def path(key: str, text: str) -> Path:
    return Path(text).expanduser()


def folder(key: str, text: str) -> Path:
    if (found := path(key, text)).is_file():
        raise UsageError(f"{key} must be a folder, and {found} is a file.")
    return found
