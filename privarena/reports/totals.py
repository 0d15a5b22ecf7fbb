"""What a sweep's releases cost together."""

import math
from collections import defaultdict
from pathlib import Path

from privacy.accounting import accountant
from privacy.accounting.ledger import Ledger
from privacy.accounting.ledger_store import Store
from privacy.accounting.rounding import round_up, shown
from privacy.files import read_json
from privarena.results import Result


def totals(results: list[Result], out: Path) -> list[str]:
    """A sentence for each data set with private releases, and one for randomized tuning."""
    claims = defaultdict(list)
    for result in results:
        if result.privacy:
            claims[result.name("data")].append((result.privacy, result.refuted))
    found = []
    for name, own in claims.items():
        ledger, delta = Ledger(), min(privacy["delta"] for privacy, _ in own)
        parts = [Ledger.from_dict(privacy["ledger"]) for privacy, _ in own]
        if len({part.neighbours for part in parts}) > 1:
            found.append(f"The releases of {name} protect different units, such as edges and nodes. No ε covers all.")
            continue
        for part in parts:
            ledger.merge(part)
        if any(refuted for _, refuted in own):
            found.append(f"The releases of {name} have no guarantee together, since an audit refuted one.")
            continue
        if accountant.epsilon(ledger.charged(), delta).epsilon == math.inf:
            found.append(f"The releases of {name} have no ε together at δ = {delta:g}: their thresholds use it up.")
            continue
        epsilon, count = (
            round_up(accountant.epsilon(ledger.charged(), delta).epsilon),
            len({result.release for result in results if result.privacy and result.name("data") == name}),
        )
        subject = (
            f"all {count} private releases on {name}, or picking among them,"
            if count > 1
            else f"the private release on {name}"
        )
        found.append(f"Publishing {subject} costs ε = {shown(epsilon)} at δ = {delta:g}.")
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


def ledger_total(path: Path, delta: float) -> str:
    contents = Store(path).read()
    delta = contents.budget["delta"] if contents.budget else delta
    spent = accountant.spent(contents.ledger, delta)
    budget = f"of a budget of {contents.budget['epsilon']:g}" if contents.budget else "with no budget"
    return f"Ledger: {path} now holds ε = {shown(round_up(spent))} at δ = {delta:g}, {budget}."
