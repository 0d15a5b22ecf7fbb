"""The summaries of a folder of results: a terminal table, results.csv and report.html."""

from pathlib import Path

from privacy.files import write_text
from privarena import results
from privarena._moved import forwarder
from privarena.errors import UsageError, suggestion
from privarena.reports.answer import answers_for
from privarena.reports.limits import Limits
from privarena.reports.overview import studies
from privarena.reports.rows import distinct, rows_of
from privarena.reports.tables import csv_text, print_cost, print_table
from privarena.reports.totals import ledger_total, totals

__all__ = ["ledger_total", "print_cost", "print_table", "publish"]


def publish(out: Path, limits: Limits | None = None, by: str | None = None, *, quiet: bool = False) -> dict[str, bool]:
    """Returns whether, on every data set and for each unit, "any" and "all" of the defenses are within the limits."""
    from privarena.reports.page import page  # loads matplotlib

    found = results.read_all(out)
    try:
        every = rows_of(found)
        costs, rows = totals(found, out), distinct(every)
        if by and not any(isinstance(row.result.utility.get(by), float) for row in rows):
            known = {key for row in rows for key in row.result.utility}
            raise UsageError(f"No run here has the utility {by}.{suggestion(by, known)}")
        answers = answers_for(studies(rows, by), limits)
        judged = [limits.judge(study) for study in studies(rows)] if limits else []
        choices = [sentence for sentences, _ in judged for sentence in sentences]
        if missing := [one.name for one in out.glob("runs/*/") if not (one / results.FILE).exists()]:
            choices.append(
                f"Jobs that never finished: {len(missing):,}, such as runs/{min(missing)}. Run their sweep again."
            )
        table, html = csv_text(every), page(rows, costs, choices, out, answers, by)
    except UsageError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"A {results.FILE} in {out} has a missing or malformed field: {error!r}") from error
    write_text(out / "results.csv", table)
    write_text(out / "report.html", html)
    if not quiet:
        print_table(found)
        print(*costs, *choices, sep="\n")
        for one in answers:
            print(" ".join(one.sentences))
            if one.choice and (release := out / "runs" / one.choice.done[0].result.id / "release").exists():
                print(f"Its release: {release}")
        print(f"\nReport: {out / 'report.html'}\nTable:  {out / 'results.csv'}")
    is_sound = not (missing or any(row.breaks_bound for row in rows)) and all(any(within) for _, within in judged)
    is_sound = is_sound and all(one.is_within for one in answers)
    return {
        "any": is_sound,
        "all": is_sound and all(all(within) for _, within in judged),
    }


__getattr__ = forwarder(__name__)
