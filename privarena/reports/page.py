"""report.html: one page that needs no network and runs no script."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from privarena.pages import render
from privarena.reports import leaks, memorization, overview, plots, synthetic, texts
from privarena.reports.rows import Row, filled_columns
from privarena.reports.tables import notes

_CAPTIONS = {
    "planted": "Planted records have a wrong label, so fitting one takes memorising it. Bars are 95% intervals.",
    "ordinary": "Ordinary records are harder to tell apart, since a good model also fits those it never saw.",
}
_MOST_TABLES, _MOST_CURVES = 20, 6


@dataclass(frozen=True)
class Section:
    title: str
    findings: list[str]
    figures: list[tuple[str, str]]  # SVG, and its caption
    rows: list[Row]

    @property
    def galleries(self) -> list[Row]:
        return leaks.galleries(self.rows)

    @property
    def means(self) -> list[dict[str, str]]:
        return _filled(synthetic.means(self.rows))

    @property
    def previews(self) -> list[tuple[str, dict[str, Any], str]]:
        """The first run of each family: its title, its preview, and any plot of its marginals."""
        firsts = {title: own[0].result.preview for title, own in synthetic.families(self.rows).items()}
        return [
            (title, one, plots.marginals(one["marginals"]) if "marginals" in one else "")
            for title, one in firsts.items()
        ]

    @property
    def text_tables(self) -> list[tuple[str, list[dict[str, str]]]]:
        return [(title, _filled(lines)) for title, lines in texts.tables(self.rows)]

    @property
    def extracts(self) -> list[tuple[str, list[dict[str, str]]]]:
        return memorization.tables(self.rows)

    @property
    def has_memory(self) -> bool:
        return any(row.memory for row in self.rows)

    @property
    def breakdowns(self) -> list[tuple[str, list[dict[str, str]]]]:
        """For each defense and each kind of part, the run in which an attack did best."""
        found = []
        for kind in ("class", "group"):
            rows = sorted(
                (row for row in self.rows if row.result.attack.get(f"by_{kind}")),
                key=lambda row: row.score("ordinary")["auc"],
            )
            for row in list({row.option: row for row in rows}.values())[:_MOST_TABLES]:
                lines = [
                    {
                        kind: name,
                        "members": str(one["members"]),
                        "non-members": str(one["non_members"]),
                        "AUC": "{:.3f} ({:.3f}–{:.3f})".format(one["auc"], *one["auc_interval"]),
                        **{f"TPR at {100 * float(fpr):g}%": row.tpr(fpr, one) for fpr in one["tpr_at_fpr"]},
                    }
                    for name, one in row.result.attack[f"by_{kind}"].items()
                ]
                found.append((f"By {kind}: {row.attack_title} against {row.option}", _filled(lines)))
        return found

    @property
    def columns(self) -> list[str]:
        return [key for key in filled_columns([row.cells() for row in self.rows]) if key not in ("data", "model")]


def _filled(lines: list[dict[str, str]]) -> list[dict[str, str]]:
    columns = filled_columns(lines) if lines else []
    return [{key: line[key] for key in columns} for line in lines]


def page(rows: list[Row], costs: list[str], choices: list[str], out: Path) -> str:
    grouped = defaultdict(list)
    for row in rows:
        subject = "Generators" if row.result.preview else row.result.name("model")
        grouped[f"{'Anonymizers' if subject == 'none' else subject} on {row.result.name('data')}"].append(row)
    sections = [Section(title, _findings(own), _figures(own), own) for title, own in grouped.items()]
    versions = dict.fromkeys(f"{name} {number}" for row in rows for name, number in row.result.versions.items())
    statements = {path.parts[-2]: path.relative_to(out) for path in out.glob("runs/*/statement.html")}
    context: dict[str, Any] = {
        "sections": sections,
        "notes": notes(rows),
        "versions": versions,
        "statements": statements,
        "releases": {path.parts[-3]: path.relative_to(out) for path in out.glob("runs/*/release/privacy.html")},
    }
    context["only_texts"] = all(row.result.name("model") == "none" for row in rows)
    overviews = [(study, plots.front(study.options)) for study in overview.studies(rows)]
    return render("report", **context, costs=costs, choices=choices, overviews=overviews)


def _findings(rows: list[Row]) -> list[str]:
    found, scored = leaks.findings(rows) + texts.findings(rows), [row for row in rows if row.score()]
    found += memorization.findings(rows)
    if undefended := [row for row in scored if row.epsilon is None]:
        worst = max(undefended, key=lambda row: row.score()["auc"])
        found.append(
            f"With no guarantee ({worst.label}), the {worst.result.name('attack')} attack reaches an AUC of "
            f"{worst.score()['auc']:.2f} on {worst.result.attack['records']} records, where 0.5 is chance and 1 is "
            "certainty about who was in the training set."
        )
    if private := [row for row in scored if row.bound]:
        above = sum(row.verdict == "ABOVE BOUND" for row in private)
        found.append(
            f"Against the private runs it reaches {max(row.score()['auc'] for row in private):.2f} at most. "
            + (
                f"In {above} of {len(private)} it is above the bound that ε allows: don't rely on those guarantees."
                if above
                else "In none of them is it measurably above the bound that ε allows."
            )
        )
    if audited := [row for row in rows if row.audit and row.epsilon]:
        refuted = sum(row.result.refuted for row in audited)
        found.append(f"Audits refuted {refuted or 'none'} of the {len(audited)} claims that they tested.")
    if trained := [row for row in rows if "accuracy" in row.result.utility]:
        spans: list[str] = []
        for words, is_private in (("without a guarantee", False), ("with one", True)):
            own = [row.result.utility["accuracy"] for row in trained if (row.epsilon is not None) == is_private]
            if own:
                span = " to ".join(dict.fromkeys(f"{value:.1%}" for value in (min(own), max(own))))
                spans.append(f"{span} {words if spans or not is_private else 'with a guarantee'}")
        found.append(f"Test accuracy is {', and '.join(spans)}.")
        if any(row.score("planted") for row in trained):
            found[-1] += " The planted labels lower it, most of all where they are memorised."
    return found


def _figures(rows: list[Row]) -> list[tuple[str, str]]:
    figures = leaks.figures(rows)
    if not figures and (trained := [row for row in rows if "accuracy" in row.result.utility]):
        figures.append(
            (
                plots.utility(list({row.result.release: row for row in trained}.values())),
                "What privacy costs. With several seeds, bars span their range.",
            )
        )
    scored = [row for row in rows if row.score()]
    attacks = list(dict.fromkeys(row.attack_title for row in scored))
    for records, caption in _CAPTIONS.items():
        ranked = sorted((row.score(records)["auc"], place) for place, row in enumerate(scored) if row.score(records))
        if best := sorted({scored[place].result.release: place for _, place in ranked}.values()):
            which = " Each model is shown under its best attack." * (len(attacks) > 1)
            figures.append((plots.attack([scored[place] for place in best], records), caption + which))
    for attack in attacks[:_MOST_CURVES]:
        caption = (
            f"The {attack} attack at every threshold, on ordinary records in each defense's worst run. The bound holds "
            "on average, so a sample can stray above it."
        )
        figures.append((plots.roc([row for row in scored if row.attack_title == attack]), caption))
    return figures
