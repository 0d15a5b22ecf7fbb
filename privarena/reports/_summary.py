"""What a folder of results comes to within some limits. It is worked out once, and then written or printed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from privacy.files import write_text
from privarena import results
from privarena.errors import UsageError, suggestion
from privarena.reports.answer import answers_for
from privarena.reports.limits import Limits
from privarena.reports.overview import studies
from privarena.reports.rows import distinct, rows_of
from privarena.reports.tables import csv_text, print_table
from privarena.reports.totals import totals


class Summary:
    """`passes` says whether, on every data set and for each unit, "any" and "all" of the defenses are within limits."""

    def __init__(self, out: Path, limits: Limits | None = None, by: str | None = None) -> None:
        self._out, self._by, self._results = out, by, results.read_all(out)
        with self._well_formed():
            self._every = rows_of(self._results)
            self._costs, self._rows = totals(self._results, out), (rows := distinct(self._every))
            if by and not any(isinstance(row.result.utility.get(by), float) for row in rows):
                known = {key for row in rows for key in row.result.utility}
                raise UsageError(f"No run here has the utility {by}.{suggestion(by, known)}")
            self._answers = answers_for(studies(rows, by), limits)
            judged = [limits.judge(study) for study in studies(rows)] if limits else []
            is_refuted = any(row.breaks_bound for row in rows)
        self._choices = [sentence for sentences, _ in judged for sentence in sentences]
        if missing := [one.name for one in out.glob("runs/*/") if not (one / results.FILE).exists()]:
            self._choices.append(
                f"Jobs that never finished: {len(missing):,}, such as runs/{min(missing)}. Run their sweep again."
            )
        is_sound = not (missing or is_refuted) and all(any(within) for _, within in judged)
        is_sound = is_sound and all(one.is_within for one in self._answers)
        self.passes = {"any": is_sound, "all": is_sound and all(all(within) for _, within in judged)}

    def write(self) -> None:
        from privarena.reports.page import page  # loads matplotlib

        with self._well_formed():
            table = csv_text(self._every)
            html = page(self._rows, self._costs, self._choices, self._out, self._answers, self._by)
        write_text(self._out / "results.csv", table)
        write_text(self._out / "report.html", html)

    def show(self) -> None:
        print_table(self._results)
        print(*self._costs, *self._choices, sep="\n")
        for one in self._answers:
            print(" ".join(one.sentences))
            if one.choice and (release := self._out / "runs" / one.choice.done[0].result.id / "release").exists():
                print(f"Its release: {release}")
        print(f"\nReport: {self._out / 'report.html'}\nTable:  {self._out / 'results.csv'}")

    @contextmanager
    def _well_formed(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UsageError(f"A {results.FILE} in {self._out} has a missing or malformed field: {error!r}") from error
