"""`data=table`: a user's table as records, by a stated schema or by one that each release learns."""

import codecs
import hashlib
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from generative import TableSchema, discovery
from generative.columns import MOST_VALUES, AmbiguousCellError, Category, Column, Number, column, is_blank, spelling
from generative.schema import MOST_CELLS
from privacy.counts import Counter
from privacy.errors import require_probability
from privarena.data.features import Encoding, TableRecords
from privarena.data.own import path_of
from privarena.data.own_tables import SchemaFile, read_schema
from privarena.data.records import Records, Source
from privarena.data.tables import folded, read_table
from privarena.errors import UsageError, suggestion
from privarena.settings import quote

_TOO_MANY: dict[str, Any] = {"values": []}
_FITTED = (
    "each column's range or values, and so the model's shape and every record's encoding (state them in data.schema)"
)
_REUSED = "The schema was learned by an earlier release. If that was of the same people, its ε adds to this one's."


@dataclass(frozen=True)
class RawTable:
    """A table's cells, with what is `stated` of each column. `share` of a budget goes to the rest; None is by its
    size."""

    frame: pd.DataFrame
    stated: dict[str, Any]
    label: str
    group: str | None
    share: float | None
    unencoded: bytes  # a digest of the columns that the source's own encoding leaves out

    @property
    def open(self) -> dict[str, Any]:
        return {name: spec for name, spec in self.stated.items() if discovery.is_open(spec)}

    def learned(self, train: Records, counter: Counter) -> dict[str, Any]:
        """An encoding that owes nothing to any record but through `counter`."""
        assert isinstance(train, TableRecords)
        is_class = train.encoding.target is None
        found = discovery.discover(
            self.frame.iloc[train.rows.numpy()], self.open, counter, self.label if is_class else None
        )
        columns = {
            name: found.get(name, spec) for name, spec in self.stated.items() if name in found or name not in self.open
        }
        if self.label not in columns:
            raise UsageError(
                f"{len(train):,} rows are too few to learn the classes of {self.label} at this ε. List them with "
                "data.classes=[A,B], or raise epsilon."
            )
        if len(columns) == 1:  # a model needs an input. A note says that too little was learned.
            columns = {name: columns.get(name) or discovery.vague() for name in self.stated}
        return {"encoding": "scaled", "learned": True, "columns": columns, "label": self.label, "group": self.group}

    def encoded(self, source: Source, spec: Mapping[str, Any]) -> Source:
        """The rows of `source`, each read again from its own cells under another encoding.

        A label that doesn't fit it becomes the class "other", the first class, or the centre of its range. Dropping its
        row would change the number of records, which is published.
        """
        encoding, old = Encoding(spec), source.records
        assert isinstance(old, TableRecords)
        label, notes, names = encoding.label, encoding.strays(self.frame), dict(source.names)
        if absent := [name for name in self.stated if name not in encoding.columns]:
            notes.append(f"Left out, as none of their values is frequent enough to be learned: {', '.join(absent)}.")
        if 3 * (len(absent) + sum(map(discovery.is_vague, spec["columns"].values()))) > len(self.stated):
            notes.append("There are too few rows to learn much of the schema at this ε. State it with data.schema.")
        if len(old) < len(self.frame):
            notes.append(f"{len(self.frame) - len(old):,} rows have no label or no group, and are left out.")
        cells = self.frame[label.name].iloc[old.rows.numpy()]
        if isinstance(label, Number):
            values, centre = label.values(cells), (encoding.target or (0, 1))[0]
            labels, unfit, fate = (
                torch.from_numpy(np.nan_to_num(values, nan=centre)).float(),
                np.isnan(values),
                f"{centre:g}.",
            )
        else:
            codes, names["class"] = label.encode(cells), label.labels()[:-1]
            rest, unfit = names["class"].index("other") if "other" in names["class"] else 0, codes == label.size - 1
            labels = torch.from_numpy(np.where(unfit, rest, codes))
            fate = f"{names['class'][rest]}. To keep a rare class, list them all with data.classes=[A,B]."
        if unfit.any():
            notes.append(f"{unfit.sum():,} labels don't fit what could be learned, and count as {fate}")
        records = TableRecords(encoding, encoding.compact(self.frame), old.rows, labels, old.groups)
        own: dict[str, Any] = {"encoding": dict(spec), "names": names, "target": encoding.target, "notes": notes}
        return replace(source, records=records, classes=len(names.get("class", "1")), uncovered=(), raw=None, **own)


def table(
    file: str | None,
    label: str | None,
    root: str | None = None,
    schema: str | None = None,
    group: str | None = None,
    drop: list[str] | None = None,
    encoding: str = "scaled",
    classes: list[Any] | None = None,
    file_encoding: str | None = None,
    schema_share: float | str | None = None,
    calibrate: bool = False,
    task: str = "classification",
) -> Source:
    """What the schema leaves open is read off the data, outside any ε. With a `schema_share`, the defenses that can do
    so learn it again, with noise."""
    path = path_of(file, root, "table")
    if label is None:
        raise UsageError("data=table needs data.label, the column to predict.")
    with suppress(LookupError, TypeError):  # as anyone would try
        file_encoding, encoding = codecs.lookup(encoding).name, "scaled"
    share = None if schema_share in (None, "auto") else require_probability("data.schema_share", schema_share)
    given = read_schema(path_of(schema, root, "table")) if schema else SchemaFile()
    frame, stated = _read(path, given, str(label), drop, file_encoding)
    label, group = _named("label", str(label), stated), None if group is None else _named("group", str(group), stated)
    if label == group:
        raise UsageError("data.label and data.group must be different columns.")
    if classes is not None:
        stated[label] = {"values": classes}
    for name, kind in ((group, "category"), (label, "number" if task == "regression" else "category")):
        if name and discovery.is_open(stated[name]):
            stated[name] = dict(stated[name]) | {"type": kind}
        elif name and ("values" in stated[name]) != (kind == "category"):
            remedy = "values, or data.task=regression" if kind == "category" else "a min and a max"
            raise UsageError(
                f"{name} must be a {kind}. Give it {remedy}." if name == label else f"{name} needs values."
            )
    specs = {name: _fitted(name, frame[name], own) if discovery.is_open(own) else own for name, own in stated.items()}
    is_open, learns = any(map(discovery.is_open, stated.values())), schema_share is not None and encoding == "scaled"
    _require_usable(specs, label, group, drop, learns)
    columns = {name: spec for name, spec in specs.items() if spec and spec is not _TOO_MANY}
    layout = Encoding({"encoding": encoding, "columns": columns, "label": label, "group": group})
    source = _source(layout, frame, group, calibrate)
    if task == "regression" and discovery.is_open(stated[label]):
        _require_one_reading(layout.label, frame[label], stated[label])
    if given.is_learned:
        source = replace(source, caveats=[_REUSED])
    if given.rules:
        source = replace(
            source, notes=[*source.notes, "The schema's rules are for privarena synthesize, not for runs."]
        )
    if not is_open:
        return replace(source, table=TableSchema(columns, label=label, group=group) if encoding == "bins" else None)
    unique = [frame[name] for name, spec in specs.items() if spec is _TOO_MANY]
    digests = (hashlib.sha256(pd.util.hash_pandas_object(one).to_numpy().data).digest() for one in unique)
    stated_too = repr(stated).encode() if schema or classes else b""
    raw = RawTable(frame, stated, label, group, share, b"".join(digests) + stated_too) if learns else None
    return replace(source, uncovered=[_FITTED], raw=raw)


def _read(path: Path, schema: SchemaFile, label: str, drop: Any, encoding: str | None) -> tuple[pd.DataFrame, Any]:
    """Columns with no name, as pandas writes its index, are left out."""
    stated: dict[str, Any] = schema.columns or {}
    stated = {name: spec if spec not in ("", "null", "~") else {} for name, spec in stated.items()}
    dropped = [folded(str(one)) for one in np.ravel(drop or [])]
    whole = read_table(path, [name for name in stated if folded(name) not in dropped] or [label], encoding=encoding)
    stated = stated or {name: {} for name in whole.header if name}
    if absent := set(dropped) - set(map(folded, stated)):
        raise UsageError(f"data.drop names {min(absent)}, which is no column.{suggestion(min(absent), stated)}")
    stated = {name: spec for name, spec in stated.items() if folded(name) not in dropped}
    for name, spec in stated.items():
        if not isinstance(spec, Mapping):
            raise UsageError(f"The column {name} needs values, or a min and a max, or {{}} to have them learned.")
        if discovery.is_open(spec):
            discovery.require_valid(name, spec)
    if (frame := whole.frame(stated)).empty:
        raise UsageError(f"{path} has a header and no rows.")
    return frame, stated


def _named(role: str, given: str, names: Mapping[str, Any]) -> str:
    for name in (name for name in names if folded(name) == folded(given)):
        return name
    raise UsageError(f"data.{role}={given} is none of the columns in use.{suggestion(given, names)}")


def _require_usable(specs: Mapping[str, Any], label: str, group: str | None, drop: Any, learns: bool) -> None:
    for name in filter(None, (label, group)):
        if specs[name] is None:
            raise UsageError(f"{name} has no readable cell.")
        if specs[name] is _TOO_MANY or len(specs[name].get("values", ())) > MOST_CELLS:
            raise UsageError(
                f"{name} has too many different values for a class or a group: the limit is {MOST_CELLS}, and half of "
                "the rows." + " To predict a quantity, add data.task=regression." * (name == label)
            )
    if len(specs[label].get("values", "01")) < 2:
        raise UsageError(f"{label} must have 2 classes or more.")
    if (unique := [name for name, spec in specs.items() if spec is _TOO_MANY]) and not learns:
        names = [*map(str, np.ravel(drop or [])), *unique]
        quoted = (one if one.isidentifier() and one.isascii() else quote(one) for one in names)
        listed = shlex.quote(f"data.drop=[{','.join(quoted)}]")
        raise UsageError(f"{', '.join(unique)}: too many different values for a category. Give {listed}.")


def _require_one_reading(label: Column, cells: pd.Series, stated: Mapping[str, Any]) -> None:
    """Which rows have a label must not depend on what the other rows say of its spelling."""
    if "decimal" not in stated and "decimal" in label.spec() and label.strays(cells)[0]:
        raise UsageError(
            f"The cells of {label.name} differ in their decimal mark. Give it decimal: '.' or ',' in a schema."
        )


def _source(layout: Encoding, frame: pd.DataFrame, group: str | None, calibrate: bool) -> Source:
    """Without the rows whose label or group is missing."""
    roles = {"class": layout.label} | ({"group": layout.columns[group]} if group else {})
    codes, notes, known = {}, layout.strays(frame), np.ones(len(frame), bool)
    for one in layout.columns.values():
        if (is_missing := (own := one.encode(frame[one.name])) == one.size - 1).all():
            raise UsageError(f"No cell of {one.name} fits the schema. Check its values or bounds there.")
        if one in roles.values():
            codes[one], known = own, known & ~is_missing
            notes += _left_out(one, frame[one.name], is_missing)
    if isinstance(label := layout.label, Number):
        labels = torch.from_numpy(label.values(frame[label.name]).clip(*label.bounds)).float()
    else:
        labels = torch.from_numpy(codes[label])
    rows, groups = (
        torch.from_numpy(known.nonzero()[0]),
        torch.from_numpy(codes[roles["group"]])[known] if group else None,
    )
    records = TableRecords(layout, layout.compact(frame), rows, labels[known], groups)
    names = {role: one.labels()[:-1] for role, one in roles.items() if isinstance(one, Category)}
    described: dict[str, Any] = {"encoding": layout.spec, "calibrates": calibrate, "target": layout.target}
    return Source(records, len(names.get("class", "1")), names=names, notes=notes, is_own=True, **described)


def _left_out(role: Column, cells: pd.Series, is_missing: np.ndarray) -> list[str]:
    (unread, outside), missing = role.strays(cells), is_missing.sum()
    if unread > len(cells) / 20:
        example = next(one for one in map(str, cells[is_missing]) if not is_blank(one))
        raise UsageError(f"{unread:,} cells of {role.name} aren't among the schema's values, such as {example!r}.")
    notes = {
        f"{missing:,} cells of {role.name} are empty or don't fit, so their rows are left out.": missing,
        f"{outside:,} cells of {role.name} are outside its bounds, and count as the nearer one.": outside,
    }
    return [note for note, applies in notes.items() if applies]


def column_of_cells(name: str, cells: pd.Series) -> Column | None:
    """A number or a category, read off `cells` with no noise. None if they are empty, or nearly all differ."""
    spec = _fitted(name, cells, {})
    return column(name, spec) if spec and spec is not _TOO_MANY else None


def _fitted(name: str, cells: pd.Series, stated: Mapping[str, Any]) -> dict[str, Any] | None:
    """With no noise."""
    distinct = [one for one in cells.unique() if not is_blank(str(one))]
    if not distinct:
        return None
    kind, given = discovery.stated_type(stated), {key: one for key, one in stated.items() if key != "type"}
    few = {spelling(text): text for text in map(str, reversed(distinct[: 20 * MOST_VALUES]))}
    if kind in ("number", "date") or (kind is None and len(few) > 2):
        own = pd.Series(distinct, dtype=object)
        for is_date in [False, True] if kind is None else [kind == "date"]:
            try:
                spec = _spanning(name, own, is_date, given)
            except AmbiguousCellError:
                spec = _spanning(name, own, is_date, discovery.settled(name, own, is_date) | given)
            if spec:
                return spec
        if kind:
            raise UsageError(f"Most cells of {name} can't be read as a {kind}, such as {str(distinct[0])!r}.")
    if len(few) > MOST_VALUES or (len(few) > 20 and len(few) > len(cells) / 2):
        return _TOO_MANY
    values = [one for one in sorted(few.values(), key=spelling) if not (one.lstrip("-").isdecimal() and len(one) > 15)]
    return Category(name, {"values": values}).spec() if values else _TOO_MANY


def _spanning(name: str, cells: pd.Series, is_date: bool, given: Mapping[str, Any]) -> dict[str, Any] | None:
    reader = discovery.reader_of(
        name, is_date, {key: one for key, one in given.items() if key not in ("min", "max")}, is_strict=True
    )
    if np.isfinite(reader.values(cells[:200])).mean() <= 0.8:
        return None
    found = reader.values(cells)
    spec = reader.spanning(found[np.isfinite(found)]) | dict(given)
    is_small = not is_date and max(abs(float(spec[end])) for end in ("min", "max")) <= 1
    if is_small and any("%" in str(one) for one in cells):  # stated bounds of that size would mean fractions
        spec["knots"] = [spec["min"], spec["max"]]
    return spec
