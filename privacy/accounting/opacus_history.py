"""Between a ledger and the history that Opacus's accountants keep."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from privacy.accounting.ledger import Ledger, Stated
from privacy.errors import PrivacyError


@dataclass(frozen=True)
class View:
    """An engine's ledger, for reading as if it were an Opacus accountant."""

    _ledger: Callable[[], Ledger]
    get_epsilon: Callable[[float], float]

    @property
    def history(self) -> list[tuple[float, float, int]]:
        """(σ, sample rate, uses), as they are accounted."""
        events = (event for entry in self._ledger().used for event in entry.events())
        return [(event.noise_multiplier, event.sample_rate, event.times) for event in events]


def read(source: Any) -> Ledger:
    """From an engine, an accountant, a checkpoint's contents, a state_dict, or [(σ, sample rate, steps), ...]."""
    history = getattr(source, "accountant", source)
    if isinstance(history, View):
        raise PrivacyError("This engine is Privarena's, and knows more than a history holds. Use engine.report(delta).")
    if isinstance(history, Mapping):
        history = history.get("privacy_accountant_state_dict", history)
    history = history.get("history") if isinstance(history, Mapping) else getattr(history, "history", history)
    if not isinstance(history, list | tuple) or not all(
        isinstance(row, list | tuple) and len(row) == 3 for row in history
    ):
        raise PrivacyError("Found no Opacus history: a list of (noise_multiplier, sample_rate, steps).")
    if not history:
        raise PrivacyError(
            "The Opacus history is empty. It may be from before training, or from a resume that lost it."
        )
    rows = [[value.item() if hasattr(value, "item") else value for value in row] for row in history]
    ledger = Ledger()
    for number, (rate, same) in enumerate(itertools.groupby(rows, lambda row: row[1])):
        schedule = [[noise, _whole(steps)] for noise, _, steps in same]
        ledger.add(Stated("Opacus run", "opacus", schedule, rate, id=f"opacus-{number}"))
    return ledger


def _whole(steps: Any) -> Any:
    """A history that has been through a NumPy array has 100.0 steps."""
    return int(steps) if isinstance(steps, float) and steps.is_integer() else steps
