"""The KEY=VALUE words of the commands: the names that they share, and readers for those with no Hydra config."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from privacy.errors import require_choice, require_positive
from privarena.errors import UsageError, suggestion

# One thing's names in Python, in a run's config and in the other commands. A command that has one takes the other too.
_PAIRS = [("epsilon", "target_epsilon"), ("delta", "target_delta"), ("input", "data.file")]
_PAIRS += [(key, f"data.{key}") for key in ("label", "group", "drop", "classes", "schema", "file_encoding")]
OTHER_NAME = dict(_PAIRS) | {second: first for first, second in _PAIRS}


def settings(words: Iterable[str], kinds: Mapping[Any, Iterable[str]], command: str) -> dict[str, Any]:
    """`kinds` lists the known keys under the function that reads them, as read(key, text)."""
    readers = {key: read for read, keys in kinds.items() for key in keys}
    given: dict[str, Any] = {}
    hint = f"`privarena {command} --help` lists the keys."
    for key, equals, value in (word.partition("=") for word in words):
        key = OTHER_NAME[key] if key not in readers and OTHER_NAME.get(key) in readers else key
        if not equals and key not in readers:
            raise UsageError(f"Expected KEY=VALUE; got {key!r}. {hint}")
        if key not in readers:
            others = [OTHER_NAME[name] for name in readers if name.startswith("target_") and name in OTHER_NAME]
            raise UsageError(f"Unknown key {key}.{suggestion(key, [*others, *readers])} {hint}")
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


def success(key: str, text: str) -> float:
    """An attack's, from 0 at chance to 1 at certainty."""
    if require_positive(key, value := number(key, text), or_zero=True) > 1:
        raise UsageError(f"{key} is a fraction from 0 to 1.")
    return value


def gate(key: str, text: str) -> str:
    require_choice(key, text, ["any", "all"])
    return text


def gate_status(passes: bool) -> int:
    """Says how a gate came out, and returns the exit status."""
    print(f"The gate {'passes' if passes else 'FAILS'}.")
    return int(not passes)


def names(key: str, text: str) -> list[str]:
    """A,B or [A,B]."""
    inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return [name.strip() for name in inner.split(",") if name.strip()]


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
