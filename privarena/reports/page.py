"""report.html: one page that needs no network and runs no script."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from privarena.reports import overview, plots
from privarena.reports.answer import Answer, answers_for
from privarena.reports.kinds import Detail, Figure
from privarena.reports.pages import render
from privarena.reports.rows import Row, cells_of, data_title, filled_columns, kinds_of
from privarena.reports.tables import notes
from privarena.reports.utility import Measure

_MOST_OPTIONS = 20


@dataclass(frozen=True)
class Section:
    """The runs of one model, or one kind of release, on one data set."""

    title: str
    rows: list[Row]
    study: overview.Study

    @property
    def findings(self) -> list[str]:
        sentences = [one for kind, own in kinds_of(self.rows) for one in kind.findings(own, self.rows)]
        spans, measure = list[str](), self.study.measure
        for words, is_private in (("without a guarantee", False), ("with one", True)):
            if own := [
                row.result.utility[measure.key] for row in self._trained if (row.epsilon is not None) == is_private
            ]:
                span = " to ".join(dict.fromkeys(measure.shown([value]) for value in (min(own), max(own))))
                spans.append(f"{span} {words if spans or not is_private else 'with a guarantee'}")
        return list(dict.fromkeys([f"Test {measure.title} is {', and '.join(spans)}."] * bool(spans) + sentences))

    @property
    def figures(self) -> list[Figure]:
        releases = list({row.result.release: row for row in self._trained}.values())
        caption = "What privacy costs. With several seeds, bars span their range."
        cost = [(plots.utility(releases, self.study), caption)] if releases else []
        return cost + [figure for kind, own in kinds_of(self.rows) for figure in kind.figures(own, self.rows)]

    @property
    def lines(self) -> list[dict[str, str]]:
        return [
            {key: cell for key, cell in line.items() if key not in ("data", "model")}
            for line in _filled(cells_of(self.rows))
        ]

    @cached_property
    def details(self) -> list[Detail]:
        details = [one for kind, own in kinds_of(self.rows) for one in kind.details(own)] + [
            Detail(one["title"], one["rows"], one["text"], is_open=True)
            if row.kind.answer(row)
            else Detail(f"{one['title']}: {row.attack_title} against {row.title}", one["rows"], one["text"])
            for row in self.rows
            for one in row.result.sections
        ]
        return [replace(one, lines=_filled(one.lines)) for one in (*self._utility_by_part(), *details)]

    def _utility_by_part(self) -> list[Detail]:
        """For each option, of its first run."""
        found, rows = [], {row.option: row for row in self._trained[::-1]}
        for part in ("class", "group"):
            lines: dict[tuple[str, str], dict[str, str]] = {}
            for option, row in list(rows.items())[::-1][:_MOST_OPTIONS]:
                for key, own in row.result.utility.items():
                    for name, value in own.items() if key.endswith(f"_by_{part}") and isinstance(own, dict) else ():
                        line = lines.setdefault((option, name), {"defense": option, part: name})
                        line[Measure(key.removesuffix(f"_by_{part}")).title] = f"{value:.3f}"
            if lines:
                keys = dict.fromkeys((key for line in lines.values() for key in line), "–")
                found.append(Detail(f"Utility by {part}", [keys | line for line in lines.values()]))
        return found

    @property
    def _trained(self) -> list[Row]:
        return [
            row
            for row in self.rows
            if not _stands_alone(self.study) and self.study.measure.key in row.result.utility.keys() - {"rouge1"}
        ]


def _stands_alone(study: overview.Study) -> bool:
    return all(row.result.status == "ok" and row.kind.answer(row) for one in study.options for row in one.rows)


def _filled(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    columns = filled_columns(lines) if lines else []
    return [{key: line.get(key, "–") for key in columns} for line in lines]


def page(
    rows: list[Row],
    costs: list[str],
    choices: list[str],
    out: Path,
    answers: list[Answer] | None = None,
    by: str | None = None,
) -> str:
    studies = overview.studies(rows, by)
    study_of = {id(row): study for study in studies for option in study.options for row in option.rows}
    grouped = defaultdict(list)
    for row in rows:
        subject = next((kind.subject for kind in row.kinds if kind.subject), row.result.name("model"))
        grouped[f"{'Runs' if subject == 'none' else subject} on {data_title(row.result)}"].append(row)
    return render(
        "report",
        sections=[Section(title, own, study_of[id(own[0])]) for title, own in grouped.items()],
        overviews=[(study, plots.front(study.options)) for study in studies if not _stands_alone(study)],
        answers=answers or answers_for(studies, None),
        notes=notes(rows),
        costs=costs,
        choices=choices,
        terms=[term for kind, _ in kinds_of(rows) for term in kind.terms],
        is_audit=all(map(_stands_alone, studies)),
        can_prove=any(all(kind.can_prove for kind in row.kinds) for row in rows if row.result.release),
        versions=dict.fromkeys(f"{name} {number}" for row in rows for name, number in row.result.versions.items()),
        statements={path.parts[-2]: path.relative_to(out) for path in out.glob("runs/*/statement.html")},
        releases={path.parts[-3]: path.relative_to(out) for path in out.glob("runs/*/release/privacy.html")},
    )
