"""Releases, each made once and then kept under the hash of what made it, with a hash of each of its files."""

import json
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from privacy import Report
from privacy.files import read_json, replacing_folder, require_space, sha256, write_text
from privacy.reporting.report import Sweep
from privarena.api import Outcome, Stored
from privarena.data.own_tables import schema_text
from privarena.defenses.guarantees import proved
from privarena.errors import UsageError
from privarena.results import plain, read_versioned

FORMAT = 1
_REFUTED, _OUTCOME = "refuted", "outcome.json"
_RESTATED, _STATEMENTS = "restated", ("privacy.html", "privacy.json")
_RESTORE = "Restore it from a copy. To train again instead, which spends its ε again, give another trial=N."


def fetch(home: Path, make: Callable[[Path, Path], Outcome], *, was_made: bool) -> Stored:
    """The release in `home`, made first by `make(folder, progress)` if it isn't there and never was.

    `outcome.json` is written last, and marks it as whole.
    """
    home.mkdir(parents=True, exist_ok=True)
    folder, progress = home / "files", home / "progress"
    with FileLock(home / ".lock"):
        if not (home / _OUTCOME).exists() and not was_made:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            require_space(folder, 0)
            started = time.perf_counter()
            outcome = plain(vars(make(folder, progress)), "The defense's outcome")
            contents = {"format": FORMAT, **outcome, "seconds": time.perf_counter() - started}
            write_text(home / _OUTCOME, json.dumps(contents | {"files": _hashes(folder)}, indent=2, allow_nan=False))
            shutil.rmtree(progress) if progress.is_dir() else progress.unlink(missing_ok=True)
        return checked(home)


def checked(home: Path, copy: Path | None = None) -> Stored:
    """The release in `home`, once its files, or those of its published `copy`, match their hashes."""
    if not (home / _OUTCOME).exists():
        raise UsageError(f"{home / _OUTCOME} is missing, though a result in this folder comes from it. {_RESTORE}")
    folder, contents = copy or home / "files", read_versioned(home / _OUTCOME, FORMAT)
    remedy = f"Delete {copy}, and the same command puts it back." if copy else _RESTORE
    expected = contents.pop("files", None)
    try:
        stored = Stored(home / "files", **contents)
    except TypeError as error:
        raise UsageError(f"{home / _OUTCOME} is damaged: it has other fields than an outcome. {_RESTORE}") from error
    found = _hashes(folder)
    if expected is None:
        expected = _hashes_of_version_0_2(stored)
    for name in sorted(expected.keys() | found.keys()):
        if copy and name in _STATEMENTS and (home / _RESTATED / found.get(name, "-")).exists():
            continue
        if expected.get(name) != found.get(name) and (name in expected or not Path(name).name.startswith(".")):
            cause = "is missing" if name not in found else "has changed" if name in expected else "was added"
            raise UsageError(f"{folder / name} {cause} since the release was made. {remedy}")
    return stored


def publish(home: Path, folder: Path) -> None:
    """Copy the release to `folder`, unless an audit has refuted its claim."""
    checked(home)
    with FileLock(home / ".lock"):
        if not (home / _REFUTED).exists():
            with replacing_folder(folder) as draft:
                copy_covered(home / "files", draft)
                for name in ("privacy.html", "privacy.json"):
                    shutil.copyfile(home / "files" / name, draft / name)


def restate(home: Path, copy: Path, about: dict[str, Any], sweep: Sweep | None) -> None:
    """Add to a published report what is known only now. The hashes of what is written are kept first."""
    shown = read_json(copy / "privacy.json")
    about = {key: str(text) for key, text in about.items() if text is not None}
    events = sweep and [list(event[:4]) for event in sweep.events]
    if about.items() <= shown.get("about", {}).items() and events in (None, shown.get("picked", {}).get("events")):
        return
    checked(home, copy)
    report = Report.recomputed(shown).extended(about=about, sweep=sweep)
    (home / _RESTATED).mkdir(exist_ok=True)
    with FileLock(home / ".lock"):
        for name in _STATEMENTS:
            report.save(draft := home / _RESTATED / name)
            (home / _RESTATED / sha256(draft)).touch()
            write_text(copy / name, draft.read_text(encoding="utf-8"))
            draft.unlink()


def copy_covered(folder: Path, to: Path) -> None:
    """Only the files that the release's report lists, and without their times."""
    everything = (name for name in _hashes(folder) if not name.startswith((".", "privacy.")))  # before it listed any
    for name in read_json(folder / "privacy.json").get("files") or everything:
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, to / name)


def refute(home: Path, copies: Iterable[Path]) -> None:
    """Take back the copies that other runs have published. The release itself stays in `home`."""
    with FileLock(home / ".lock"):
        (home / _REFUTED).touch()
        for copy in copies:
            shutil.rmtree(copy, ignore_errors=True)


def described(outcome: Outcome, source: Any, folder: Path) -> Outcome:
    """Put beside a release what a user of it needs to know about the data, and what its ε doesn't cover."""
    encoding = getattr(source, "encoding", None)
    if not encoding and getattr(source, "uncovered", None) and (names := getattr(source, "names", {}).get("class")):
        encoding = {"classes": list(names)}
    if encoding:
        # One that was read off the data without noise is private, and stays outside a release with a guarantee.
        place = folder.parent if source.uncovered and outcome.privacy is not None else folder
        write_text(place / "encoding.json", json.dumps({"format": 1, **encoding}, indent=1, ensure_ascii=False))
        if encoding.get("learned"):
            write_text(folder / "schema.yaml", schema_text(encoding["columns"], is_private=outcome.privacy is not None))
    if outcome.privacy is None:
        return outcome
    if not (folder / "privacy.json").exists():
        raise UsageError("A defense with a guarantee must save its report in its folder, as privacy.json.")
    uncovered = [*getattr(source, "uncovered", ()), *outcome.privacy.get("uncovered", ())]
    files = {name: digest for name, digest in _hashes(folder).items() if name not in ("privacy.html", "privacy.json")}
    report = Report.recomputed(read_json(folder / "privacy.json")).extended(
        uncovered=uncovered, files=files, about={"Note": " ".join(getattr(source, "caveats", ())) or None}
    )
    for name in ("privacy.html", "privacy.json"):
        report.save(folder / name)
    claims = proved(report) | ({"uncovered": uncovered} if uncovered else {})  # whatever the defense says of them
    return replace(outcome, privacy=outcome.privacy | claims)


def _hashes_of_version_0_2(stored: Stored) -> dict[str, str]:
    """It hashed only what a privacy report covers, in that report."""
    found = _hashes(stored.folder)
    if not stored.privacy:
        return found
    report = read_json(stored.folder / "privacy.json") if "privacy.json" in found else {}
    reports = {name: found.get(name, "") for name in ("privacy.html", "privacy.json")}
    is_its_report = report.get("ledger") == stored.privacy.get("ledger")
    return (report.get("files") or found) | reports | ({} if is_its_report else {"privacy.json": ""})


def _hashes(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): sha256(path) for path in sorted(folder.rglob("*")) if path.is_file()}
