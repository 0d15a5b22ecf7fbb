"""The terminal table and results.csv."""

import csv
import io
import re
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from privarena.overrides import flatten
from privarena.reports import memorization, overview, texts
from privarena.reports.rows import Row, distinct, filled_columns, rows_of
from privarena.results import GROUPS, Result

_SHARED = ("data", "model", "attack", "seed")
_MOST_LINES = 200


def print_table(results: list[Result]) -> None:
    """One for each data set, since attacks on different kinds of data share few columns."""
    rows, console = distinct(rows_of(results)), Console()
    console.width = console.width if console.is_terminal else 240
    by_data: dict[str, list[dict[str, str]]] = {}
    for row in rows:
        by_data.setdefault(row.result.name("data"), []).append(row.cells())
    for cells in by_data.values():
        console.print(_table(cells))
    for note in [flag for study in overview.studies(rows) for flag in study.flags()] + notes(rows):
        console.print(Text(note), soft_wrap=True)


def _table(cells: list[dict[str, str]]) -> Table:
    same = [key for key in _SHARED if len({one[key] for one in cells}) == 1]
    shared = {key: cells[0][key] for key in same}
    if len(deltas := {one["δ"] for one in cells} - {"–"}) == 1:
        shared["δ"] = deltas.pop()
    columns = [key for key in filled_columns(cells) if key not in shared]
    title = Text(" ".join(f"{key}={value}" for key, value in shared.items() if value != "–"))
    table = Table(box=box.SIMPLE_HEAD, title=title, pad_edge=False)
    for column in columns:
        words = column in (*_SHARED, "defense", "verdict")
        table.add_column(column.replace(" ", "\n"), justify="left" if words else "right", overflow="fold")
    for one in cells[:_MOST_LINES]:
        table.add_row(*(Text(one[column]) for column in columns))
    if len(cells) > _MOST_LINES:
        table.caption = f"The first {_MOST_LINES} of {len(cells):,} runs. results.csv has them all."
    return table


def notes(rows: list[Row]) -> list[str]:
    found = []
    for row in rows:
        result, privacy = row.result, row.result.privacy or {}
        if result.reason:
            which = result.id if result.status == "failed" else result.name("attack")
            found.append(f"{row.label} on {result.name('data')} ({which}): {row.verdict}. {result.reason}")
        found += result.notes + (texts.notes(row) if row.inferred else []) + memorization.notes(row)
        if cut := sum(row.leak.get("stopped", {}).get(reason, 0) for reason in ("time_limit", "memory_limit")):
            found.append(f"{row.title}: the attack hit its limit on {cut} of the clients, and may do better with more.")
        found += [f"Warning: {warning}" for warning in privacy.get("warnings", [])]
        found += [f"Off the fast path: {message}" for message in privacy.get("slow_layers", [])]
    if any(row.leak and not row.leak["exact"] for row in rows):
        found.append("A reconstruction fails long before a gradient is private, so its failure is no evidence.")
    return list(dict.fromkeys(found))


def csv_text(rows: list[Row]) -> str:
    """One line for each job."""
    lines = [_line(row) for row in rows]
    text = io.StringIO()
    writer = csv.writer(text)
    columns = list(dict.fromkeys(key for line in lines for key in line))
    writer.writerow(map(as_text, columns))
    writer.writerows([as_text(line.get(column)) for column in columns] for line in lines)
    return text.getvalue()


def _line(row: Row) -> dict[str, Any]:
    result, privacy = row.result, row.result.privacy or {}
    measured = {key: value for key, value in flatten(result.attack).items() if _is_figure(key, value)}
    return {
        "id": result.id,
        "status": result.status,
        **{group: result.name(group) for group in GROUPS},
        "settings": row.settings,
        "seed": result.config.get("seed"),
        "target_epsilon": result.config.get("epsilon"),
        **{key: privacy.get(key) for key in ("epsilon", "delta", "noise_multiplier")},
        "auc_bound": row.bound,
        "seconds": result.seconds,
        "reason": result.reason,
        "success": row.success,
        "verdict": row.verdict,
        **flatten(result.utility),
        **measured,
        "command": result.command,
    }


def _is_figure(key: str, value: Any) -> bool:
    return (
        not isinstance(value, list)
        and not key.startswith(("audit.counts.", "by_class.", "by_group."))
        and "tpr_interval" not in key
    )


def as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_risky and not re.fullmatch(r"-\d+(\.\d+)?", value) else value
