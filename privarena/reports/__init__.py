"""The summaries of a folder of results: a terminal table, results.csv and report.html."""

from pathlib import Path

from privacy.files import write_text
from privarena import results
from privarena.errors import UsageError
from privarena.reports.tables import csv_text, print_table
from privarena.reports.totals import ledger_total, totals

__all__ = ["ledger_total", "print_table", "publish"]


def publish(out: Path) -> None:
    from privarena.reports.page import page  # loads matplotlib

    found = results.read_all(out)
    try:
        costs = totals(found, out)
        table, html = csv_text(found), page(found, costs, out)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"A {results.FILE} in {out} has a missing or malformed field: {error!r}") from error
    write_text(out / "results.csv", table)
    write_text(out / "report.html", html)
    print_table(found)
    print(*costs, sep="\n", end="\n\n" if costs else "")
    print(f"Report: {out / 'report.html'}\nTable:  {out / 'results.csv'}")
