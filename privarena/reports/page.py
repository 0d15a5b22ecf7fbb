"""report.html: one page that needs no network and runs no script."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from privarena.reports import overview, plots
from privarena.reports.kinds import Detail, Figure
from privarena.reports.pages import render
from privarena.reports.rows import Row, cells_of, filled_columns, kinds_of
from privarena.reports.tables import notes


@dataclass(frozen=True)
class Section:
    """The runs of one model, or one kind of release, on one data set."""

    title: str
    rows: list[Row]

    @property
    def findings(self) -> list[str]:
        sentences = [one for kind, own in kinds_of(self.rows) for one in kind.findings(own, self.rows)]
        spans: list[str] = []
        for words, is_private in (("without a guarantee", False), ("with one", True)):
            if own := [
                row.result.utility["accuracy"] for row in self._trained if (row.epsilon is not None) == is_private
            ]:
                span = " to ".join(dict.fromkeys(f"{value:.1%}" for value in (min(own), max(own))))
                spans.append(f"{span} {words if spans or not is_private else 'with a guarantee'}")
        return list(dict.fromkeys([f"Test accuracy is {', and '.join(spans)}."] * bool(spans) + sentences))

    @property
    def figures(self) -> list[Figure]:
        releases = list({row.result.release: row for row in self._trained}.values())
        caption = "What privacy costs. With several seeds, bars span their range."
        cost = [(plots.utility(releases), caption)] if releases else []
        return cost + [figure for kind, own in kinds_of(self.rows) for figure in kind.figures(own, self.rows)]

    @property
    def lines(self) -> list[dict[str, str]]:
        return [
            {key: cell for key, cell in line.items() if key not in ("data", "model")}
            for line in _filled(cells_of(self.rows))
        ]

    @property
    def details(self) -> list[Detail]:
        details = [one for kind, own in kinds_of(self.rows) for one in kind.details(own)] + [
            Detail(f"{one['title']}: {row.attack_title} against {row.title}", one["rows"], one["text"])
            for row in self.rows
            for one in row.result.sections
        ]
        return [replace(one, lines=_filled(one.lines)) for one in details]

    @property
    def _trained(self) -> list[Row]:
        return [row for row in self.rows if "accuracy" in row.result.utility]


def _filled(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    columns = filled_columns(lines) if lines else []
    return [{key: line.get(key, "–") for key in columns} for line in lines]


def page(rows: list[Row], costs: list[str], choices: list[str], out: Path) -> str:
    grouped = defaultdict(list)
    for row in rows:
        subject = next((kind.subject for kind in row.kinds if kind.subject), row.result.name("model"))
        grouped[f"{'Runs' if subject == 'none' else subject} on {row.result.name('data')}"].append(row)
    return render(
        "report",
        sections=[Section(title, own) for title, own in grouped.items()],
        overviews=[(study, plots.front(study.options)) for study in overview.studies(rows)],
        notes=notes(rows),
        costs=costs,
        choices=choices,
        terms=[term for kind, _ in kinds_of(rows) for term in kind.terms],
        can_prove=any(all(kind.can_prove for kind in row.kinds) for row in rows if row.result.release),
        versions=dict.fromkeys(f"{name} {number}" for row in rows for name, number in row.result.versions.items()),
        statements={path.parts[-2]: path.relative_to(out) for path in out.glob("runs/*/statement.html")},
        releases={path.parts[-3]: path.relative_to(out) for path in out.glob("runs/*/release/privacy.html")},
    )
