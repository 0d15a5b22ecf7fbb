"""The confidential page that says how much a synthetic table is like its real one."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from generative import TableSchema
from privacy.files import write_text
from privarena.api import Section
from privarena.auditing.fidelity import likeness_in_halves
from privarena.reports.pages import render

_WORST, _FAR, _SHIFT = 3, 0.1, 0.15  # columns that are always named; total variation beyond chance; and a mean's error
_REMEDY = "Stating their values or bounds in a schema helps, and so do fewer columns, more rows and a higher ε."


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
        (overall, by_column, *pairs), path, notes = found.sections, folder / "fidelity.html", self._notes
        sizes, shifted = self._sizes()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        sections = [one for one in (overall, by_column, sizes, *pairs) if one.rows]
        write_text(path, render("fidelity", sections=sections, notes=notes))
        changed = {"none": [], "balance": [self.schema.group]}.get(
            self.fairness, [self.schema.group, self.schema.label]
        )
        distances = [(name, *own) for name, own in found.by_column.items() if name not in changed]
        worst = ", ".join(f"{name} {synthetic:.3f}" for name, synthetic, _ in distances[:_WORST])
        far = [name for name, synthetic, holdout in distances if synthetic > holdout + _FAR]
        lines = [
            f"The worst columns, by total variation from the real rows (0 is alike): {worst}.",
            *[f"Visibly wrong: {', '.join(far)}. {_REMEDY}"] * bool(far),
            *[f"Means that are far off, as from a tail that was cut: {'; '.join(shifted)}."] * bool(shifted),
            *(f"The {row['test']}: {row['synthetic']} (real rows give {row['real']})." for row in overall.rows),
            *notes,
            f"These figures have no noise, so keep them and their page to yourself: {path}",
        ]
        return "\n".join(["Fidelity, with half of the real rows as the holdout", *(f"  {line}" for line in lines)])

    def _sizes(self) -> tuple[Section, list[str]]:
        """Total variation hardly sees a lost tail, which can halve a total. Also gives the means that are far off."""
        rows, shifted = [], []
        for name in self.real.select_dtypes("number"):
            real, made = (one[name].dropna().astype(float) for one in (self.real, self.synthetic))
            for title, own in (("real", real), ("synthetic", made)) if len(real) and len(made) else ():
                figures = {"mean": own.mean(), "least": own.min(), "median": own.median(), "most": own.max()}
                rows.append({"column": name, "table": title} | {key: f"{one:,.6g}" for key, one in figures.items()})
            if abs(made.mean() - real.mean()) > max(_SHIFT * real.abs().mean(), 3 * real.sem()):
                shifted.append(f"{name} {made.mean():,.4g} against {real.mean():,.4g}")
        return Section("The size of the numbers", "A tail that few rows are in is cut off.", rows), shifted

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
