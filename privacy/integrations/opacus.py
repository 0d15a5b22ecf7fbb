"""What scripts written for Opacus expect of an engine."""

from collections.abc import Callable
from dataclasses import dataclass

from privacy.accounting.ledger import Ledger
from privacy.accounting.opacus_history import ReadOnlyHistory


@dataclass(frozen=True)
class AccountantView:
    """An engine's ledger, for reading as if it were an Opacus accountant."""

    _ledger: Callable[[], Ledger]
    get_epsilon: Callable[[float], float]

    @property
    def history(self) -> list[tuple[float, float, int]]:
        """(σ, sample rate, uses), as they are accounted."""
        ledger = self._ledger()
        events = [*(event for entry in ledger.used for event in entry.events()), *ledger.unused()]
        return ReadOnlyHistory((event.noise_multiplier, event.sample_rate, event.times) for event in events)
