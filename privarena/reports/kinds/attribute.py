"""What a report says of attribute inference on texts. It shows figures, and no text or guess."""

from typing import Any

from privarena.reports.kinds import Detail, Kind, number
from privarena.reports.rows import Row


class Attribute(Kind):
    alarms = ("below floor",)
    terms = (
        (
            "Baseline, original and protected",
            "How often the best constant guess is right (the floor of the verdicts), and the adversary's first guess "
            "on each form of the texts. Success is its lead over the baseline, as a share of the most that is "
            "possible. Brackets hold 95% intervals over authors. An unanswered question never counts as privacy: it "
            "widens the figure to a range, and the verdict takes the worse end.",
        ),
        (
            "Margin removed",
            "How much of the adversary's lead over the baseline is gone. “Near floor” is within 15 points of it at "
            "95%, “reduced” is any other clear drop, and “inconclusive” is too few authors or answers to tell.",
        ),
    )

    def success(self, row: Row) -> float:
        baseline = row.metrics["floor"]["top1"]
        return float(max(0, row.metrics["protected"]["top1_range"][1] - baseline) / max(1 - baseline, 1e-9))

    def verdict(self, row: Row) -> str:
        return str(row.metrics["verdict"])

    def wins_undefended(self, row: Row) -> bool:
        """Every run has the original texts to compare."""
        return row.metrics.get("margin_removed") is not None

    def cells(self, row: Row) -> dict[str, str]:
        return {
            "baseline": number(row.metrics["floor"]["top1"], ".0%"),
            "original": _accuracy(row.metrics["original"]),
            "protected": _accuracy(row.metrics["protected"]),
            "margin removed": number(row.metrics.get("margin_removed"), "z.0%"),
        }

    def notes(self, row: Row) -> list[str]:
        notes, metrics = [], row.metrics
        if metrics["same_model"]:
            notes.append(
                f"{row.label} used the same model as the final adversary, so it may have fooled only itself. "
                "Confirm it with another, as attack.model.id."
            )
        if metrics["is_small"]:
            notes.append(
                f"{metrics['adversary']} is read by its probabilities: what it finds is a lower bound on what leaks."
            )
        if row.verdict == "inconclusive":
            notes.append(
                "Inconclusive is not private: too few authors or answers set the adversary apart from the baseline."
            )
        for side in ("original", "protected"):
            if failures := [
                f"{n} {status.replace('_', ' ')}" for status, n in metrics[side]["statuses"].items() if status != "ok"
            ]:
                notes.append(f"{row.label}: questions on the {side} texts went unanswered ({', '.join(failures)}).")
        if unjudged := row.result.utility.get("unjudged"):
            notes.append(f"{row.label}: the judge gave no usable score for {unjudged} of the texts.")
        below = [name for name, one in metrics["attributes"].items() if one["verdict"] == "below floor"]
        return notes + [
            f"{row.label}: guesses of {name} are wrong so often that their opposite reveals it." for name in below
        ]

    def findings(self, rows: list[Row], section: list[Row]) -> list[str]:
        return [
            f"{row.label}: {row.metrics['adversary']} is right about {_accuracy(row.metrics['protected'])} of "
            f"{row.metrics['questions']:,} questions, against {_accuracy(row.metrics['original'])} on the originals "
            f"and a majority baseline of {row.metrics['floor']['top1']:.0%}."
            for row in rows
        ]

    def details(self, rows: list[Row]) -> list[Detail]:
        return [
            Detail(f"By attribute: {row.label}", [*map(_line, parts, parts.values())], is_open=row is rows[0])
            for row in rows
            for parts in [row.metrics["attributes"] | {"all": row.metrics}]
        ]


def _accuracy(side: dict[str, Any], key: str = "top1") -> str:
    """With unanswered questions it is a range, from all of them wrong to all right."""
    return " to ".join(dict.fromkeys(f"{end:.0%}" for end in side[f"{key}_range"]))


def _line(name: str, metrics: dict[str, Any]) -> dict[str, str]:
    line = {"attribute": name, "questions": str(metrics["questions"])}
    for key, words in (("top1", "top-1"), ("top3", "top-3")):
        line[f"baseline {words}"] = f"{metrics['floor'][key]:.0%}"
        for side in ("original", "protected"):
            ends = metrics[side][f"{key}_interval"]
            line[f"{side} {words}"] = _accuracy(metrics[side], key) + (
                f" ({100 * ends[0]:.0f}–{100 * ends[1]:.0f})" if ends else ""
            )
    return line | {"verdict": metrics["verdict"]}


KIND = Attribute()
