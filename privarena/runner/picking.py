"""Stating in each published release what picking it from its sweep would cost."""

from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from privacy.accounting.ledger import Ledger
from privacy.reporting.report import Sweep
from privarena import results
from privarena.runner import store

_OTHER_UNITS = {
    "Other releases": "The same sweep made releases of this data with another unit of privacy. No ε here covers them, "
    "or a pick between them and this one. One that protects only edges reveals the nodes."
}


def restate(out: Path, about: dict[str, Any] | None = None) -> None:
    """Every private release of one data set in `out` counts, whichever command made it, if it has the same
    neighbours. Where others don't, each says so. `about` is added to each.

    What an earlier version published stays as it is.
    """
    paths = [path for path in (out / results.FILE, *sorted(out.glob(f"runs/*/{results.FILE}"))) if path.exists()]
    same_data = defaultdict(list)
    for path in paths:
        if (result := results.read(path)).privacy:
            neighbours = Ledger.from_dict(result.privacy.get("ledger")).neighbours
            same_data[result.name("data"), neighbours].append((path.parent / "release", result))
    relations = Counter(name for name, _ in same_data)
    for (name, _), own in same_data.items():
        added = (about or {}) | (_OTHER_UNITS if relations[name] > 1 else {})
        ledger, count = Ledger(), len({result.release for _, result in own})
        for _, result in own:
            ledger.merge(Ledger.from_dict((result.privacy or {}).get("ledger")))
        sweep = Sweep(count, ledger.charged()) if count > 1 else None
        for copy, result in own:
            if copy.exists() and result.versions.get("privarena") == version("privarena"):
                store.restate(out / "store" / str(result.release), copy, added, sweep)
