"""The hashes under which a job and its release are kept: of what changes the result, and of nothing else."""

import hashlib
import inspect
import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from privacy.files import sha256
from privarena import settings
from privarena.errors import UsageError

RELEASE_KEYS = ("data", "model", "defense", "seed", "trial", "device")


def digest(config: dict[str, Any], keys: tuple[str, ...], fingerprint: str, files: list[Path]) -> str:
    """Of these keys, the data's contents, the user's code and the files that the parts read."""
    chosen = settings.chosen(config, keys)
    text = json.dumps(
        [settings.essence(chosen), fingerprint, [*own_code(chosen), *map(contents, files)]], sort_keys=True
    )
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def inputs(config: dict[str, Any], fingerprint: str, files: list[Path]) -> dict[str, str]:
    """Short hashes of all that isn't a setting, by which a report tells runs apart."""
    code = {f"{group}.code": "".join(own_code(config[group])) for group in settings.GROUPS}
    found = {"data.contents": fingerprint, **code, "defense.files": "".join(map(contents, files))}
    return {key: hashlib.sha256(value.encode()).hexdigest()[:6] for key, value in found.items() if value}


def forget() -> None:
    """Files may have changed since this process's last command."""
    _code.cache_clear()
    contents.cache_clear()


@cache
def contents(path: Path) -> str:
    if path.is_dir():
        return hashlib.sha256(repr([(one.name, contents(one)) for one in sorted(path.iterdir())]).encode()).hexdigest()
    try:
        return sha256(path)
    except OSError as error:
        raise UsageError(f"The defense reads {path}, which can't be opened: {error.strerror}.") from error


def own_code(config: Any) -> list[str]:
    """A digest of each source file of the user's that a `_target_` names, so that an edit makes a new result."""
    if not isinstance(config, dict):
        return [one for part in config for one in own_code(part)] if isinstance(config, list) else []
    found = own_code(list(config.values()))
    if (target := str(config.get("_target_", "torch"))).partition(".")[0] not in ("torch", "privarena"):
        found += _code(target)
    return found


@cache
def _code(target: str) -> list[str]:
    """Read once for each command, as the code is imported once: a later edit must not rename the old code's results."""
    found = {}
    with suppress(ImportError, OSError, TypeError, ValueError):  # building it says what is wrong
        own = get_object(target)
        for part in (sys.modules.get(target.rpartition(".")[0]), inspect.unwrap(own)):
            if part is not None:
                found[hashlib.sha256(Path(inspect.getfile(part)).read_bytes()).hexdigest()] = True
    return list(found)
