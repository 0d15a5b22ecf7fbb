"""The folder of a release, which holds only what ε covers, and is never overwritten."""

import hashlib
import secrets
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from generative import PFGuard
from generative.storage import FILE
from privacy.files import sha256, write_text
from privarena.errors import UsageError
from privarena.runner.identity import contents, forget

Made = TypeVar("Made")
_NOT_ASKED = ("out", "confidential", "ledger", "budget", "rows")
_RECORDS, _REPORTS = ("synthetic.*", "samples.png", FILE), ("privacy.json", "privacy.html")


def alone_in(
    out: Path, confidential: Path | None, given: dict[str, Any], make: Callable[[], tuple[PFGuard, Made]]
) -> tuple[PFGuard, Made]:
    """Run `make` with the folder locked. While it is unfinished, the folder holds a hash of what was asked for. That
    takes in the private file, so it is keyed by a secret that lies in the `confidential` folder."""
    forget()
    asked = {
        key: contents(one) if isinstance(one, Path) and one.exists() else one
        for key, one in given.items()
        if key not in _NOT_ASKED
    }
    marker, key_file = out / ".unfinished", confidential and confidential / f".{out.name}.key"

    def request() -> str:
        key = key_file.read_text() if key_file and key_file.exists() else ""
        return hashlib.sha256((key + repr(sorted(asked.items()))).encode()).hexdigest()

    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", timeout=0):
            is_resumed = marker.exists() and marker.read_text() == request()
            if (taken := [path for name in (*_RECORDS, *_REPORTS) for path in out.glob(name)]) and not is_resumed:
                advice = (
                    " Each run on the real data spends its ε anew, but more records from the saved generator are "
                    f"free: privarena synthesize {shlex.quote(f'generator={out}')} rows=1000 out=DIR"
                )
                is_free = "input" in given and (out / FILE).exists()
                raise UsageError(f"{taken[0]} is there already. Choose another folder.{advice * is_free}")
            if key_file and not key_file.exists():
                key_file.parent.mkdir(0o700, parents=True, exist_ok=True)
                write_text(key_file, secrets.token_hex(32))
            write_text(marker, request())
            try:
                generator, made = make()
                files = {path.name: sha256(path) for name in _RECORDS for path in sorted(out.glob(name))}
                for name in _REPORTS:
                    generator.report.extended(files=files).save(out / name)
                marker.unlink()
            finally:
                if not (out / FILE).exists():
                    marker.unlink(missing_ok=True)
                if key_file and not marker.exists():
                    key_file.unlink(missing_ok=True)
                    with suppress(OSError):  # unless it holds more
                        key_file.parent.rmdir()
                (out / ".lock").unlink(missing_ok=True)
    except Timeout as error:
        raise UsageError(f"Another command is writing to {out}. Wait for it, or choose another folder.") from error
    finally:
        if is_new and not any(out.iterdir()):
            out.rmdir()
    return generator, made
