"""The terminal table and results.csv."""

import csv
import io
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from privarena.data.cells import as_text
from privarena.reports import overview
from privarena.reports.rows import Row, cells_of, distinct, filled_columns, kinds_of, rows_of
from privarena.reports.utility import Measure
from privarena.results import GROUPS, Result
from privarena.settings import flatten

_SHARED = ("data", "model", "attack", "seed")
_NAMING = (*_SHARED, "defense", "σ", "ε", "δ")
_MOST_LINES = 200
_WIDEST = 24  # in a narrow terminal, a longer cell wraps


def print_table(results: list[Result]) -> None:
    """One for each data set, since attacks on different kinds of data share few columns."""
    rows, console = distinct(rows_of(results)), Console()
    console.width = console.width if console.is_terminal else 240
    for name in dict.fromkeys(row.result.name("data") for row in rows):
        console.print(*_tables(cells_of([row for row in rows if row.result.name("data") == name]), console.width))
    for note in [flag for study in overview.studies(rows) for flag in study.flags()] + notes(rows):
        console.print(Text(note), soft_wrap=True)


def print_cost(result: Result) -> None:
    if (key := result.measure) in result.baseline and key in result.utility:
        own, best = (Measure(key).shown([one[key]]) for one in (result.utility, result.baseline))
        print(f"Test {Measure(key).title} is {own}. With no privacy, {result.baseline['name']} reaches {best}.")


def _tables(cells: list[dict[str, str]], width: int) -> list[Table]:
    """One table, or several where its columns don't fit side by side. Each repeats those that name the run."""
    same = [key for key in _SHARED if len({one[key] for one in cells}) == 1]
    shared = {key: cells[0][key] for key in same}
    if len(deltas := {one["δ"] for one in cells} - {"–"}) == 1:
        shared["δ"] = deltas.pop()
    columns = [key for key in filled_columns(cells) if key not in shared]
    title = Text(" ".join(f"{key}={value}" for key, value in shared.items() if value not in ("–", "")))
    shown = cells[:_MOST_LINES]
    whole = {key: max(len(key), *(len(one[key]) for one in shown)) for key in columns}
    least = {key: max(*map(len, key.split()), *(min(len(one[key]), _WIDEST) for one in shown)) for key in columns}
    widths = whole if _width(whole, columns) <= width else least
    naming = [key for key in columns if key in _NAMING]
    parts = [naming]
    for key in (key for key in columns if key not in naming):
        is_full = parts[-1] != naming and _width(widths, [*parts[-1], key]) > width
        parts += [[*(naming if is_full else parts.pop()), key]]
    tables = [_table(shown, {key: widths[key] for key in part}) for part in parts]
    tables[0].title = title
    if len(cells) > _MOST_LINES:
        tables[-1].caption = f"The first {_MOST_LINES} of {len(cells):,} runs. results.csv has them all."
    return tables


def _width(widths: dict[str, int], columns: list[str]) -> int:
    return sum(widths[key] + 3 for key in columns) - 1


def _table(cells: list[dict[str, str]], widths: dict[str, int]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column, width in widths.items():
        is_words = column in (*_SHARED, "defense", "verdict")
        table.add_column(Text(column), justify="left" if is_words else "right", overflow="fold", max_width=width)
    for one in cells:
        table.add_row(*(Text(one[column]) for column in widths))
    return table


def notes(rows: list[Row]) -> list[str]:
    found, every = [], {(row.result.name("data"), tuple(row.result.notes)) for row in rows if row.result.release}
    for row in rows:
        result, privacy = row.result, row.result.privacy or {}
        if result.reason:
            which = result.id if result.status == "failed" else result.name("attack")
            found.append(f"{row.label} on {result.name('data')} ({which}): {row.verdict}. {result.reason}")
        others = [own for name, own in every if name == result.name("data")]
        found += [note if all(note in own for own in others) else f"{row.option}: {note}" for note in result.notes]
        found += [note for kind in row.kinds for note in kind.notes(row)]
        found += [f"Warning: {warning}" for warning in privacy.get("warnings", [])]
        found += [f"Off the fast path: {message}" for message in privacy.get("slow_layers", [])]
    defenses = {row.defense: row.result.config.get("defense", {}) for row in rows if row.result.privacy}
    by_hand = [name for name, own in defenses.items() if own.get("automatic") is False]
    if by_hand and any(own.get("automatic") for own in defenses.values()):
        found.append(
            f"Not like for like: {by_hand[0]} trained with settings that were given, such as lr or kappa, and other "
            "private runs with those that the engine chose. Add defense.automatic=false to give all the same."
        )
    found += [note for kind, own in kinds_of(rows) for note in kind.closing_notes(own)]
    return list(dict.fromkeys(found))


def csv_text(rows: list[Row]) -> str:
    """One line for each job."""
    lines = [line_of(row) for row in rows]
    text = io.StringIO()
    writer = csv.writer(text)
    columns = list(dict.fromkeys(key for line in lines for key in line))
    writer.writerow(map(as_text, columns))
    writer.writerows([as_text(line.get(column)) for column in columns] for line in lines)
    return text.getvalue()


def line_of(row: Row) -> dict[str, Any]:
    result, privacy = row.result, row.result.privacy or {}
    measured = {key: value for key, value in flatten(result.attack).items() if _is_figure(key, value)}
    ours = {
        "id": result.id,
        "status": result.status,
        **{group: result.name(group) for group in GROUPS},
        "settings": row.settings,
        "seed": result.config.get("seed"),
        "target_epsilon": result.config.get("defense", {}).get("epsilon"),
        **{key: privacy.get(key) for key in ("epsilon", "delta", "noise_multiplier")},
        "auc_bound": row.bound,
        "seconds": result.seconds,
        "reason": result.reason,
        "success": row.success,
        "verdict": row.verdict,
    }
    baseline = {f"baseline.{key}": result.baseline[key] for key in ("name", result.measure) if key in result.baseline}
    figures = {key: value for key, value in (flatten(result.utility) | baseline | measured).items() if key not in ours}
    return ours | figures | {"command": result.command}  # no figure of an attack's can pass for a claim


def _is_figure(key: str, value: Any) -> bool:
    return (
        not isinstance(value, list)
        and not key.startswith(("audit.counts.", "by_class.", "by_group.", "attacks.", "rates."))
        and "tpr_interval" not in key
    )
