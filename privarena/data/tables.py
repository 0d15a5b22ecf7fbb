"""The one reader of users' tables: CSV, gzipped CSV, Parquet and Excel, as spreadsheets and people save them."""

import codecs
import csv
import gzip
import io
import itertools
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import yaml
from pyarrow import parquet

from generative.columns import as_cells, categorical
from privarena.data.files import MOST_BYTES
from privarena.errors import UsageError, suggestion

MOST_CELLS = 100_000_000
_SEPARATORS = ",;\t|"
_TITLE_LINES, _TOP = 20, 200_000  # the header is looked for in so many lines and characters
_STATE_ENCODING = "Save it as UTF-8, or state its encoding, as in file_encoding=cp1251 (data.file_encoding in a run)."
_PARQUET, _EXCEL = (".parquet", ".pq"), (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".gz", *_PARQUET, *_EXCEL)
_UTF_16, _WINDOWS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "privarena-windows-1252"
_Line = tuple[int, str, list[str]]  # the number of a row's last line, its separator or its sheet, and its cells


def _as_windows(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_WINDOWS, _as_windows)


@dataclass(frozen=True)
class Table:
    """`cells` has a categorical column for each name in `header`, by its place. A cell is text, empty if it is missing,
    or a fraction that the file stored as a number. `lines` has each row's line in the file, and `ragged` the lines that
    were left out for having more cells than the header. `titles` counts the lines above the header."""

    path: Path
    header: list[str]
    cells: pd.DataFrame
    lines: np.ndarray
    ragged: list[int]
    separator: str = ","
    titles: int = 0

    @property
    def rows(self) -> list[list[str]]:
        return self.cells.astype(str).to_numpy().tolist()

    def place(self, name: str) -> int:
        places = [place for place, own in enumerate(self.header) if folded(own) == folded(name)]
        if len(places) > 1:
            where = " and ".join(str(place + 1) for place in places)
            raise UsageError(
                f"{self.path} has {len(places)} columns called {name}: its header repeats that name, in columns "
                f"{where}. Rename all but one."
            )
        if not places:
            raise UsageError(f"{self.path} has no column {name}.{suggestion(name, self.header)}")
        return places[0]

    def column(self, name: str) -> list[str]:
        return self.cells[self.place(name)].astype(str).tolist()

    def frame(self, names: Iterable[str]) -> pd.DataFrame:
        """These columns, of a table with no row left out."""
        if self.ragged:
            raise UsageError(f"Line {self.ragged[0]} of {self.path} has more cells than its header. Check its quotes.")
        return pd.DataFrame({name: self.cells[self.place(name)] for name in names}, index=self.cells.index)


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def require_no_typo(unused: Iterable[str], unlisted: Iterable[str]) -> None:
    """A listed class may well have no record. But not while one that is spelled almost alike isn't listed."""
    found = [folded(one) for one in itertools.islice(unlisted, 1000)]
    for name in unused:
        if hint := suggestion(folded(name), found):
            raise UsageError(f"No record has the listed value {name}.{hint}")


def read_text(path: Path, encoding: str | None = None, *, is_lenient: bool = False) -> str:
    """If `is_lenient`, a byte that isn't UTF-8 is Windows-1252. No encoding is guessed for the file as a whole, as one
    row could then change how all the others are read."""
    contents = _bytes(path)
    encoding = encoding or ("utf-16" if is_lenient and contents.startswith(_UTF_16) else None)
    try:
        text = contents.decode(encoding or "utf-8", _WINDOWS if is_lenient else "strict")
        return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except LookupError as error:
        raise UsageError(f"{encoding} is not an encoding that Python knows, such as cp1252 or utf-16.") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not {encoding or 'UTF-8'} text. {_STATE_ENCODING}") from error


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key.value, str)):
            if key.value in seen:
                raise yaml.YAMLError(
                    f"it has the key {key.value} twice, the second time on line {key.start_mark.line + 1}."
                )
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def parsed_yaml(path: Path, text: str) -> Any:
    """Every value is kept as text, so that `no` and `007` stay as they were written."""
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in _PARQUET


def read_table(
    path: Path,
    needed: Sequence[str],
    advice: str = "",
    encoding: str | None = None,
    *,
    verbatim: bool = False,
    is_published: bool = False,
) -> Table:
    """The header is the first line that holds all the `needed` names, in any letter case and with any separator.

    Cells are trimmed, and empty rows and repeats of the header are dropped. A `verbatim` table is one to be written
    back: it keeps them, and each of its other rows must have just the header's cells. Where the header
    `is_published`, it can only be the first line that isn't empty and has those names, so no row decides it.
    """
    _require_file(path)
    search = _HeaderSearch(path, needed, advice, is_published)
    if is_parquet(path):
        table = _parquet(path, search)
    elif path.suffix.lower() in _EXCEL:
        table = _excel(path, search)
    else:
        table = _delimited(path, search, encoding, verbatim)
    if verbatim:
        return table
    kept = is_data(table)
    cells = pd.DataFrame({place: _trimmed(column[kept].array) for place, column in table.cells.items()})
    return Table(path, table.header, cells, table.lines[kept], table.ragged, table.separator, table.titles)


def table_of(frame: pd.DataFrame, name: str) -> Table:
    """A DataFrame as the reader would give it. Its lines count from 0, as its rows do."""
    cells = {place: _trimmed(as_cells(column)) for place, (_, column) in enumerate(frame.items())}
    return Table(Path(name), [*map(str, frame.columns)], pd.DataFrame(cells), np.arange(len(frame)), [])


def is_data(table: Table) -> np.ndarray:
    """For each row, whether it is neither empty nor the header again."""
    found = np.ones(len(table.cells), bool)
    for like in ([""] * len(table.header), table.header):
        rows = np.arange(len(found))
        for place, name in enumerate(like):  # each column leaves few rows to look at
            column = table.cells[place].array[rows]
            column, wanted = column.remove_unused_categories() if place else column, folded(name)
            rows = rows[np.array([folded(str(one)) == wanted for one in column.categories], bool)[column.codes]]
        found[rows] = False
    return found


def _trimmed(column: pd.Categorical) -> pd.Categorical:
    if all(not isinstance(one, str) or one == one.strip() for one in column.categories):
        return column
    return categorical(column.codes, [one.strip() if isinstance(one, str) else one for one in column.categories])


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    _require_small(path, path.stat().st_size)


def _bytes(path: Path) -> bytes:
    _require_file(path)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    try:
        with gzip.open(path) as file:
            contents = b"".join(itertools.islice(iter(lambda: file.read(10**6), b""), MOST_BYTES // 10**6 + 1))
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} can't be unzipped: {error}.") from error
    _require_small(path, len(contents))
    return contents


def _require_small(path: Path, size: int, cells: int = 0) -> None:
    if size > MOST_BYTES:
        raise UsageError(f"{path} holds {size:,} bytes or more, and the limit is {MOST_BYTES:,}.")
    if cells > MOST_CELLS:
        raise UsageError(f"{path} has {cells:,} cells, and the limit is {MOST_CELLS:,}.")


@dataclass(frozen=True)
class _HeaderSearch:
    """What `read_table` was told of the header."""

    path: Path
    needed: Sequence[str]
    advice: str
    is_published: bool

    def absent(self, cells: list[str]) -> list[str]:
        names = set(map(folded, cells))
        return [name for name in self.needed if folded(name) not in names]

    def among(self, readings: list[_Line]) -> _Line:
        """The header, with its names trimmed. A title may hold a needed name too, but has far fewer cells."""

        def filled(cells: list[str]) -> int:
            return sum(bool(cell.strip()) for cell in cells)

        if not (fitting := [one for one in readings if not self.absent(one[2])]):
            best = min((one[2] for one in readings), key=lambda one: (len(self.absent(one)), -filled(one)), default=[])
            absent = self.absent(best)
            raise UsageError(
                f"{self.path} has no column {', '.join(absent)} in a header within its first {_TITLE_LINES} lines."
                f"{suggestion(absent[0], best)}{self.advice}"
            )
        first = min((one for one in fitting if filled(one[2])), key=lambda one: (one[0], -filled(one[2])), default=None)
        if not self.needed:  # any line could be it, so it is the first of the widest
            fitting = [one for one in fitting if filled(one[2]) + 1 >= max(filled(own[2]) for own in readings)]
        most = max(filled(one[2]) for one in fitting)
        line, source, cells = min((one for one in fitting if 2 * filled(one[2]) > most), key=lambda one: one[0])
        if self.is_published and first and first[:2] != (line, source):
            raise UsageError(
                f"The header of {self.path} could be line {first[0]} or line {line}, and a header is published as it "
                "is. Remove any title above it and any cells to its right. Or, to skip a title, name a column, as with "
                "label=."
            )
        names = [cell.strip() for cell in cells]
        return line, source, names[: max(place for place, name in enumerate(names) if name) + 1]


def _parquet(path: Path, search: _HeaderSearch) -> Table:
    try:
        file = parquet.ParquetFile(path)
        names = [field.name for field in file.schema_arrow if not pa.types.is_nested(field.type)]
        names = [name for name in names if not name.startswith("__index_level")]
        _require_small(path, 0, file.metadata.num_rows * len(names))
        search.among([(0, "", names)])
        cells = {place: _arrow_cells(file.read([name]).column(0)) for place, name in enumerate(names)}
    except (pa.ArrowException, OSError, OverflowError, UnicodeError) as error:  # a damaged page is an OSError
        raise UsageError(f"{path} can't be read as Parquet: {' '.join(str(error).split())}") from error
    return Table(path, names, pd.DataFrame(cells), np.arange(file.metadata.num_rows) + 1, [])


def _arrow_cells(column: pa.ChunkedArray) -> pd.Categorical:
    if isinstance(column.type, pa.BaseExtensionType):  # such as UUIDs, which Arrow can't encode as a dictionary
        return as_cells(column.to_pandas())
    coded = column.cast(getattr(column.type, "value_type", column.type)).combine_chunks().dictionary_encode()
    return categorical(coded.indices.fill_null(-1).to_numpy(), coded.dictionary.to_pylist())


def _excel(path: Path, search: _HeaderSearch) -> Table:
    """From the one sheet that has the needed columns."""
    from python_calamine import CalamineError

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _require_small(path, sum(one.file_size for one in archive.infolist()))
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")
    except (CalamineError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} can't be read as a spreadsheet: {error}.") from error
    tops = {
        name: [(number, name, [*map(str, row)]) for number, row in enumerate(sheet[:_TITLE_LINES].to_numpy(), 1)]
        for name, sheet in sheets.items()
    }
    fitting = [name for name, top in tops.items() if any(not search.absent(cells) for *_, cells in top)]
    if len(fitting) > 1:
        raise UsageError(f"The sheets {' and '.join(fitting)} of {path} both fit. Save the one to use by itself.")
    start, name, header = search.among([one for top in tops.values() for one in top])
    body = sheets[name].iloc[start:, : len(header)]
    cells = {place: categorical(np.arange(len(body)), column) for place, column in body.items()}
    return Table(path, header, pd.DataFrame(cells), np.arange(len(body)) + start + 1, [], titles=start - 1)


def _delimited(path: Path, search: _HeaderSearch, encoding: str | None, verbatim: bool) -> Table:
    text = read_text(path, encoding, is_lenient=not (encoding or verbatim))
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text. {_STATE_ENCODING}")
    if not text or text.isspace():
        raise UsageError(f"{path} is empty.")
    start, separator, header = search.among([one for own in _SEPARATORS for one in _top_lines(text, own)])
    top = list(itertools.islice(io.StringIO(text[:_TOP]), start))
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": not verbatim or f"{separator} " in top[-1]}
    body, size = text[sum(map(len, top)) :].encode(), len(header)
    del text

    def parsed(width: int) -> pd.DataFrame:
        """A first row that is wider than `width` would be taken for an index, so an empty one goes before it."""
        _require_small(path, 0, width * body.count(b"\n"))
        return pd.read_csv(
            io.BytesIO(b'""\n' + body), names=range(width), dtype="category", na_filter=False, skip_blank_lines=False,
            **dialect,
        )[1:]  # fmt: skip

    cells, ragged = None, list[int]()
    with suppress(pd.errors.ParserError):
        cells = parsed(size)
    lines = np.arange(0 if cells is None else len(cells)) + start + 1
    if cells is None or verbatim or len(cells) != body.count(b"\n") + (body[-1:] not in b"\n"):
        lines, widths, fits = _records(path, body, start, size, dialect, verbatim)
        if cells is None:
            if not fits.all():  # pandas' skiprows reads quotes otherwise than its parser, and would end a row too soon
                spans = np.diff(lines, append=start + body.count(b"\n") + 2)
                body = b"".join(itertools.compress(io.BytesIO(body), fits.repeat(spans)))
            cells = parsed(int(widths[fits].max(initial=size)))
        ragged, lines = lines[~fits].tolist(), lines[fits]
    titles = start - 1 - sum(name.count("\n") for name in header)
    return Table(path, header, cells.iloc[:, :size].reset_index(drop=True), lines, ragged, separator, titles)


def _records(path: Path, body: bytes, start: int, size: int, dialect: dict[str, Any], verbatim: bool) -> Any:
    """Each row's line, its number of cells, and whether it fits the header. pandas says none of that, and lets a stray
    quote swallow rows, so this is asked wherever rows and lines don't match."""
    reader, line, found = csv.reader(io.TextIOWrapper(io.BytesIO(body), "utf-8"), strict=True, **dialect), 0, []
    try:
        for cells in reader:
            fits = not "".join(cells[size:]).strip()
            if verbatim and "".join(cells).strip() and (len(cells) < size or not fits):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {size}")
            found.append((start + line + 1, len(cells), fits))
            line = reader.line_num
    except csv.Error as error:
        raise UsageError(
            f"{path} can't be read at line {start + reader.line_num}: {error}. Check its quotes."
        ) from error
    lines, widths, are_fitting = np.array(found, int).reshape(-1, 3).T
    return lines, widths, are_fitting.astype(bool)


def _top_lines(text: str, separator: str) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text[:_TOP]), delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):
        yield from ((reader.line_num, separator, cells) for cells in itertools.islice(reader, _TITLE_LINES))
