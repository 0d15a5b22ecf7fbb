"""Between a ledger and the history that Opacus's accountants keep."""

import itertools
from collections.abc import Mapping
from typing import Any

from privacy._moved import forwarder
from privacy.accounting.ledger import DeclaredEntry, Ledger
from privacy.errors import PrivacyError


class ReadOnlyHistory(list[tuple[float, float, int]]):
    """A ledger's steps in Opacus's form. An edit would be lost, and ε with it, so each is refused."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise PrivacyError(
            "accountant.history is a copy of the ledger, so a change to it wouldn't count. Resume with "
            "engine.load_checkpoint, or keep earlier steps in a file with PrivacyEngine(ledger=PATH), to which "
            "LedgerFile.charge adds what was spent elsewhere."
        )

    append = extend = insert = pop = remove = clear = __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> Any:
        return list, (list(self),)


def read(source: Any) -> Ledger:
    """From an engine, an accountant, a checkpoint's contents, a state_dict, or [(σ, sample rate, steps), ...]."""
    history = getattr(source, "accountant", source)
    if isinstance(getattr(history, "history", None), ReadOnlyHistory):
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
        ledger.add(DeclaredEntry("Opacus run", "opacus", schedule, rate, id=f"opacus-{number}"))
    return ledger


def _whole(steps: Any) -> Any:
    """A history that has been through a NumPy array has 100.0 steps."""
    return int(steps) if isinstance(steps, float) and steps.is_integer() else steps


__getattr__ = forwarder(__name__)
