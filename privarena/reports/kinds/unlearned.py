"""What a report says of unlearning."""

from privarena.reports.kinds import OfRelease
from privarena.reports.rows import Row


class Unlearned(OfRelease):
    def closing_notes(self, rows: list[Row]) -> list[str]:
        return [
            "Unlearning carries no guarantee. Sequences outside its forget set may still be extracted (held out), and "
            "the others may stand out by their loss (AUC loss) or come back after a little training (relearned)."
        ]

    def findings(self, rows: list[Row], section: list[Row]) -> list[str]:
        sentence = "{title}: Unlearning took {unlearning_seconds:.0f} s, and training {training_seconds:.0f} s."
        return [sentence.format(**row.result.utility, title=row.title) for row in rows]


KIND = Unlearned()
