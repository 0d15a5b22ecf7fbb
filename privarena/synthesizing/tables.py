"""From a user's table to synthetic.csv."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from generative import PFGuard, TableSchema
from generative.columns import Category
from generative.pfguard import fields_of
from generative.tables.fields import Field
from generative.tables.rules import listed
from generative.tables.specs import checked, kind_of
from privacy.errors import require_choice
from privacy.files import write_text
from privarena.auditing.columns import others
from privarena.auditing.fidelity import MOST_ROWS
from privarena.data.cells import as_text
from privarena.data.own_tables import SchemaFile, read_rows, read_schema, write_like
from privarena.data.tables import Table, folded, is_parquet, read_table, require_no_typo
from privarena.errors import UsageError
from privarena.synthesizing.fidelity import Comparison
from privarena.synthesizing.generators import fitted, note_for_owner


def synthesized(given: dict[str, Any], rows: int) -> tuple[PFGuard, Comparison]:
    schema, table, spelled = _read(given)
    _require_fitting(schema, table)
    names = [name for name, spec in schema.stated.items() if name != schema.label and kind_of(spec) != "id"]
    reference = read_rows(given["reference"], names, given.get("file_encoding"))[0] if "reference" in given else None
    ids = table[given["id"]].astype(str).to_numpy() if "id" in given else None
    generator = fitted(given, schema, rows, table, ids=ids, reference=reference)
    real = _as_read(table, fields_of(generator), schema)
    drawn: Any = generator.sample(rows, seed=given.get("seed", 0))
    written = drawn[list(spelled)].rename(columns=spelled)
    if is_parquet(given["input"]):
        write_like(given["input"], written, given["out"] / "synthetic.parquet")
    _write(written, given["out"])
    fairness = given.get("fairness", "balance") if schema.group or reference is not None else "none"
    return generator, Comparison(real, drawn, schema, fairness, by_person=ids is not None)


def more(given: dict[str, Any], generator: PFGuard, rows: int) -> None:
    _write(generator.sample(rows, seed=given.get("seed"), given=given["given"]), given["out"])


def _read(given: dict[str, Any]) -> tuple[TableSchema, pd.DataFrame, dict[str, str]]:
    """The schema; its columns and any ids; and, in the file's order, how the file spells each of the schema's."""
    stated = read_schema(given["schema"]) if "schema" in given else SchemaFile()
    roles: dict[str, Any] = {"label": given.get("label"), "group": given.get("group")}
    roles["rules"], person = listed(stated.rules) + given.get("rules", []), given.get("id")
    require_choice("keep", given.get("keep", "all"), ["all"])
    keeps_all, columns = stated.columns is None or "keep" in given, stated.columns or {}
    if "drop" in given and not keeps_all:
        raise UsageError("drop= is for a table with no list of columns. Leave them out of the schema's instead.")
    if any(
        folded(name) == folded(person or "") and kind_of(checked(name, spec)) != "id" for name, spec in columns.items()
    ):
        raise UsageError(
            f"The id column {person} must not be in the schema, or ids would be written. For fresh ids in its place, "
            "give it type: id."
        )
    needed = [*(columns or filter(None, (roles["label"], roles["group"]))), *filter(None, [person])]
    whole = read_table(given["input"], needed, encoding=given.get("file_encoding"), is_published=True)
    if whole.cells.empty:
        raise UsageError(f"{given['input']} has a header and no rows.")
    unlisted = others(whole, given.get("drop"), [*columns])
    if not needed:
        _require_header(whole)
    _require_closed_quotes(whole)
    if keeps_all:
        columns |= {name: {"type": "id"} if folded(name) == folded(person or "") else {} for name in unlisted}
    elif unlisted := [name for name in unlisted if folded(name) != folded(person or "")]:
        what = f"the schema leaves out {', '.join(unlisted)}; to have such columns learned, give keep=all"
        note_for_owner(len(unlisted), what)
    schema = TableSchema(columns, **roles)
    spelled = {name: whole.header[whole.place(name)] for name in sorted(schema.stated, key=whole.place)}
    return schema, whole.frame([*schema.stated, *filter(None, [person])]), spelled


def _as_read(table: pd.DataFrame, fields: dict[str, Field], schema: TableSchema) -> pd.DataFrame:
    """Some of the rows, with numbers and dates as the generator read them. Notes count what it couldn't read."""
    rows, found = np.random.default_rng(0).permutation(len(table))[:MOST_ROWS], {}
    for name, field in ((name, one) for name, one in fields.items() if one.kind != "id"):
        cells, is_category = table[name], field.kind == "category"
        unread, outside = field.strays(cells, ticks := field.read(cells))
        is_role = is_category and name in (schema.label, schema.group)
        effect = "their rows are left out" if is_role else "they count as missing"
        cause = "don't fit the schema" if name in schema.columns else f"can't be read as a {field.kind}"
        note_for_owner(unread, f"some cells of {name} {cause}, so {effect}")
        note_for_owner(outside, f"some cells of {name} are outside its bounds, so they count as the nearer one")
        if is_category and all(
            len(str(one)) == 2 for one in field.spec["values"][:-1] or "?"
        ):  # codes, as of countries
            what = f"some cells of {name} are NA, which counts as empty unless a schema lists it among the values"
            note_for_owner(int(((cells == "NA") & np.isnan(ticks)).sum()), what)
        own = cells.iloc[rows] if is_category else field.written(ticks[rows], may_be_empty=True)
        found[name] = own.reset_index(drop=True)
    return pd.DataFrame(found)


def _require_header(table: Table) -> None:
    """The first line is published with no noise. This catches most files in which it is a person's row."""
    for place, name in enumerate(table.header):
        if name and (not any(map(str.isalpha, name)) or "@" in name or name in table.cells[place].cat.categories):
            raise UsageError(
                f"The first line of {table.path} looks like a row, and a header is published as it is. Add a line of "
                "column names above it. If it is the header, name one of its columns, as with label=."
            )


def _require_closed_quotes(table: Table) -> None:
    """Between one row's stray quote and another's, all the rows would be read as one cell."""
    if is_parquet(table.path):
        return
    cells = [str(one) for _, own in table.cells.items() for one in own.cat.categories if "\n" in str(one)]
    for inner in (cell.split("\n")[1:-1] for cell in cells):
        if sum(line.count(table.separator) == len(table.header) - 1 for line in inner) > max(2, len(inner) / 2):
            raise UsageError(
                f"A quoted cell of {table.path} holds {len(inner):,} lines that look like rows, from {inner[0]!r} on. "
                "Remove the stray quote before them. If it is one cell, save the table as Parquet."
            )
    note_for_owner(len(cells), "some cells span several lines; if that isn't meant, a stray quote hides rows")


def _require_fitting(schema: TableSchema, table: pd.DataFrame) -> None:
    """Of the columns that the schema states in full."""
    for name, codes in schema.encode(table).items():
        column = schema.columns[name]
        is_odd = (codes == column.size - 1) & (table[name] != "")
        if is_odd.any() and (codes == column.size - 1).all():
            raise UsageError(f"No cell of {name} fits the schema. Check its values or bounds there.")
        if name in (schema.label, schema.group) and isinstance(column, Category):
            unused = [value for code, value in enumerate(column.labels()[:-1]) if code not in codes]
            require_no_typo(unused, table[name][is_odd].astype(str).unique())


def _write(table: pd.DataFrame, out: Path) -> None:
    table = table.rename(columns=as_text)
    for name in table.select_dtypes(["object", "string"]):
        table[name] = table[name].map({one: as_text(one) for one in table[name].dropna().unique()})
    write_text(out / "synthetic.csv", table.to_csv(index=False, lineterminator="\n"))
