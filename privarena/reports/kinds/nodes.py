"""What a report says of a classifier of one graph's nodes."""

from collections import defaultdict
from statistics import fmean

from privacy.accounting.ledger import BY_EDGE, EDGE_UNITS, NODE
from privarena.reports.kinds import OfRelease, number
from privarena.reports.rows import Row


class Nodes(OfRelease):
    subject = "Node classification"
    terms = (
        (
            "Accuracy, no edges",
            "That of a model of the features alone, which is the floor. Under node privacy, it has the same ε.",
        ),
        ("ε for", "What counts as one record in a graph: an edge, or a node with its features, label and edges."),
    )

    def cells(self, row: Row) -> dict[str, str]:
        floor = number(row.result.utility.get("no_edges_accuracy"), ".1%")
        return {"accuracy, no edges": floor, "ε for": row.unit or "–"}

    def notes(self, row: Row) -> list[str]:
        found, privacy = [], row.result.privacy or {}
        if row.unit == NODE:
            found.append(
                f"The nodes' predictions are no part of the release: store/{row.result.release}/predictions.csv."
            )
        elif row.unit == EDGE_UNITS[BY_EDGE]:
            found.append(
                "Accuracies are of the test nodes. Training nodes that only send their labels are predicted from "
                "their features alone, and have uses_edges=false in predictions.csv."
            )
        if privacy.get("delta", 0) * privacy.get("records", 0) >= 1:
            found.append(
                f"Warning: δ = {privacy['delta']:g} is not below one over the number of {row.unit}s, so it lets whole "
                f"{row.unit}s leak. Set delta below one over a public bound on that number."
            )
        return found

    def closing_notes(self, rows: list[Row]) -> list[str]:
        gains: dict[tuple[str, str], dict[str | None, float]] = defaultdict(dict)
        for row in rows:
            if "no_edges_accuracy" in (own := row.result.utility) and row.result.config["defense"].get("hops", 1):
                gains[row.result.name("data"), row.option][row.result.release] = (
                    own["accuracy"] - own["no_edges_accuracy"]
                )
        found = [
            f"On {data}, {option} does no better than the model with no edges, which reveals none."
            for (data, option), own in gains.items()
            if fmean(own.values()) <= 0
        ]
        if len({row.unit for row in rows} - {None}) > 1:
            found.append("These ε have different units, and can't be compared. A node's protects far more.")
        return found


KIND = Nodes()
