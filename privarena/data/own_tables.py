"""A user's table and its public schema."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from privacy.files import replacing
from privarena.data.files import MOST_BYTES
from privarena.data.tables import folded, parsed_yaml, read_table, read_text
from privarena.errors import UsageError, suggestion

NO_SCHEMA = """\
A table needs schema=FILE.yaml, which states each column's possible values. Reading them off the data would leak it:
a rare value, or the highest salary, would show in the output whatever the noise. Write it from what is public:

columns:
  age: {min: 17, max: 90, integer: true}
  sex: {values: [Female, Male]}

Columns that it leaves out are dropped."""
MOST_CELLS = 100_000_000
_MOST_SCHEMA_BYTES = 1_000_000


def read_columns(path: Path) -> dict[str, Any]:
    if len(text := read_text(path)) > _MOST_SCHEMA_BYTES:
        raise UsageError(f"{path} is larger than the limit of 1 MB for a schema.")
    stated = parsed_yaml(path, text)
    if not isinstance(stated, dict) or list(stated) != ["columns"] or not isinstance(stated["columns"], dict):
        raise UsageError(f"{path} must hold `columns:` and nothing else. {NO_SCHEMA}")
    return stated["columns"]


def read_rows(path: Path, names: list[str]) -> tuple[pd.DataFrame, dict[str, str]]:
    """The columns `names`; and, in the file's order, how the file spells each."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UsageError(f"{path} is a spreadsheet. Save it as 'CSV UTF-8'.")
    if not is_parquet(path):
        table = read_table(path, names)
        if table.ragged:
            raise UsageError(f"Line {table.ragged[0]} of {path} has more cells than its header. Check its quotes.")
        return pd.DataFrame({name: table.column(name) for name in names}, dtype=object), _spelled(
            path, table.header, names
        )
    try:
        file = parquet.ParquetFile(path)
        if file.metadata.num_rows * len(names) > MOST_CELLS or path.stat().st_size > MOST_BYTES:
            raise UsageError(f"{path} is past the limit of {MOST_CELLS:,} cells or {MOST_BYTES:,} bytes.")
        spelled = _spelled(path, file.schema_arrow.names, names)
        rows = file.read(list(spelled.values()))
        return pd.DataFrame(
            {name: pd.Series(rows[own].to_pylist(), dtype=object) for name, own in spelled.items()}
        ), spelled
    except pa.ArrowException as error:
        raise UsageError(f"{path} can't be read as Parquet: {error}") from error


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def write_like(original: Path, table: pd.DataFrame, path: Path) -> None:
    """With the columns' types in `original`, where they can hold the values, and none of its metadata."""
    kinds, columns = parquet.read_schema(original), {}
    for name, cells in table.items():
        kind = getattr(kind := kinds.field(name).type, "value_type", kind)  # a dictionary's width follows the data
        if pa.types.is_boolean(kind):
            cells = cells.map(lambda cell: {"yes": "1", "no": "0"}.get(folded(str(cell)), cell), na_action="ignore")
        columns[name] = pa.array(cells, from_pandas=True)
        with suppress(pa.ArrowException):
            columns[name] = columns[name].cast(kind)
    with replacing(path) as file:
        parquet.write_table(pa.table(columns), file)


def _spelled(path: Path, header: list[str], names: list[str]) -> dict[str, str]:
    for name in names:
        if (count := [*map(folded, header)].count(folded(name))) != 1:
            raise UsageError(
                f"{path} has {count} columns called {name}.{suggestion(name, header) if not count else ''}"
            )
    return {name: own for own in header for name in names if folded(name) == folded(own)}
