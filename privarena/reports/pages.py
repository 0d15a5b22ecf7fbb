"""HTML pages, from the templates in this package. Every value is escaped, unless a template says otherwise."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

_LOADER = PackageLoader("privarena.reports", "templates")
_PAGES = Environment(loader=_LOADER, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def render(template: str, **context: Any) -> str:
    return _PAGES.get_template(f"{template}.html.jinja").render(context)
