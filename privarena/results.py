"""`result.json`: what one run proved, measured and cost."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from privacy.errors import PrivacyError
from privacy.files import read_json, write_text
from privarena import legacy
from privarena.errors import UsageError
from privarena.settings import GROUPS as GROUPS

FORMAT = 1
FILE = "result.json"


@dataclass
class Result:
    """`id` hashes the settings and the data, and `release` those that the defense depends on."""

    status: str  # "ok", "failed" or "not_applicable"
    id: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    privacy: dict[str, Any] | None = None
    utility: dict[str, Any] = field(default_factory=dict)
    attack: dict[str, Any] = field(default_factory=dict)
    release: str | None = None
    reason: str | None = None
    notes: list[str] = field(default_factory=list)  # on the data
    preview: dict[str, Any] = field(default_factory=dict)
    command: str = ""  # that runs this job alone
    inputs: dict[str, str] = field(default_factory=dict)  # short hashes of the data and of the user's code
    kind: str = ""  # of the attack's result, with its success, verdict and sections as `AttackResult` has them
    success: float | None = None
    verdict: str | None = None
    sections: list[dict[str, Any]] = field(default_factory=list)
    refuted: bool = False  # an audit has refuted the release's claim
    release_kind: str = ""  # the defense's `presented_as`
    measure: str | None = None  # the utility that suits the task
    baseline: dict[str, Any] = field(default_factory=dict)  # the name and the utility of a strong model with no privacy

    def __repr__(self) -> str:
        parts = " ".join(f"{group}={self.name(group)}" for group in GROUPS)
        return f"Result({parts}: {self.verdict or self.status})"

    @property
    def validation(self) -> float:
        """The figure by which tuning picks."""
        return self.utility.get(f"validation_{self.measure or 'accuracy'}", self.utility.get("validation_accuracy", 0))

    def name(self, group: str) -> str:
        return name_of(self.config.get(group) or {})


def name_of(group: dict[str, Any]) -> str:
    return str(group.get("name") or str(group.get("_target_", "unnamed")).rpartition(".")[2])


def plain(value: Any, what: str) -> Any:
    """With NumPy's and torch's numbers as Python's."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=lambda one: one.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{what} must hold only finite numbers, text, lists and dicts: {error}.") from error


def write(folder: Path, result: Result) -> None:
    contents = {"format": FORMAT, **vars(result)}
    write_text(folder / FILE, json.dumps(contents, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read(path: Path) -> Result:
    stored = read_versioned(path, FORMAT)
    if stored.get("status") not in ("ok", "failed", "not_applicable"):
        raise UsageError(f"{path} is damaged: it has no valid status. Move it away to run that job again.")
    try:
        stored = stored if "kind" in stored else stored | legacy.described(stored)
    except (AttributeError, TypeError) as error:
        raise UsageError(f"{path} has a malformed field: {error}.") from error
    return Result(**{key: value for key, value in stored.items() if key in Result.__dataclass_fields__})


def read_versioned(path: Path, expected: int) -> dict[str, Any]:
    try:
        stored = read_json(path)
    except PrivacyError as error:
        remedy = "Restore it from a copy." + " Or delete it, and its attack is run again." * (path.name == FILE)
        raise UsageError(f"{error} {remedy}") from error
    found = stored.pop("format", None) if isinstance(stored, dict) else None
    if found != expected:
        raise UsageError(f"{path} has format {found!r}; this version of Privarena reads format {expected}.")
    return stored


def read_all(out: Path) -> list[Result]:
    """The results in `out` and the folders below it."""
    if not (paths := sorted(out.rglob(FILE))):
        raise UsageError(f"{out} holds no {FILE}. Give the folder that `privarena run` wrote to.")
    return [read(path) for path in paths]


def require_room(out: Path, for_sweep: bool) -> None:
    """Refuse a folder in which this command would replace files that it didn't write."""
    if out.is_file():
        raise UsageError(f"out must be a folder, and {out} is a file.")
    if (out / (FILE if for_sweep else "runs")).exists() and (out / "store").is_dir():
        kind = "single run." if for_sweep else "sweep, which -m adds to."
        raise UsageError(f"{out} holds a {kind} Choose another folder with out=DIR.")
    ours = (out / "runs").is_dir() if for_sweep else (out / "store").is_dir()
    for name in ("results.csv", "report.html") if for_sweep else ("release",):
        if not ours and (out / name).exists():
            raise UsageError(
                f"{out / name} is there already, and would be replaced. Choose another folder with out=DIR."
            )
    if (out / "release").exists() and for_sweep and not (out / "tuning.json").exists():
        raise UsageError(f"{out / 'release'} is there already. Choose another folder with out=DIR.")
    if for_sweep and any(out.rglob(FILE)):
        read_all(out)  # a damaged one would stop the report only after all the training
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UsageError(f"{out} can't be written to: {error.strerror}. Choose another folder with out=DIR.") from error
