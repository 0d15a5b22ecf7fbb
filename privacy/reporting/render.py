"""One document as terminal text, Markdown or a self-contained page. Whatever it holds stays text."""

import re
import textwrap
from dataclasses import dataclass, field
from html import escape

from privacy.accounting.rounding import shown
from privacy.reporting.chart import Chart, svg

_STYLE = (
    "body{font:16px/1.5 system-ui,sans-serif;max-width:50rem;margin:2rem auto;padding:0 1rem;color:#1c2430;"
    "background:#fff;overflow-wrap:anywhere}table{border-collapse:collapse;width:100%}"
    "th,td{text-align:left;vertical-align:top;padding:.4rem .6rem;border-top:1px solid #d8dde4}th{width:34%}"
    ".headline{font-size:1.5rem;font-weight:600}.warning{background:#fff3d6;padding:.6rem .8rem}"
    "figure{display:inline-block;width:24.5rem;max-width:100%;margin:1rem 0 0}figcaption{text-align:center}"
    "@media(max-width:30rem){th,td{display:block;width:auto;padding:.4rem 0 0}td{border:0;padding:0 0 .4rem}}"
)


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[tuple[str, str]]
    charts: list[Chart] = field(default_factory=list)

    def listed(self) -> list[tuple[str, str]]:
        """The rows, with each chart as one more."""
        curves = [(one.title, ", ".join(f"{shown(y)} at {shown(x)}" for x, y in one.listed)) for one in self.charts]
        return [*self.rows, *(row for row in curves if row[1])]


@dataclass(frozen=True)
class Document:
    title: str
    headline: str
    summary: str
    warnings: list[str]
    sections: list[Section]


def text(document: Document) -> str:
    def wrapped(line: str, indent: int = 0) -> str:
        return textwrap.fill(_one_line(line), 110, subsequent_indent=" " * indent, break_on_hyphens=False)

    lines = [f"{document.title}: {document.headline}", "", wrapped(document.summary)]
    lines += [f"\n{wrapped(f'Warning: {warning}')}" for warning in document.warnings]
    for section in document.sections:
        lines += ["", section.title]
        for name, value in section.listed():
            is_long = len(name) > 35
            lines += [wrapped(f"  {name}")] * is_long + [wrapped(f"  {'' if is_long else name:<35} {value}", 38)]
    return "\n".join(lines) + "\n"


def markdown(document: Document) -> str:
    def literal(words: str) -> str:
        return escape(re.sub(r"[\\`*\[\]|~$]|\b_|_\b", r"\\\g<0>", _one_line(words)), quote=False)

    lines = [f"# {document.title}", "", f"**{document.headline}**", "", literal(document.summary)]
    lines += [f"\n> Warning: {literal(warning)}" for warning in document.warnings]
    for section in document.sections:
        lines += ["", f"## {section.title}", ""]
        lines += [f"- **{literal(name)}:** {literal(value)}" for name, value in section.listed()]
    return "\n".join(lines) + "\n"


def html(document: Document) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width,initial-scale=1">',
        f"<title>{escape(document.title)}</title><style>{_STYLE}</style><h1>{escape(document.title)}</h1>",
        f'<p class="headline">{escape(document.headline)}</p><p>{escape(document.summary)}</p>',
        *(f'<p class="warning">{escape(warning)}</p>' for warning in document.warnings),
    ]
    for section in document.sections:
        cells = "".join(f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>" for name, value in section.rows)
        parts.append(f"<h2>{escape(section.title)}</h2><table>{cells}</table>")
        parts += [f"<figure><figcaption>{escape(one.title)}</figcaption>{svg(one)}</figure>" for one in section.charts]
    return "\n".join(parts) + "\n</html>\n"


def _one_line(words: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", words)


BY_SUFFIX = {".html": html, ".md": markdown, ".txt": text}


def framed(page: str) -> str:
    """A whole page inside a notebook's, so that its styles stay its own."""
    style = "width: 100%; height: 40rem; border: 0; background: white"
    return f'<iframe sandbox srcdoc="{escape(page)}" style="{style}"></iframe>'
