"""The summaries of a folder of results: a terminal table, results.csv and report.html."""

from pathlib import Path

from privarena._moved import forwarder
from privarena.reports._summary import Summary
from privarena.reports.limits import Limits
from privarena.reports.tables import print_cost, print_table
from privarena.reports.totals import ledger_total

__all__ = ["ledger_total", "print_cost", "print_table", "publish"]


def publish(out: Path, limits: Limits | None = None, by: str | None = None, *, quiet: bool = False) -> dict[str, bool]:
    """Returns whether, on every data set and for each unit, "any" and "all" of the defenses are within the limits."""
    summary = Summary(out, limits, by)
    summary.write()
    if not quiet:
        summary.show()
    return summary.passes


__getattr__ = forwarder(__name__)
