"""What a report says of audits."""

import math

from privarena.reports.kinds import Kind
from privarena.reports.rows import Row


class Audit(Kind):
    terms = (
        (
            "Audit",
            "The least privacy loss that explains the attack's guesses, beside the most that is claimed: ε for a "
            "one-run audit, and one step's μ for canary gradients. Its success is the advantage that this proves.",
        ),
    )

    def success(self, row: Row) -> float:
        return math.erf(row.metrics["audit"]["mu"] / 8**0.5)  # the advantage at that μ

    def verdict(self, row: Row) -> str:
        if row.result.privacy:
            return "REFUTED" if row.result.refuted else "consistent"
        return "attack wins" if row.metrics["audit"]["mu"] > 0.2 else "near chance"

    def cells(self, row: Row) -> dict[str, str]:
        """The measured lower bound, and the claim."""
        audit = row.metrics["audit"]
        key, symbol = ("mu", "a step's μ") if audit["kind"] == "canary" else ("epsilon", "ε")
        claimed = audit[f"claimed_{key}"]
        return {"audit": f"{symbol} ≥ {audit[key]:g}" + ("" if claimed is None else f", claim {claimed:g}")}

    def findings(self, rows: list[Row], section: list[Row]) -> list[str]:
        audited = [row for row in rows if row.epsilon]
        refuted = sum(row.result.refuted for row in audited)
        return [f"Audits refuted {refuted or 'none'} of the {len(audited)} claims that they tested."] * bool(audited)


KIND = Audit()
