"""For mkdocstrings: shows the docstrings' examples as code. Markdown would read their >>> as a quotation."""

import re

import griffe


class FencedExamples(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value, flags=re.M)
