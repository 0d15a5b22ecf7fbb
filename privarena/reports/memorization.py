"""What a report says about a language model's memory. It shows text only where the attack was asked to keep it."""

from privarena.reports.rows import Row

_NO_GUARANTEE = (
    "Unlearning carries no guarantee. Sequences that it wasn't told of may still be extracted (untold), and the "
    "others may stand out by their loss (AUC loss) or come back after a little training (relearned)."
)


def notes(row: Row) -> list[str]:
    return [_NO_GUARANTEE] if "unlearning_seconds" in row.result.utility else []


def findings(rows: list[Row]) -> list[str]:
    found = []
    for row in (row for row in rows if row.memory):
        memory, utility = row.memory, row.result.utility
        sentence = (
            "{}: {:.0%} ({:.0%}–{:.0%}) of ".format(row.title, memory["extracted"], *memory["extracted_interval"])
            + f"{memory['targets']:,} targets are extracted from {memory['prefix']} tokens, against "
            f"{memory['control']:.0%} of {memory['controls']:,} controls."
        )
        if "unlearning_seconds" in utility:
            sentence += " Unlearning took {unlearning_seconds:.0f} s, and training {training_seconds:.0f} s.".format(
                **utility
            )
        found.append(sentence)
    return found


def tables(rows: list[Row]) -> list[tuple[str, list[dict[str, str]]]]:
    return [
        (f"Extracted texts: {row.title}", [{"given": given, "written": written} for given, written in texts])
        for row in rows
        if (texts := row.memory.get("texts"))
    ]
