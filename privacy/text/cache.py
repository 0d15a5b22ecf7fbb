"""A model's answers on disk, so that a killed run resumes without paying twice."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from privacy.errors import PrivacyError

FORMAT = 1


class Cache:
    """Requests are kept only as hashes. Answers restate secrets, so only the file's owner can read it."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = None if path is None else Path(path)

    def get(self, *request: Any) -> Any:
        if self._path is None or not self._path.exists():
            return None
        with self._open(self._path) as database:
            row = database.execute("SELECT answer FROM answers WHERE request = ?", [_digest(request)]).fetchone()
        return row and json.loads(row[0])

    def put(self, answer: Any, *request: Any) -> None:
        if self._path is not None:
            if not self._path.exists():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch(mode=0o600)
            with self._open(self._path) as database:
                database.execute("REPLACE INTO answers VALUES (?, ?)", [_digest(request), json.dumps(answer)])

    @staticmethod
    @contextmanager
    def _open(path: Path) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(path, timeout=60)) as database, database:
                if not (found := database.execute("PRAGMA user_version").fetchone()[0]):
                    database.execute("CREATE TABLE IF NOT EXISTS answers (request TEXT PRIMARY KEY, answer TEXT)")
                    database.execute(f"PRAGMA user_version = {FORMAT}")
                elif found != FORMAT:
                    raise PrivacyError(f"{path} has format {found}; this version of Privarena reads format {FORMAT}.")
                yield database
        except sqlite3.Error as error:
            raise PrivacyError(f"The cache {path} can't be used: {error}.") from error


def _digest(request: Any) -> str:
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
