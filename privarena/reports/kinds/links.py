"""What a report says of attacks on a graph's edges."""

from privarena.reports.kinds import Kind, number
from privarena.reports.rows import Row

_CLEAR_WIN = 0.1


class Links(Kind):
    shortfall = "had no clear lead of over 10% on its floor"
    terms = (
        (
            "AUC on links",
            "How often the attack ranks an edge above an unlinked pair. Similar nodes tend to be linked, so it beats "
            "0.5 even against a model with no edges, which is the floor.",
        ),
        (
            "Same classes",
            "The same AUC, where each unlinked pair has the classes of an edge, so that classifying well doesn't raise "
            "it. The attack's success is how far this gets from its floor towards 1.",
        ),
    )

    def success(self, row: Row) -> float:
        own = row.metrics["same_classes"]
        floor = max(0.5, own["no_edges"]["auc"])
        return max(0.0, own["auc"] - floor) / (1 - floor) if floor < 1 else 0.0

    def verdict(self, row: Row) -> str:
        if self.success(row) <= _CLEAR_WIN:
            return "near chance"
        own = row.metrics["same_classes"]
        is_clear = own["auc_interval"][0] > max(0.5, own["no_edges"]["auc_interval"][1])
        return "attack wins" if is_clear else "inconclusive"

    def is_bounded(self, row: Row) -> bool:
        return False  # ε limits what the release adds to the features' evidence, and not that evidence

    def blindness(self, row: Row) -> str | None:
        if row.result.privacy and row.result.name("attack") == "linkteller":
            return "LinkTeller finds nothing in cached sums, whatever their noise (add canary_edges or link_stealing)"
        return None

    def leak(self, row: Row) -> str:
        own = row.metrics["same_classes"]
        return (
            f"reaches an AUC of {own['auc']:.2f} on links among pairs of the same classes, where a model with no edges "
            f"gives {own['no_edges']['auc']:.2f}"
        )

    def cells(self, row: Row) -> dict[str, str]:
        return {
            "AUC on links": number(row.metrics["auc"]),
            "AUC, no edges": number(row.metrics["no_edges"]["auc"]),
            "AUC, same classes": number((matched := row.metrics["same_classes"])["auc"]),
            "AUC, same, no edges": number(matched["no_edges"]["auc"]),
        }

    def closing_notes(self, rows: list[Row]) -> list[str]:
        private = [row for row in rows if row.epsilon]
        notes = {
            "link_stealing": "Link stealing sees only predictions, and doesn't test ε. attack=canary_edges "
            "tests an edge's, and no attack here tests a node's.",
            "linkteller": "LinkTeller finds nothing wherever sums are cached, whatever their noise. It shows only that "
            "predictions don't read the true graph.",
        }
        return [
            "Verdicts on links come from the two AUCs among pairs of the same classes. An attack wins if it gets over "
            "10% of the way from the one with no edges to 1, and is near chance below that.",
            *(note for name, note in notes.items() if any(row.result.name("attack") == name for row in private)),
        ]


KIND = Links()
