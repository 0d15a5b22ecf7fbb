"""What a report says of attacks on a graph's edges."""

from privarena.reports.kinds import Kind, number
from privarena.reports.rows import Row

_CLEAR_WIN = 0.1


class Links(Kind):
    terms = (
        (
            "AUC on links",
            "How often the attack ranks an edge above an unlinked pair. Similar nodes tend to be linked, so it beats "
            "0.5 even against a model with no edges. Its success is how far it gets from that floor towards 1.",
        ),
    )

    def success(self, row: Row) -> float:
        floor = max(0.5, row.metrics["no_edges"]["auc"])
        return max(0.0, row.metrics["auc"] - floor) / (1 - floor) if floor < 1 else 0.0

    def verdict(self, row: Row) -> str:
        if self.success(row) <= _CLEAR_WIN:
            return "near chance"
        is_clear = row.metrics["auc_interval"][0] > max(0.5, row.metrics["no_edges"]["auc_interval"][1])
        return "attack wins" if is_clear else "inconclusive"

    def is_bounded(self, row: Row) -> bool:
        return False  # ε limits what the release adds to the features' evidence, and not that evidence

    def leak(self, row: Row) -> str:
        own, floor = row.metrics["auc"], row.metrics["no_edges"]["auc"]
        return f"reaches an AUC of {own:.2f} on links, where a model with no edges gives {floor:.2f}"

    def cells(self, row: Row) -> dict[str, str]:
        return {"AUC on links": number(row.metrics["auc"]), "AUC, no edges": number(row.metrics["no_edges"]["auc"])}

    def closing_notes(self, rows: list[Row]) -> list[str]:
        private = [row for row in rows if row.epsilon]
        notes = {
            "link_stealing": "Link stealing gains from any model that classifies better, as linked nodes tend to share "
            "a class. So a win doesn't refute ε. For that, use attack=canary_edges with defense=edge_dp.",
            "linkteller": "LinkTeller finds nothing wherever sums are cached, whatever their noise. It shows only that "
            "predictions don't read the true graph.",
        }
        return [note for name, note in notes.items() if any(row.result.name("attack") == name for row in private)]


KIND = Links()
