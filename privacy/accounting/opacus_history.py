"""Between a ledger and the history that Opacus's accountants keep."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from privacy._moved import forwarder
from privacy.accounting.ledger import DeclaredEntry, Ledger
from privacy.errors import PrivacyError


class History(list[tuple[float, float, int]]):
    """The steps of `ledger` in Opacus's form. New rows go to `charge`, which returns the ledger with them in it.

    Any other edit would be lost, and ε with it, so each is refused.
    """

    def __init__(self, ledger: Ledger, charge: Callable[[Iterable[Any]], Ledger]) -> None:
        super().__init__(rows(ledger))
        self.ledger, self._charge = Ledger.from_dict(ledger.to_dict()), charge

    def extend(self, more: Iterable[Any]) -> None:
        self.__init__(self._charge(more), self._charge)  # type: ignore[misc]

    def append(self, row: Any) -> None:
        self.extend([row])

    def __iadd__(self, more: Iterable[Any]) -> "History":  # type: ignore[override,misc]
        self.extend(more)
        return self

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise PrivacyError(
            "A step can't be changed or taken out of accountant.history: it has been released. To add steps, append "
            "(noise_multiplier, sample_rate, steps). For another data set, use a new PrivacyEngine."
        )

    insert = pop = remove = clear = __setitem__ = __delitem__ = __imul__ = _refuse

    def __reduce__(self) -> Any:
        return list, (list(self),)


def rows(ledger: Ledger) -> list[tuple[float, float, int]]:
    """Rows carry no marks, so a void guarantee ends in a release without noise, for which ε is infinite too."""
    events = [*(event for entry in ledger.used for event in entry.events()), *ledger.unused()]
    return [(one.noise_multiplier, one.sample_rate, one.times) for one in events] + [(0.0, 1.0, 1)] * ledger.is_broken


def read(source: Any) -> Ledger:
    """From an engine, an accountant, a checkpoint's contents, a state_dict, or [(σ, sample rate, steps), ...]."""
    history = getattr(source, "accountant", source)
    if isinstance(getattr(history, "history", None), History):
        raise PrivacyError("This engine is Privarena's, and knows more than a history holds. Use engine.report(delta).")
    if isinstance(history, Mapping):
        history = history.get("privacy_accountant_state_dict", history)
    if isinstance(history, Mapping) and "ledger" in history and "history" in history:
        return Ledger.from_dict(history["ledger"])  # engine.accountant.state_dict(), which knows more than its history
    history = history.get("history") if isinstance(history, Mapping) else getattr(history, "history", history)
    if not isinstance(history, list | tuple) or not all(
        isinstance(row, list | tuple) and len(row) == 3 for row in history
    ):
        raise PrivacyError("Found no Opacus history: a list of (noise_multiplier, sample_rate, steps).")
    if not history:
        raise PrivacyError(
            "The Opacus history is empty. It may be from before training, or from a resume that lost it."
        )
    table = [[value.item() if hasattr(value, "item") else value for value in row] for row in history]
    ledger = Ledger()
    for number, (rate, same) in enumerate(itertools.groupby(table, lambda row: row[1])):
        schedule = [[noise, _whole(steps)] for noise, _, steps in same]
        ledger.add(DeclaredEntry("Opacus run", "opacus", schedule, rate, id=f"opacus-{number}"))
    return ledger


def _whole(steps: Any) -> Any:
    """A history that has been through a NumPy array has 100.0 steps."""
    return int(steps) if isinstance(steps, float) and steps.is_integer() else steps


__getattr__ = forwarder(__name__)
