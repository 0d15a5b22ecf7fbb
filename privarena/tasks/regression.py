"""`data.task=regression`: a model that predicts a table's numeric column."""

from privarena.api import Setup
from privarena.errors import UsageError
from privarena.tasks import classification


def build(setup: Setup) -> classification.ModelTask:
    if not getattr(setup.source, "target", None):
        raise UsageError("data.task=regression needs data=table, with a numeric data.label.")
    return classification.build(setup)
