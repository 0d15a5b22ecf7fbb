"""A user's table as records, encoded by a public schema or by one that is read off the data."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from pyarrow import ArrowException, parquet

from generative import TableSchema
from generative.columns import MOST_VALUES, Category, Number, spelling
from generative.schema import MOST_COLUMNS
from privacy.errors import require_choice
from privarena.data.own import path_of
from privarena.data.own_tables import is_parquet, read_columns, read_rows
from privarena.data.records import Records, Source
from privarena.data.tables import find_header, folded, read_text
from privarena.data.tabular import as_records, labelled
from privarena.errors import UsageError
from privarena.settings import quote

_TOO_MANY: dict[str, Any] = {"values": []}
_FITTED = (
    "each column's range or values, and so the model's shape and every record's encoding (state them in data.schema)"
)
_BLANK = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null")


def table(
    file: str | None,
    label: str | None,
    root: str | None = None,
    schema: str | None = None,
    group: str | None = None,
    drop: list[str] | None = None,
    encoding: str = "scaled",
) -> Source:
    """With `encoding` "scaled", a number is one feature from -1 to 1 (0 if missing), and a category is one-hot."""
    path = path_of(file, root, "table")
    require_choice("data.encoding", encoding, ["scaled", "bins"])
    if label is None:
        raise UsageError("data=table needs data.label, the column to predict.")
    label, group, dropped = str(label), group and str(group), [folded(str(one)) for one in np.ravel(drop or [])]
    columns = read_columns(path_of(schema, root, "table")) if schema else {}
    names = list(columns) if schema else _header(path, label)
    if absent := set(dropped) - set(map(folded, names)):
        raise UsageError(f"data.drop names {min(absent)}, which is no column.")
    rows = read_rows(path, names := [name for name in names if folded(name) not in dropped])[0]
    if rows.empty:
        raise UsageError(f"{path} has a header and no rows.")
    if len(names) > MOST_COLUMNS:
        raise UsageError(f"{path} has {len(names)} columns, and the limit is {MOST_COLUMNS}. Use data.drop=[A,B].")
    roles = [folded(label), folded(group or label)]
    specs = {name: columns[name] if schema else _fitted(name, rows[name], folded(name) in roles) for name in names}
    if unique := [name for name, spec in specs.items() if spec is _TOO_MANY]:
        names = [*map(str, np.ravel(drop or [])), *unique]
        quoted = (one if one.isidentifier() and one.isascii() else quote(one) for one in names)
        listed = shlex.quote(f"data.drop=[{','.join(quoted)}]")
        raise UsageError(f"{', '.join(unique)}: too many different values for a category. Give {listed}.")
    layout = TableSchema({name: spec for name, spec in specs.items() if schema or spec}, label=label, group=group)
    if layout.classes < 2:
        raise UsageError(f"{label} must have 2 classes or more.")
    codes, notes = layout.encode(rows), []
    for name, own in codes.items():
        is_missing = own == layout.columns[name].size - 1
        if is_missing.all():
            raise UsageError(f"No cell of {name} fits the schema. Check its values or bounds there.")
        if is_missing.any():
            effect = "so their rows are left out" if folded(name) in roles else "and count as missing"
            strays = [one for one in rows[name][is_missing].dropna().astype(str) if folded(one) not in _BLANK]
            if folded(name) in roles and len(strays) > len(rows) / 20:
                raise UsageError(
                    f"{len(strays):,} cells of {name} aren't among the schema's values, such as {strays[0]!r}."
                )
            notes.append(f"{is_missing.sum():,} cells of {name} are empty or don't fit, {effect}.")
    records = as_records(rows, layout) if encoding == "bins" else _scaled(rows, codes, layout)
    words = {
        role: layout.columns[name].labels()[:-1]
        for role, name in (("class", layout.label), ("group", layout.group))
        if name
    }
    described = {"encoding": encoding, **layout.spec()}
    source = Source(records, layout.classes, names=words, notes=notes, encoding=described, is_own=True)
    if not schema:
        return replace(source, uncovered=[_FITTED])
    return replace(source, table=layout if encoding == "bins" else None)


def _scaled(rows: pd.DataFrame, codes: dict[str, np.ndarray], layout: TableSchema) -> Records:
    parts = [
        torch.from_numpy(one.scaled(rows[name]))[:, None]
        if isinstance(one, Number)
        else F.one_hot(torch.from_numpy(codes[name]), one.size)[:, :-1]
        for name, one in layout.columns.items()
        if name != layout.label
    ]
    return labelled(parts, codes, layout)


def _header(path: Path, label: str) -> list[str]:
    """Columns with no name, as pandas writes its index, are left out."""
    if is_parquet(path):
        with suppress(ArrowException):
            return [name for name in parquet.read_schema(path).names if not name.startswith("__index_level")]
    elif path.suffix.lower() not in (".xlsx", ".xls", ".ods"):
        return [name for name in find_header(path, read_text(path), [label])[2] if name]
    return [label]  # reading it says what is wrong


def _fitted(name: str, cells: pd.Series, is_category: bool) -> dict[str, Any] | None:
    texts = [text for text in cells.dropna().astype(str).str.strip().unique() if folded(text) not in _BLANK]
    if not texts:
        return None
    values = sorted({spelling(text): text for text in reversed(texts)}.values(), key=spelling)
    if not is_category and len(values) > 2:
        for wide in ({"min": -9e15, "max": 9e15}, {"min": "0001-01-01", "max": "9999-12-30"}):
            reader = Number(name, wide)
            if np.isfinite(reader.values(pd.Series(texts[:200]))).mean() > 0.8:
                found = reader.values(pd.Series(texts))
                return reader.spanning(found[np.isfinite(found)])
    if len(values) > MOST_VALUES or (len(values) > 20 and len(values) > len(cells) / 2):
        return _TOO_MANY
    return Category(name, {"values": values}).spec()
