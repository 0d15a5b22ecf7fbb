"""What a report says about anonymized texts. It shows figures, and no text or guess."""

from typing import Any

from privarena.reports.rows import Row, accuracy

_COSTS = {
    "rouge1": "ROUGE-1",
    "rougeL": "ROUGE-L",
    "bleu": "BLEU",
    "similarity": "embedding similarity",
    "readability": "readability",
    "meaning": "meaning",
    "invented": "share with inventions",
    "combined": "combined",
}


def notes(row: Row) -> list[str]:
    found, inferred = [], row.inferred
    if inferred["same_model"]:
        found.append(
            f"{row.label} used the same model as the final adversary, so it may have fooled only itself. "
            "Confirm it with another, as attack.model.id."
        )
    if inferred["is_small"]:
        found.append(
            f"{inferred['adversary']} is read by its probabilities: what it finds is a lower bound on what leaks."
        )
    if row.verdict == "inconclusive":
        found.append(
            "Inconclusive is not private: there are too few authors or answers to tell the adversary from the floor."
        )
    for side in ("original", "protected"):
        if failures := [
            f"{n} {status.replace('_', ' ')}" for status, n in inferred[side]["statuses"].items() if status != "ok"
        ]:
            found.append(f"{row.label}: questions on the {side} texts went unanswered ({', '.join(failures)}).")
    if unjudged := row.result.utility.get("unjudged"):
        found.append(f"{row.label}: the judge gave no usable score for {unjudged} of the texts.")
    below = [name for name, one in inferred["attributes"].items() if one["verdict"] == "below floor"]
    return found + [
        f"{row.label}: guesses of {name} are wrong so often that their opposite reveals it." for name in below
    ]


def findings(rows: list[Row]) -> list[str]:
    return [
        f"{row.label}: {row.inferred['adversary']} is right about {accuracy(row.inferred['protected'])} of "
        f"{row.inferred['questions']:,} questions, against {accuracy(row.inferred['original'])} on the originals and "
        f"a floor of {row.inferred['floor']['top1']:.0%}."
        for row in rows
        if row.inferred
    ]


def tables(rows: list[Row]) -> list[tuple[str, list[dict[str, str]]]]:
    costs = [
        {"defense": row.label}
        | {name: f"{own[key]:.2f}" if key in own else "–" for key, name in _COSTS.items()}
        | {"authors withheld": str(own["withheld"])}
        for row in rows
        if "withheld" in (own := row.result.utility)
    ]
    found = [("What the edits cost", costs)] if costs else []
    for row in (row for row in rows if row.inferred):
        parts = [*row.inferred["attributes"].items(), ("all", row.inferred)]
        found.append((f"By attribute: {row.label}", [_line(name, one) for name, one in parts]))
    return found


def _line(name: str, found: dict[str, Any]) -> dict[str, str]:
    line = {"attribute": name, "questions": str(found["questions"])}
    for key, words in (("top1", "top-1"), ("top3", "top-3")):
        line[f"floor {words}"] = f"{found['floor'][key]:.0%}"
        for side in ("original", "protected"):
            ends = found[side][f"{key}_interval"]
            line[f"{side} {words}"] = accuracy(found[side], key) + (
                f" ({100 * ends[0]:.0f}–{100 * ends[1]:.0f})" if ends else ""
            )
    return line | {"verdict": found["verdict"]}
