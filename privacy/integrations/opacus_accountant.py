"""`engine.accountant`: an engine's ledger, with the methods of an Opacus accountant. None of them lowers ε."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from privacy import _opacus_names
from privacy.accounting import accountant, opacus_history, running
from privacy.accounting.ledger import DeclaredEntry, Entry, Ledger
from privacy.accounting.opacus_history import History
from privacy.errors import PrivacyError
from privacy.run import Account

_LOADED, _STEPPED = "Opacus run", "Steps charged by hand"


class _Engine(Protocol):
    _account: Account
    _own: set[str]

    def _whole(self) -> Ledger: ...


class AccountantView:
    def __init__(self, engine: _Engine) -> None:
        self._engine = engine
        self._stepped: dict[
            tuple[float, float], DeclaredEntry
        ] = {}  # by σ and rate; no copy of the engine extends them
        self._is_shared = False  # with another engine

    def __getattr__(self, name: str) -> Any:
        raise _opacus_names.missing(_opacus_names.ACCOUNTANT, self, name)

    def __reduce__(self) -> Any:
        return AccountantView, (self._engine,)

    def __len__(self) -> int:
        return len(self.history)

    def mechanism(self) -> str:
        """Opacus's name for it, which for the PLD method is "prv"."""
        return "rdp" if self._engine._account.analysis.method == "rdp" else "prv"

    @property
    def history(self) -> list[tuple[float, float, int]]:
        """(σ, sample rate, uses), as they are accounted. Appending to it charges, and assigning to it loads."""
        return History(self._engine._whole(), self._append)

    @history.setter
    def history(self, rows: Any) -> None:
        if isinstance(rows, History):
            self._merge(rows.ledger)
        elif len(rows) or not self._engine._account.ledger.steps:
            self._load_rows(rows)
        else:
            raise PrivacyError("What has been spent can't be forgotten. For another data set, use a new PrivacyEngine.")

    def get_epsilon(self, delta: float, alphas: Sequence[float] | None = None, **tolerances: float) -> float:
        """With `alphas`, the RDP bound at those orders. The result is an upper bound, whatever the `tolerances`."""
        for name in tolerances.keys() - {"eps_error", "delta_error"}:
            raise TypeError(f"get_epsilon() got an unexpected keyword argument {name!r}")
        if alphas is not None:
            return self.get_privacy_spent(delta=delta, alphas=alphas)[0]
        return accountant.spent(self._engine._whole(), delta, self._engine._account.analysis)

    def get_privacy_spent(self, *, delta: float, alphas: Sequence[float] | None = None) -> tuple[float, float]:
        """The RDP bound on ε, and the order among `alphas` that gives it."""
        return accountant.spent_by_rdp(self._engine._whole(), delta, alphas)

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        """Charge one Poisson-sampled Gaussian step that is taken elsewhere. The engine's own are charged already."""
        self._append([(noise_multiplier, sample_rate, 1)])

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        """Opacus's `history` and `mechanism`, and the `ledger`, which also holds what was found of each assumption."""
        state, ledger = {} if destination is None else destination, self._engine._whole()
        state.update(history=opacus_history.rows(ledger), mechanism=self.mechanism(), ledger=ledger.to_dict())
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """From this class or from Opacus, under any mechanism. The steps join the ledger, once however often loaded."""
        if not isinstance(state_dict, Mapping) or "history" not in state_dict:
            raise PrivacyError("This isn't an accountant's state_dict: it has no history.")
        if "ledger" not in state_dict:
            self._load_rows(state_dict["history"])
            return
        ledger = Ledger.from_dict(state_dict["ledger"])
        if [tuple(row) for row in state_dict["history"]] != opacus_history.rows(ledger):
            raise PrivacyError(
                "This state's history was edited, and no longer agrees with its ledger. Load it as it was saved, and "
                "charge further steps with accountant.history.append((noise_multiplier, sample_rate, steps))."
            )
        self._merge(ledger)

    def take_over(self, other: Any) -> None:
        """For `engine.accountant = other`. From then on, the two engines have one ledger."""
        if not isinstance(other, AccountantView):
            raise PrivacyError(
                "The engine keeps its own accountant, so the one assigned would never see its steps. Choose the method "
                'with PrivacyEngine(accountant="rdp"), and carry earlier steps over with '
                "engine.accountant.load_state_dict(other.state_dict())."
            )
        own, theirs = self._engine._account.ledger, other._engine._account.ledger
        if own.entries is theirs.entries:
            return
        if self._is_shared:
            raise PrivacyError(
                "This engine already shares its accountant with another. Assign its accountant to the third engine, "
                "or add that one's steps with engine.accountant.load_state_dict(other.state_dict())."
            )
        other._merge(own)
        charged = [*self._engine._own, *running.borrowed(own)]
        theirs.entries |= {key: own.entries[key] for key in charged}  # not copies: optimizers charge these
        own.entries, self._is_shared, other._is_shared = theirs.entries, True, True
        self._engine._whole()  # writes to the ledger file

    def _merge(self, ledger: Ledger) -> None:
        self._engine._account.ledger.merge(ledger)
        self._engine._whole()  # writes to the ledger file

    def _load_rows(self, rows: Any) -> None:
        """Bare rows have no ids. They count as a later state of any that were loaded before, and as no other steps."""
        own = self._engine._account.ledger
        loaded = [one for one in own.used if isinstance(one, DeclaredEntry) and one.name == _LOADED]
        given = _uses(opacus_history.read(rows).used if len(rows) else [])
        if (missing := given - _uses(loaded)) != given:
            warnings.warn(
                "This history is taken for a state of the run that was loaded before, so the steps that they share "
                "count once. If it is a separate run, ε is now too low: add it with accountant.history.extend(rows).",
                stacklevel=3,
            )
        if missing and any(isinstance(one, Entry) for one in own.used):
            warnings.warn(
                "This history is added to the steps that the engine has taken. If it holds those too, they now count "
                "twice: save and load accountant.state_dict(), which tells them apart.",
                stacklevel=3,
            )
        entries = (DeclaredEntry(_LOADED, "opacus", [[noise, uses]], rate) for (noise, rate), uses in missing.items())
        self._merge(Ledger(*entries))

    def _append(self, rows: Iterable[Any]) -> Ledger:
        account = self._engine._account
        for (noise, rate), uses in _uses(opacus_history.read(rows).used if (rows := list(rows)) else []).items():
            entry = DeclaredEntry(_STEPPED, "opacus", [[noise, uses]], rate)
            if account.store:
                account.store.require_room(entry.events())
            last = self._stepped.get((noise, rate))
            if last is not None:  # or a loop would make an entry of every step
                entry = replace(last, schedule=[[noise, last.steps + uses]])
            self._merge(Ledger(entry))
            self._stepped[noise, rate] = entry
        return self._engine._whole()


def _uses(entries: Iterable[Entry | DeclaredEntry]) -> Counter[tuple[float, float]]:
    found = Counter[tuple[float, float]]()
    for event in (event for entry in entries for event in entry.events()):
        found[event.noise_multiplier, event.sample_rate] += event.times
    return found
