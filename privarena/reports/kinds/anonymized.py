"""What a report says of anonymized texts."""

from privarena.reports.kinds import Detail, OfRelease, number
from privarena.reports.rows import Row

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


class Anonymized(OfRelease):
    subject, can_prove = "Anonymizers", False
    terms = (("ROUGE-1", "How many of the words are kept, where 1 is all. Anonymized text carries no guarantee."),)

    def cells(self, row: Row) -> dict[str, str]:
        return {"ROUGE-1": number(row.result.utility.get("rouge1"), ".2f")}

    def details(self, rows: list[Row]) -> list[Detail]:
        lines = [
            {"defense": row.label}
            | {name: number(row.result.utility.get(key), ".2f") for key, name in _COSTS.items()}
            | {"authors withheld": row.result.utility["withheld"]}
            for row in rows
        ]
        return [Detail("What the edits cost", lines, is_open=True)]


KIND = Anonymized()
