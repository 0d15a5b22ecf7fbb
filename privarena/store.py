"""Releases, each made once and then kept under the hash of what made it."""

import json
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from privacy.files import read_json, replacing_folder, require_space, write_text
from privarena.results import read_versioned

if TYPE_CHECKING:
    from privacy import Report
    from privarena.parts import Outcome

FORMAT = 1
_REFUTED = "refuted"


@dataclass(frozen=True)
class Stored:
    folder: Path
    privacy: dict[str, Any] | None
    utility: dict[str, Any]
    seconds: float
    preview: dict[str, Any] = field(default_factory=dict)

    def claim(self) -> "Report":
        from privacy import Report

        return Report.recomputed(read_json(self.folder / "privacy.json"))


def fetch(home: Path, make: Callable[[Path], "Outcome"]) -> Stored:
    """The release in `home`, made first if it isn't there. `outcome.json` is written last, and marks it as whole."""
    home.mkdir(parents=True, exist_ok=True)
    folder, marker = home / "files", home / "outcome.json"
    with FileLock(home / ".lock"):
        if not marker.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            require_space(folder, 0)
            started = time.perf_counter()
            outcome = make(folder)
            contents = {"format": FORMAT, **vars(outcome), "seconds": time.perf_counter() - started}
            write_text(marker, json.dumps(contents, indent=2, allow_nan=False))
        return Stored(folder, **read_versioned(marker, FORMAT))


def publish(home: Path, folder: Path) -> None:
    """Copy the release to `folder`, unless an audit has refuted its claim."""
    with FileLock(home / ".lock"):
        if not (home / _REFUTED).exists():
            with replacing_folder(folder) as draft:
                shutil.copytree(home / "files", draft, dirs_exist_ok=True)


def refute(home: Path, copies: Iterable[Path]) -> None:
    """Take back the copies that other runs have published. The release itself stays in `home`."""
    with FileLock(home / ".lock"):
        (home / _REFUTED).touch()
        for copy in copies:
            shutil.rmtree(copy, ignore_errors=True)
