"""One document as terminal text, Markdown or a self-contained page."""

import textwrap
from dataclasses import dataclass
from html import escape

_STYLE = (
    "body{font:16px/1.5 system-ui,sans-serif;max-width:50rem;margin:2rem auto;padding:0 1rem;color:#1c2430}"
    "table{border-collapse:collapse;width:100%}th,td{text-align:left;vertical-align:top;padding:.4rem .6rem;"
    "border-top:1px solid #d8dde4}th{width:34%}.headline{font-size:1.5rem;font-weight:600}"
    ".warning{background:#fff3d6;padding:.6rem .8rem}"
)


@dataclass(frozen=True)
class Document:
    title: str
    headline: str
    warnings: list[str]
    sections: dict[str, list[tuple[str, str]]]


def text(document: Document) -> str:
    lines = [f"{document.title}: {document.headline}", *(f"Warning: {warning}" for warning in document.warnings)]
    for title, rows in document.sections.items():
        lines += ["", title]
        lines += [textwrap.fill(f"  {name:<36}{value}", 110, subsequent_indent=" " * 38) for name, value in rows]
    return "\n".join(lines) + "\n"


def markdown(document: Document) -> str:
    lines = [f"# {document.title}", "", f"**{document.headline}**"]
    lines += [f"\n> Warning: {warning}" for warning in document.warnings]
    for title, rows in document.sections.items():
        lines += ["", f"## {title}", "", *(f"- **{name}:** {escape(value, quote=False)}" for name, value in rows)]
    return "\n".join(lines) + "\n"


def html(document: Document) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width,initial-scale=1">',
        f"<title>{escape(document.title)}</title><style>{_STYLE}</style><h1>{escape(document.title)}</h1>",
        f'<p class="headline">{escape(document.headline)}</p>',
        *(f'<p class="warning">{escape(warning)}</p>' for warning in document.warnings),
    ]
    for title, rows in document.sections.items():
        cells = "".join(f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>" for name, value in rows)
        parts.append(f"<h2>{escape(title)}</h2><table>{cells}</table>")
    return "\n".join(parts) + "\n</html>\n"


BY_SUFFIX = {".html": html, ".md": markdown, ".txt": text}
