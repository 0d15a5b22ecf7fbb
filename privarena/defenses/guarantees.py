"""What every defense with a guarantee has in common."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from privacy import LedgerFile, PrivacyError, Report
from privacy.accounting import accountant
from privacy.accounting.ledger import Ledger, is_statistics
from privacy.errors import require_count, require_positive
from privarena.errors import UsageError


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


def record(steps: dict[str, Any], path: str, budget: float | None, delta: float) -> None:
    """Charge a finished release's `steps` to a ledger file that doesn't have them yet, even past its budget."""
    file, spent = LedgerFile(path, budget=budget, delta=delta), Ledger.from_dict(steps)
    before = file._store.read()
    total = file._store.exchange(spent)
    is_new, limit = total.steps > before.ledger.steps, before.budget
    if is_new and limit and (epsilon := accountant.spent(total, limit["delta"])) > limit["epsilon"]:
        raise UsageError(
            f"A release that was made earlier brings {path} to ε = {epsilon:.4g}, past its budget of "
            f"{limit['epsilon']:g}. It stays charged. Don't publish it if that budget must hold."
        )


def proved(report: Report) -> dict[str, Any]:
    """The `privacy` part of result.json."""
    if report.epsilon is None:
        raise PrivacyError(str(report).splitlines()[0])
    statement = report.to_dict()
    ledger = Ledger.from_dict(statement["ledger"])
    events, main = ledger.charged(), Ledger(*(one for one in ledger.used if not is_statistics(one))).events()
    figures = {
        "epsilon": accountant.epsilon(events, report.delta).epsilon,
        "noise_multiplier": main[0].noise_multiplier,
    }
    return figures | {key: statement[key] for key in ("delta", "basis", "accountant", "risk", "warnings", "ledger")}
