"""One ledger for everything that touched a data set, shared between runs and processes."""

import os
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from privacy.accounting import accountant
from privacy.accounting.audits import Audit
from privacy.accounting.events import Analysis
from privacy.accounting.ledger import DeclaredEntry
from privacy.accounting.ledger_store import Store
from privacy.errors import PrivacyError, require_positive, require_probability
from privacy.reporting.report import Report


class LedgerFile:
    """Opens the ledger at `path`, or starts one. Pass it to `PrivacyEngine(ledger=...)`, or `charge` it directly.

    Every charge is on disk before its release is made. With a `budget`, a total ε at `delta` that the file then keeps,
    whatever would pass it raises `BudgetExceededError`.
    """

    def __init__(self, path: str | os.PathLike[str], *, budget: float | None = None, delta: float = 1e-5) -> None:
        self.path = Path(path).expanduser().resolve()  # through links, so that all its names share one lock
        self._store = Store(self.path)
        wanted = None
        if budget is not None:
            wanted = {"epsilon": require_positive("budget", budget), "delta": require_probability("delta", delta)}
        if self.path.exists() and wanted in (None, self._store.read().budget):
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._store.editing(create=True) as contents:
            if wanted and contents.budget not in (None, wanted):
                assert contents.budget is not None
                raise PrivacyError(
                    f"{self.path} has a budget of ε = {contents.budget['epsilon']:g} at δ = "
                    f"{contents.budget['delta']:g}, which a run can't change. Leave the budget out to use that one."
                )
            contents.budget = contents.budget or wanted

    def charge(
        self,
        name: str,
        *,
        noise_multiplier: float,
        times: int = 1,
        mechanism: str = "gaussian",
        sample_rate: float = 1.0,
        neighbours: str = "add_remove",
    ) -> None:
        """Charge `times` noisy releases that are about to be made elsewhere, such as a teacher ensemble's votes.

        `noise_multiplier` is the noise's scale over the most that one neighbour can move the release: the standard
        deviation over the L2 sensitivity for "gaussian", and the scale over the L1 sensitivity for "laplace".
        """
        schedule = [[require_positive("noise_multiplier", noise_multiplier), times]]
        self._put(DeclaredEntry(str(name), "release", schedule, sample_rate, mechanism, neighbours))

    def _put(self, entry: DeclaredEntry) -> None:
        with self._store.editing() as contents:
            contents.ledger.require_compatible(entry.neighbours)
            if not self._store.fits(contents, entry.id, entry.events()):
                raise self._store.refusal(contents, repr(entry.name))
            contents.put(entry)

    def noisy_counts(self, name: str, counts: ArrayLike, *, noise: float) -> NDArray[np.int64]:
        """Charge for, and return, `counts` with Gaussian noise of deviation `noise`, rounded to whole numbers.

        Each record must add 1 to at most one of the counts, and which counts there are must not depend on the data.
        """
        exact = np.asarray(counts, dtype=float)
        if not (np.isfinite(exact) & (exact == exact.round())).all():
            raise PrivacyError("counts must be whole numbers.")
        self.charge(name, noise_multiplier=require_positive("noise", noise))
        source = random.SystemRandom()
        draws = np.array([round(source.gauss(0, noise)) for _ in range(exact.size)], dtype=np.int64)
        return exact.astype(np.int64) + draws.reshape(exact.shape)

    def get_epsilon(self, delta: float) -> float:
        """An upper bound on ε for all that has been charged. It is infinite if an assumption is known to be broken."""
        return accountant.spent(self._store.read().ledger, delta)

    def report(
        self,
        delta: float,
        *,
        neighbours: str | None = None,
        group_size: int = 1,
        audits: Sequence[Audit] = (),
        utility: Mapping[str, float] | None = None,
        dataset: str | None = None,
        owner: str | None = None,
        purpose: str | None = None,
        date: Any = None,
    ) -> Report:
        about = {"dataset": dataset, "owner": owner, "purpose": purpose, "date": date}
        analysis = Analysis.of("pld", neighbours, group_size)
        return Report(self._store.read().ledger, delta, analysis, audits, utility, about=about)
