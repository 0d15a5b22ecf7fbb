"""The confidential page that says how much a synthetic table is like its real one."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from generative import TableSchema
from privacy.files import write_text
from privarena.auditing.fidelity import likeness_in_halves
from privarena.reports.pages import render

_WORST = 3


@dataclass(frozen=True, repr=False)
class Comparison:
    real: pd.DataFrame
    synthetic: pd.DataFrame
    schema: TableSchema
    fairness: str
    by_person: bool

    def publish(self, folder: Path) -> str:
        """Writes the page, and returns its summary for the terminal."""
        if not (found := likeness_in_halves(self.real, self.synthetic, self.schema.label)):
            return "There are too few rows, or no columns of numbers, dates or categories, to measure fidelity."
        (utility, sections), path, notes = found, folder / "fidelity.html", self._notes
        folder.mkdir(0o700, parents=True, exist_ok=True)
        write_text(path, render("fidelity", sections=sections, notes=notes))
        changed = {"none": [], "balance": [self.schema.group]}.get(
            self.fairness, [self.schema.group, self.schema.label]
        )
        worst = [f"{name} {one:.3f}" for name, one in utility["distance_by_column"].items() if name not in changed]
        lines = [
            f"The worst columns, by total variation from the real rows (0 is alike): {', '.join(worst[:_WORST])}.",
            *(f"{row['test']}: {row['synthetic']} (real rows give {row['real']})." for row in sections[0].rows),
            *notes,
            f"These figures have no noise, so keep them and their page to yourself: {path}",
        ]
        return "\n".join(["Fidelity, with half of the real rows as the holdout", *(f"  {line}" for line in lines)])

    @property
    def _notes(self) -> list[str]:
        groups = f"the groups of {self.schema.group}" if self.schema.group else "the groups"
        label = f", and gave each the same shares of {self.schema.label}" * (self.fairness == "decouple")
        return [
            f"fairness={self.fairness} evened out {groups} on purpose{label}, which also moves the columns that differ "
            "between them. fairness=none keeps the real shares."
        ] * (self.fairness != "none") + [
            "Each person counts once in the synthetic table, however many real rows they have."
        ] * self.by_person
