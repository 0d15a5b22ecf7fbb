"""Reading JSON within limits, and writing so that an interruption leaves either the old contents or the new."""

import hashlib
import itertools
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from privacy.errors import PrivacyError

MOST_BYTES = 50_000_000


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("xb") as file:
            if target.exists():  # a shared ledger stays as open, or as closed, as it was
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        error.filename = error.filename or str(target)  # a full disk names no file
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """Yields an empty folder. `target` is never seen half written."""
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        draft.mkdir(parents=True)
        yield draft
        shutil.rmtree(target, ignore_errors=True)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def require_space(folder: Path, size: int) -> None:
    """Try to write that many bytes, before privacy is spent on something that then couldn't be saved."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.writelines(itertools.repeat(bytes(1 << 20), (size >> 20) + 1))
    except OSError as error:
        cause = f"{folder} has no room for {(size >> 20) + 1:,} MB ({error.strerror}). Free some, and run this again"
        raise OSError(error.errno, cause) from error


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def read_json(path: Path) -> Any:
    if path.stat().st_size > MOST_BYTES:
        raise PrivacyError(f"{path} is larger than the limit of {MOST_BYTES // 10**6} MB.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise PrivacyError(f"{path} is damaged, or isn't JSON: {error}.") from error


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
