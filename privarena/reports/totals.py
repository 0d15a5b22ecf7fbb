"""What a sweep's releases cost together."""

import math
from collections import defaultdict
from pathlib import Path

from privacy.accounting import accountant
from privacy.accounting.ledger import GRAPH_UNITS, Ledger
from privacy.accounting.ledger_store import Store
from privacy.accounting.rounding import round_up, shown
from privacy.files import read_json
from privarena.reports.rows import data_title
from privarena.results import Result


def totals(results: list[Result], out: Path) -> list[str]:
    """A sentence for the private releases of each data set and unit, and one for randomized tuning."""
    groups: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.privacy:
            groups[result.name("data")][Ledger.from_dict(result.privacy["ledger"]).neighbours or ""].append(result)
    found = []
    for by_neighbours in groups.values():
        name = " and ".join(sorted({data_title(one) for own in by_neighbours.values() for one in own}))
        for neighbours, own in by_neighbours.items():
            if neighbours in GRAPH_UNITS:
                found.append(_total(f"{name} that protect{'s' * (_count(own) == 1)} {GRAPH_UNITS[neighbours]}s", own))
            else:
                found.append(_total(f"{name} with {neighbours} neighbours" if len(by_neighbours) > 1 else name, own))
        if len(by_neighbours) > 1:
            found.append(f"The releases of {name} protect different units. No ε covers all, or a pick among them.")
    if (out / "tuning.json").exists() and (path := out / "release" / "privacy.json").exists():
        best = read_json(path)
        found.append(
            f"Their number was random, so publishing only the best, which is in {out.name}/release, costs ε = "
            f"{shown(best['epsilon'])} at δ = {best['delta']:g}, tuning included. It doesn't protect held-out records."
            " That figure is fixed before the draw, so it is the higher if few runs come up. Publish nothing else."
        )
    return (
        [*found, "No ε covers the attack scores, the accuracies, or the runs that were undefended or failed."]
        if found
        else []
    )


def _count(results: list[Result]) -> int:
    return len({result.release for result in results})


def _total(name: str, results: list[Result]) -> str:
    claims = [result.privacy or {} for result in results]
    ledger, delta = Ledger(), min(claim["delta"] for claim in claims)
    for claim in claims:
        ledger.merge(Ledger.from_dict(claim["ledger"]))
    if any(result.refuted for result in results):
        return f"The releases of {name} have no guarantee together, since an audit refuted one."
    if (epsilon := accountant.epsilon(ledger.charged(), delta).epsilon) == math.inf:
        return f"The releases of {name} have no ε together at δ = {delta:g}: their thresholds use it up."
    subject = f"the private release on {name}"
    if (count := _count(results)) > 1:
        subject = f"all {count} private releases on {name}, or picking among them,"
    return f"Publishing {subject} costs ε = {shown(round_up(epsilon))} at δ = {delta:g}."


def ledger_total(path: Path, delta: float) -> str:
    contents = Store(path).read()
    delta = contents.budget["delta"] if contents.budget else delta
    spent = accountant.spent(contents.ledger, delta)
    budget = f"of a budget of {contents.budget['epsilon']:g}" if contents.budget else "with no budget"
    return f"Ledger: {path} now holds ε = {shown(round_up(spent))} at δ = {delta:g}, {budget}."
