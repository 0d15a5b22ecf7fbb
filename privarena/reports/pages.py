"""HTML pages, from the templates in this package. Every value is escaped, unless a template says otherwise."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render(template: str, **context: Any) -> str:
    loader = PackageLoader("privarena.reports", "templates")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return pages.get_template(f"{template}.html.jinja").render(context)
