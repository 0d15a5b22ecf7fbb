"""Public tables as records. A row's features are its columns' codes, one-hot, apart from the label."""

import gzip
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from generative import TableSchema
from privarena.data.files import located
from privarena.data.records import Records, Source
from privarena.errors import UsageError

_BIOPSY = {"radius": 40, "texture": 50, "perimeter": 300, "area": 5000, "smoothness": 0.3, "compactness": 1.2}
_BIOPSY |= {"concavity": 1.5, "concave points": 0.3, "symmetry": 0.7, "fractal dimension": 0.25}  # round upper bounds
_ADULT = "age workclass fnlwgt education education-num marital-status occupation relationship race sex"
_ADULT += " capital-gain capital-loss hours-per-week native-country income"


def as_records(table: pd.DataFrame, schema: TableSchema) -> Records:
    codes = schema.encode(table)
    parts = [
        F.one_hot(torch.from_numpy(codes[name]), one.size)
        for name, one in schema.columns.items()
        if name != schema.label
    ]
    return labelled(parts, codes, schema)


def labelled(parts: list[torch.Tensor], codes: dict[str, np.ndarray], schema: TableSchema) -> Records:
    """`parts` side by side as features, without the rows whose label or group is missing."""
    labels = torch.from_numpy(codes[str(schema.label)])
    groups = torch.from_numpy(codes[schema.group]) if schema.group else None
    known = (labels < schema.classes) & (True if groups is None else groups < schema.groups)
    features = torch.cat([part.float() for part in parts], 1)
    return Records(features, labels, groups).take(torch.where(known)[0].tolist())


def codes_of(records: Records, schema: TableSchema) -> dict[str, np.ndarray]:
    sizes, features = {name: one.size for name, one in schema.columns.items() if name != schema.label}, records.tensor
    codes = {
        name: part.argmax(1).numpy() for name, part in zip(sizes, features.split(list(sizes.values()), 1), strict=True)
    }
    return codes | {str(schema.label): records.labels.numpy()}


def as_table(records: Records, schema: TableSchema) -> pd.DataFrame:
    """Rows that fall in the same bins."""
    return schema.decode(codes_of(records, schema), np.random.default_rng(0))


def adult(columns: Mapping[str, Any], group: str | None, url: str, root: str | None, offline: bool) -> Source:
    """UCI's census table (Becker and Kohavi), from adult.data and adult.test, gzipped or not."""
    schema, parts = TableSchema(columns, label="income", group=group), []
    for name in ("adult.data", "adult.test"):
        zipped = Path(str(root)).expanduser() / f"{name}.gz"
        path = zipped if zipped.is_file() else located(name, root, url + name, offline)
        try:
            table = pd.read_csv(path, names=_ADULT.split(), comment="|", skipinitialspace=True, dtype=str, nrows=10**6)
        except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UsageError(f"{path} is damaged ({error}). Replace it.") from error
        parts.append(as_records(table.assign(income=table["income"].str.rstrip(".")), schema))
        if not len(parts[-1]):
            raise UsageError(f"{path} holds no row of the Adult table.")
    return Source(parts[0], schema.classes, parts[1], table=schema)


def breast_cancer(root: str | None = None) -> Source:
    """scikit-learn's 569 biopsies (Wolberg, Street and Mangasarian, UCI)."""
    from sklearn.datasets import load_breast_cancer

    table = load_breast_cancer(as_frame=True).frame
    columns: dict[str, Any] = {f"worst {name}": {"min": 0, "max": most, "bins": 9} for name, most in _BIOPSY.items()}
    schema = TableSchema(columns | {"target": {"values": [0, 1]}}, label="target")
    return Source(as_records(table, schema), 2, table=schema)
