"""Delimited text files, as spreadsheets and people save them."""

import csv
import io
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from privarena.data.files import MOST_BYTES
from privarena.errors import UsageError, suggestion

_SEPARATORS = ",;\t|"
_TITLE_LINES = 20


@dataclass(frozen=True)
class Table:
    """Each of `rows` has a cell for each name in `header`. `ragged` lists the lines whose cells don't fit it."""

    path: Path
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    ragged: list[int]
    separator: str

    def column(self, name: str) -> list[str]:
        places = [place for place, own in enumerate(self.header) if folded(own) == folded(name)]
        if len(places) != 1:
            raise UsageError(f"{self.path} has {len(places)} columns called {name}.{suggestion(name, self.header)}")
        return [row[places[0]] for row in self.rows]


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def require_no_typo(unused: Iterable[str], unlisted: Iterable[str]) -> None:
    """A listed class may well have no record. But not while one that is spelled almost alike isn't listed."""
    found = [folded(one) for one in itertools.islice(unlisted, 1000)]
    for name in unused:
        if hint := suggestion(folded(name), found):
            raise UsageError(f"No record has the listed value {name}.{hint}")


def read_text(path: Path) -> str:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise UsageError(f"{path} has {size:,} bytes, and the limit is {MOST_BYTES:,}.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8 ('CSV UTF-8' in a spreadsheet).") from error


def parsed_yaml(path: Path, text: str) -> Any:
    """Every value is kept as text, so that `no` and `007` stay as they were written."""
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def read_table(path: Path, needed: Sequence[str], advice: str = "") -> Table:
    """The header is the first line that holds all the `needed` names, in any letter case and with any separator."""
    text = read_text(path)
    start, separator, header = find_header(path, text, needed, advice)
    table, size = Table(path, header, [], [], [], separator), len(header)
    reader = csv.reader(
        itertools.islice(io.StringIO(text), start, None), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        for cells in map(_trimmed, reader):
            if len(cells) > size:
                table.ragged.append(start + reader.line_num)
            elif cells and cells != header:
                table.rows.append(cells + [""] * (size - len(cells)))
                table.lines.append(start + reader.line_num)
    except csv.Error as error:
        raise UsageError(
            f"{path} can't be read at line {start + reader.line_num}: {error}. Check its quotes."
        ) from error
    return table


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_header(path: Path, text: str, needed: Sequence[str], advice: str = "") -> tuple[int, str, list[str]]:
    def readings() -> Iterator[tuple[int, str, list[str]]]:
        for number, line in enumerate(itertools.islice(io.StringIO(text), _TITLE_LINES), 1):
            if len(line) < csv.field_size_limit():
                for separator in _SEPARATORS:
                    yield (
                        number,
                        separator,
                        _trimmed(next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])),
                    )

    def missing(reading: tuple[int, str, list[str]]) -> list[str]:
        names = set(map(folded, reading[2]))
        return [name for name in needed if folded(name) not in names]

    if not text.strip():
        raise UsageError(f"{path} is empty.")
    best = min(
        readings(), key=lambda one: (len(missing(one)), -len(one[2]) if missing(one) else 0), default=(0, ",", [])
    )
    if absent := missing(best):
        raise UsageError(
            f"{path} has no column {', '.join(absent)} in a header within its first {_TITLE_LINES} lines."
            f"{suggestion(absent[0], best[2])}{advice}"
        )
    return best
