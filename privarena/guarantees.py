"""What every defense with a guarantee has in common."""

import hashlib
import json
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from privacy import LedgerFile, PrivacyError, Report
from privacy.accounting import accountant
from privacy.accounting.ledger import Ledger
from privacy.errors import require_count, require_positive
from privacy.files import read_json, write_text
from privarena.errors import UsageError
from privarena.parts import Outcome


@dataclass(frozen=True, kw_only=True, repr=False)
class Guaranteed:
    epsilon: float
    delta: float
    secure_mode: bool = False
    insecure_noise_seed: int | None = None
    ledger: str | None = None
    budget: float | None = None

    def check_ledger(self) -> None:
        if self.ledger is None and self.budget is not None:
            raise UsageError("A budget is kept in a ledger. Name its file with ledger=FILE.")
        if self.budget is not None:
            require_positive("budget", self.budget)
        if self.ledger is not None and Path(self.ledger).expanduser().exists():
            self.file()

    def file(self) -> LedgerFile | None:
        return None if self.ledger is None else LedgerFile(self.ledger, budget=self.budget, delta=self.delta)

    def noise_seed(self, purpose: str) -> int | None:
        """Each release gets a seed of its own: two with the same noise would give away their difference."""
        if (seed := self.insecure_noise_seed) is None:
            return None
        return int.from_bytes(f"{require_count('insecure_noise_seed', seed, least=0)} {purpose}".encode())


def reseed(insecure_seed: int | None, purpose: str) -> None:
    """A user's defense may draw its noise from torch's global generator, which the published seed must not fix."""
    given = secrets.token_bytes(8) if insecure_seed is None else f"{insecure_seed} {purpose}".encode()
    torch.manual_seed(int.from_bytes(hashlib.sha256(given).digest()[:7]))


def described(outcome: Outcome, source: Any, folder: Path) -> Outcome:
    """Put beside a release what a user of it needs to know about the data, and what its ε doesn't cover."""
    if encoding := getattr(source, "encoding", None):
        # One that was read off the data is private, and stays outside the release.
        place = folder.parent if source.uncovered else folder
        write_text(place / "encoding.json", json.dumps({"format": 1, **encoding}, indent=1, ensure_ascii=False))
    if outcome.privacy is None:
        return outcome
    uncovered, files = [*getattr(source, "uncovered", ()), *outcome.privacy.get("uncovered", ())], {}
    for path in sorted(path for path in folder.iterdir() if path.is_file() and path.stem != "privacy"):
        with path.open("rb") as file:
            files[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    report = Report.recomputed(read_json(folder / "privacy.json")).extended(uncovered=uncovered, files=files)
    for name in ("privacy.html", "privacy.json"):
        report.save(folder / name)
    caveats = {"uncovered": uncovered, "warnings": report.to_dict()["warnings"]} if uncovered else {}
    return replace(outcome, privacy=outcome.privacy | caveats)


def proved(report: Report) -> dict[str, Any]:
    """The `privacy` part of result.json."""
    if report.epsilon is None:
        raise PrivacyError(str(report).splitlines()[0])
    statement = report.to_dict()
    events = Ledger.from_dict(statement["ledger"]).events()
    figures = {
        "epsilon": accountant.epsilon(events, report.delta).epsilon,
        "noise_multiplier": events[0].noise_multiplier,
    }
    return figures | {key: statement[key] for key in ("delta", "basis", "accountant", "risk", "warnings", "ledger")}
