"""A ledger on disk: read whole, changed behind a lock, and replaced in one move."""

import gc
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from privacy.accounting import accountant
from privacy.accounting.events import Event
from privacy.accounting.ledger import FORMAT, Commitment, DeclaredEntry, Entry, Ledger, stored_form
from privacy.errors import BudgetExceededError, PrivacyError, require_positive, require_probability
from privacy.files import read_json, write_text


@dataclass
class Contents:
    """`reserved` holds, by entry, the [sample rate, noise multiplier, uses] that a running process may still spend."""

    ledger: Ledger = field(default_factory=Ledger)
    budget: dict[str, float] | None = None
    reserved: dict[str, list[Any]] = field(default_factory=dict)
    stored: dict[str, dict[str, Any]] = field(default_factory=dict)  # each entry as it is written
    asked: float = 0.0  # the total ε that was last weighed against the budget

    def put(self, entry: Entry | DeclaredEntry) -> None:
        self.ledger.add(entry)
        self.stored[entry.id] = stored_form(entry)

    def exchange(self, own: Ledger) -> None:
        """Bring an engine's entries and the file's copies of them level.

        Steps from a checkpoint join the file, and those that a killed run took after its checkpoint join the engine.
        """
        own.merge(Ledger(*(self.ledger.entries[key] for key in own.entries if key in self.ledger.entries)))
        for plan in {one.commitment for one in own.entries.values() if isinstance(one, Entry)}:
            own.merge(Ledger(*self.ledger.sharing(plan)))
        for entry in own.used:
            if self.ledger.entries.get(entry.id) != entry:
                self.put(entry.copy() if isinstance(entry, Entry) else entry)


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._written: tuple[bytes, Contents] | None = None

    def read(self) -> Contents:
        if not self.path.exists():
            raise PrivacyError(f"The ledger {self.path} is gone, and what it held with it. Put it back.")
        stored = read_json(self.path)
        contents = Contents(Ledger.from_dict(stored, f"The ledger {self.path}"))
        try:
            contents.budget, contents.reserved = stored["budget"], dict(stored["reserved"])
            if contents.budget is not None:
                require_positive("budget", contents.budget["epsilon"])
                require_probability("delta", contents.budget["delta"])
            for key, (rate, noise, uses) in contents.reserved.items():
                DeclaredEntry("", "plan", [[noise, uses]], rate)
                if not re.fullmatch("[0-9a-f]{32}", key):  # it names a lock file
                    raise ValueError("a reservation's id is malformed")
        except (KeyError, TypeError, ValueError) as error:
            raise PrivacyError(f"The ledger {self.path} can't be read: its budget is damaged ({error}).") from error
        contents.stored = {entry["id"]: entry for entry in stored["entries"]}
        return contents

    @contextmanager
    def editing(self, *, create: bool = False) -> Iterator[Contents]:
        """The contents, which are written back unless the block raises."""
        with FileLock(self._beside("lock")):
            written, self._written = self._written, None
            if written and self.path.exists() and self.path.read_bytes() == written[0]:
                contents = written[1]
            else:
                contents = Contents() if create and not self.path.exists() else self.read()
            yield contents
            whole = {"format": FORMAT, "budget": contents.budget, "reserved": contents.reserved}
            text = json.dumps(whole | {"entries": list(contents.stored.values())}, allow_nan=False) + "\n"
            write_text(self.path, text)
            self._written = text.encode(), contents

    def exchange(self, own: Ledger) -> Ledger:
        """Returns all that the file then holds."""
        with self.editing() as contents:
            contents.exchange(own)
            return Ledger(*contents.ledger.used)

    def fits(self, contents: Contents, key: str, events: list[Event], own: Commitment | None = None) -> bool:
        """Whether the budget holds with `events` as entry `key`'s, beside all that is spent, reserved, or committed
        to in another plan than its `own`."""
        if contents.budget is None:
            return True
        if held := [other for other in contents.reserved if other != key]:
            gc.collect()  # an engine that this process has dropped may still hold its lock
        for other in held:
            with suppress(Timeout):
                self.let_go(self.hold(other))
                del contents.reserved[other]
        others = [event for entry in contents.ledger.used if entry.id != key for event in entry.events()]
        others += [Event(*plan) for other, plan in contents.reserved.items() if other != key]
        running = (contents.ledger.entries.get(other) for other in contents.reserved)
        others += contents.ledger.unused(but=[own, *(one.commitment for one in running if isinstance(one, Entry))])
        contents.asked = accountant.epsilon([*others, *events], contents.budget["delta"]).epsilon
        return contents.asked <= contents.budget["epsilon"] and not contents.ledger.is_broken

    def require_room(self, events: list[Event]) -> None:
        with self.editing() as contents:
            if not self.fits(contents, "", events):
                raise self.refusal(contents, "This run")

    def refusal(self, contents: Contents, what: str) -> BudgetExceededError:
        assert contents.budget is not None
        total = "has no bound, as an assumption of one run is broken" if contents.ledger.is_broken else None
        return BudgetExceededError(
            f"{what} was refused: the budget of {self.path} is ε = {contents.budget['epsilon']:g} at δ = "
            f"{contents.budget['delta']:g}, and the total "
            f"{total or f'would come to {contents.asked:.5g}, counting runs in progress'}."
        )

    def hold(self, key: str) -> FileLock:
        """The lock that keeps a reservation alive. The operating system frees it when its process ends."""
        lock = FileLock(self._beside(key), thread_local=False)
        lock.acquire(timeout=0)
        return lock

    @staticmethod
    def let_go(lock: FileLock) -> None:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(f".{self.path.name}.{suffix}")
