"""The columns of a table that is audited, as numbers and codes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from generative import discovery
from generative.columns import is_blank, spelling
from privarena.data.tables import Table, folded, read_table, table_of
from privarena.errors import UsageError

_MOST_CODES, _TEXT_WIDTH = 250, 48


def table(given: Any, name: str, needed: Sequence[str | None], encoding: str | None) -> Table:
    """From a file or a DataFrame."""
    wanted = [one for one in needed if one is not None]
    if isinstance(given, pd.DataFrame):
        found = table_of(given, name)
    elif isinstance(given, str | os.PathLike):
        found = read_table(Path(given).expanduser(), wanted, encoding=encoding)
    else:
        raise UsageError(f"{name} must be a DataFrame or a file; got {type(given).__name__}.")
    if found.frame(wanted or found.header[:1]).empty:
        raise UsageError(f"{found.path} has no rows.")
    return found


def listed(names: Any) -> list[Any]:
    """From a list, one column's number, or a text such as a,b or [a,b]."""
    if isinstance(names, str):
        return [one.strip() for one in (names[1:-1] if names[:1] + names[-1:] == "[]" else names).split(",")]
    return [names] if isinstance(names, int) else list(names or ())


def others(whole: Table, drop: str | Sequence[str] | None, taken: Sequence[str | None]) -> list[str]:
    """The names of the columns that are neither dropped nor `taken`."""
    dropped, known = listed(drop), set(map(folded, whole.header))
    left_out = {folded(one) for one in (*dropped, *filter(None, taken))}
    for name in (name for name in dropped if folded(name) not in known):
        whole.place(name)  # which says what is wrong
    return [name for name in whole.header if name and folded(name) not in left_out]


def texts(cells: pd.Series) -> np.ndarray:
    """One spelling for each value."""
    coded = pd.Categorical(cells)
    own = [*map(str, coded.categories), ""]
    first = {spelling(one): one for one in reversed(own)}
    return np.array([first[spelling(one)] for one in own], object)[coded.codes]


def numbers(name: str, cells: pd.Series, *, dates: bool = False) -> np.ndarray | None:
    """NaN where a cell is missing. None unless four fifths of the others are numbers, or dates if those are allowed."""
    coded = pd.Categorical(cells)
    distinct = pd.Series(coded.categories, dtype=object)
    values = pd.to_numeric(distinct, errors="coerce").to_numpy(float, copy=True)
    odd = np.array([place for place in np.flatnonzero(np.isnan(values)) if not is_blank(str(distinct[place]))], int)
    readable = np.isfinite(values).sum()
    for is_date in ([False, True] if dates else [False]) if len(odd) else ():
        some = distinct[odd[:: 1 + len(odd) // 300]]
        reader = discovery.reader_of(name, is_date, discovery.settled(name, some, is_date))
        if np.isfinite(reader.values(some)).mean() > 0.5:
            values = np.where(np.isnan(found := reader.values(distinct)), values, found)
            values /= np.where([str(one).endswith("%") for one in distinct], 100, 1)
            break
    read = np.isfinite(values[odd]).sum()
    return np.append(values, np.nan)[coded.codes] if readable + read >= 0.8 * (readable + len(odd)) > 0 else None


def codes(cells: pd.Series) -> np.ndarray:
    """Each value's place in sorted order. A missing cell is −1."""
    values, places = np.unique(texts(cells).astype(str), return_inverse=True)
    return np.where(np.array([*map(is_blank, values)])[places], -1, places)


def features(frame: pd.DataFrame) -> tuple[np.ndarray, list[str], list[bool]]:
    """The columns as numbers, their names, and whether each is a category. Rare categories are pooled, and a column
    with no frequent one, such as names, is left out."""
    found: dict[str, tuple[np.ndarray, bool]] = {}
    for name, cells in frame.items():
        if (values := numbers(name, cells, dates=True)) is not None:
            found[name] = np.where(np.isfinite(values), values, np.nan), False
        elif (counts := np.bincount((own := codes(cells)) + 1))[1:].max(initial=0) > 2:
            ranks = np.argsort(np.argsort(-counts, kind="stable"))
            found[name] = np.where(own < 0, np.nan, np.minimum(ranks[own + 1], _MOST_CODES)), True
    matrix = np.column_stack([one for one, _ in found.values()] or [np.empty((len(frame), 0))])
    return matrix, list(found), [is_category for _, is_category in found.values()]


def binned(values: np.ndarray, count: int) -> np.ndarray:
    """Codes from 1 by quantile, or one for each value if there are so few. A missing cell is 0."""
    known = values[np.isfinite(values)]
    starts = np.unique(known)
    if len(starts) > count:
        starts = np.unique([*np.quantile(known, np.arange(count) / count, method="lower"), starts[1]])
    return np.where(np.isfinite(values), np.searchsorted(starts, values, "right"), 0)


def row_keys(rows: np.ndarray) -> np.ndarray:
    return pd.util.hash_pandas_object(pd.DataFrame(rows), index=False).to_numpy()


def text_features(given: Sequence[str]) -> np.ndarray:
    """The main directions of the words' TF-IDF, and each text's length. No model has a part in them."""
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer

    words = TfidfVectorizer(token_pattern=r"\w+|\S", max_features=20_000).fit_transform(given)
    reduced = (
        TruncatedSVD(_TEXT_WIDTH, random_state=0).fit_transform(words)
        if words.shape[1] > _TEXT_WIDTH
        else words.toarray()
    )
    return np.column_stack([reduced, [*map(len, given)]])
