"""A user's table and its public schema."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import yaml
from pyarrow import parquet

from privacy.files import replacing
from privarena.data.tables import folded, parsed_yaml, read_table, read_text
from privarena.errors import UsageError

_EXAMPLE = """\
columns:  # only these are kept; leave it out to keep all
  age: {min: 17, max: 90, integer: true}
  sex: {values: [Female, Male]}
  admitted: {}
  discharged: {}
rules: [admitted < discharged]"""
_LEARNED = "# Learned with noise"
_MOST_SCHEMA_BYTES = 1_000_000


@dataclass(frozen=True)
class SchemaFile:
    """`columns` is None if it leaves them all open. It `is_learned` if an earlier release wrote it."""

    columns: dict[str, Any] | None = None
    rules: Any = field(default_factory=list)
    is_learned: bool = False


def read_schema(path: Path) -> SchemaFile:
    if len(text := read_text(path)) > _MOST_SCHEMA_BYTES:
        raise UsageError(f"{path} is larger than the limit of 1 MB for a schema.")
    stated = parsed_yaml(path, text)
    is_schema = isinstance(stated, dict) and stated and set(stated) <= {"columns", "rules"}
    if not is_schema or not isinstance(stated.get("columns", {}), dict):
        raise UsageError(f"{path} must hold `columns:`, `rules:` or both, and nothing else, as in:\n\n{_EXAMPLE}")
    return SchemaFile(stated.get("columns"), stated.get("rules") or [], text.startswith(_LEARNED))


def schema_text(columns: dict[str, Any], *, is_private: bool) -> str:
    """A learned schema, as a file that `read_schema` reads."""
    origin = f"{_LEARNED}, which its release's ε covers" if is_private else "# Read off the data, and as confidential"
    listed = yaml.safe_dump({"columns": columns}, allow_unicode=True, sort_keys=False, default_flow_style=None)
    return f"{origin}. Edit it, and give it as data.schema.\n{listed}"


def read_rows(path: Path, names: list[str], encoding: str | None = None) -> tuple[pd.DataFrame, dict[str, str]]:
    """The columns `names`; and, in the file's order, how the file spells each."""
    table = read_table(path, names, encoding=encoding)
    return table.frame(names), {name: table.header[table.place(name)] for name in sorted(names, key=table.place)}


def write_like(original: Path, table: pd.DataFrame, path: Path) -> None:
    """Where `original` has booleans, text or numbers, so has this. The exact types aren't copied, as writers infer them
    from the cells: the digits of the largest, or floats for whole numbers if one is missing."""
    kinds, columns = parquet.read_schema(original), {}
    for name, cells in table.items():
        kind, wanted = getattr(kind := kinds.field(name).type, "value_type", kind), []
        if pa.types.is_boolean(kind):
            cells = cells.map(lambda cell: {"yes": "1", "no": "0"}.get(folded(str(cell)), cell), na_action="ignore")
            wanted = [kind]
        elif pa.types.is_string(kind) or pa.types.is_large_string(kind):
            wanted = [pa.string()]
        elif not (pa.types.is_temporal(kind) or pa.types.is_null(kind) or pd.api.types.is_numeric_dtype(cells)):
            wanted = [pa.float64(), pa.int64()]
        if pd.api.types.infer_dtype(cells).startswith("mixed"):  # such as True, False and "other"
            cells = cells.map(str, na_action="ignore")
        columns[name] = own = pa.array(cells, from_pandas=True)
        for one in wanted:
            with suppress(pa.ArrowException):
                columns[name] = own.cast(one)
    with replacing(path) as file:
        parquet.write_table(pa.table(columns), file)
