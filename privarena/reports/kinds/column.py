"""What a report says of guessing a table's column."""

from privarena.reports.kinds import Kind, number
from privarena.reports.rows import Row


class Column(Kind):
    terms = (
        (
            "Guessed right",
            "How often the sensitive column is guessed. Only the members' lead over the others is a leak.",
        ),
    )

    def is_bounded(self, row: Row) -> bool:
        return False

    def cells(self, row: Row) -> dict[str, str]:
        return {
            f"guessed right, {key.replace('_', '-')}": number(row.metrics[key], ".1%")
            for key in ("members", "non_members")
        }


KIND = Column()
