"""Reading JSON within limits, and writing so that an interruption leaves either the old contents or the new."""

import json
import os
import secrets
import shutil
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
    finally:
        draft.unlink(missing_ok=True)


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
