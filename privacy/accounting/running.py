"""The entries that an optimizer of this process may still charge after their engine was pickled or copied.

The copy gets those very objects, so it counts the steps that the old optimizer goes on to take. They are kept until the
process ends, or ε would depend on when the optimizer was collected.
"""

from collections.abc import Collection, Iterable

from privacy.accounting.ledger import Entry, Ledger

_entries: dict[str, Entry] = {}


def lend(ledger: Ledger, own: Collection[str]) -> list[str]:
    """Keep the `own` entries of `ledger` for its copies. Returns their ids, with those that it has borrowed itself."""
    _entries.update({key: one for key, one in ledger.entries.items() if key in own and isinstance(one, Entry)})
    return borrowed(ledger)


def borrowed(ledger: Ledger) -> list[str]:
    return [key for key, entry in ledger.entries.items() if _entries.get(key) is entry]


def borrow(ledger: Ledger, ids: Iterable[str]) -> None:
    """Put the entries with these ids into `ledger`, unless they were charged in another process."""
    for entry in (_entries[key] for key in ids if key in _entries):
        if entry.steps >= ledger.entries.get(entry.id, entry).steps:
            stored = ledger.entries.get(entry.id)
            ledger.entries[entry.id] = entry
            ledger.merge(Ledger(stored) if stored else Ledger())  # for its marks
