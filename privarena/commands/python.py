"""`privarena.run`: the command's keys from Python, with its results as objects."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import TYPE_CHECKING, Any

from privacy.errors import PrivacyError
from privarena.commands.arguments import OTHER_NAME
from privarena.commands.run import execute
from privarena.errors import UsageError
from privarena.results import GROUPS, Result
from privarena.runner.overrides import quote

if TYPE_CHECKING:
    import pandas as pd

    from privacy import Report

_TAKE_LISTS = ("data.drop", "data.size", "data.sizes", "data.classes", "data.attributes", "model.hidden")


@dataclass(frozen=True)
class Sweep:
    """The `results` of one call, in the order of its jobs, and their `folder`. A notebook shows its report."""

    folder: Path
    results: list[Result]

    def __len__(self) -> int:
        return len(self.results)

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __getitem__(self, index: int) -> Result:
        return self.results[index]

    def __repr__(self) -> str:
        return f"Sweep({len(self)} results in {self.folder})"

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each job, with the columns of results.csv."""
        import pandas as pd

        from privarena.reports.rows import rows_of
        from privarena.reports.tables import line_of

        return pd.DataFrame(map(line_of, rows_of(self.results)))

    def privacy_report(self, result: Result | int) -> "Report | None":
        """That of the result's release, or None if it has no guarantee or an audit has refuted it."""
        from privarena.runner import store

        result = self[result] if isinstance(result, int) else result
        is_refuted = any(one.refuted for one in self.results if one.release == result.release)
        return (
            store.checked(self.folder / "store" / str(result.release)).claim()
            if result.privacy and not is_refuted
            else None
        )

    def _repr_html_(self) -> str:
        from privacy.reporting.render import framed
        from privarena.reports.page import page
        from privarena.reports.rows import distinct, rows_of
        from privarena.reports.totals import totals

        return framed(page(distinct(rows_of(self.results)), totals(self.results, self.folder), [], self.folder))


def run(
    *words: str, config_dir: str | os.PathLike[str] | None = None, multirun: bool | None = None, **keys: Any
) -> Sweep:
    """`privarena run`, from Python. It raises `UsageError` for a mistake; a job that fails has that in its result.

    >>> sweep = privarena.run(defense=["none", "disk"], epsilon=[1, 8], **{"data.held_out": 300}, out="outputs/first")
    >>> sweep.table[["defense", "epsilon", "accuracy", "verdict"]]

    Args:
        words: overrides as on the command line, such as "+defense.optimizer.momentum=0.9".
        config_dir: a folder of your own config groups.
        multirun: whether the folder holds a sweep, as with -m. By default it does if a key has a list.
        keys: the command's keys, where `__` may stand for a dot. A list is swept over, except for a key whose value is
            itself a list, such as `data.drop`. A tuple is always one value.
    """
    given, is_swept = list(words), False
    for key, value in ((key.replace("__", "."), value) for key, value in keys.items()):
        is_list = key in _TAKE_LISTS or OTHER_NAME.get(key) in _TAKE_LISTS
        value = value.tolist() if hasattr(value, "tolist") else "none" if value is None and key in GROUPS else value
        if key in GROUPS and isinstance(value, str) and "," in value:
            value = value.split(",")
        is_nested = isinstance(value, list) and any(isinstance(one, list | tuple) for one in value)
        sweeps = isinstance(value, list | range) and (not is_list or is_nested)
        given.append(f"{key}={','.join(map(_written, value if sweeps else [value]))}")
        is_swept |= sweeps
    try:
        return Sweep(
            *execute(given, is_swept if multirun is None else multirun, Path(config_dir) if config_dir else None)
        )
    except PrivacyError as error:
        raise UsageError(str(error)) from error


def _written(value: Any) -> str:
    """In Hydra's grammar. Text stays text, whatever it holds."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(one)}" for key, one in value.items()) + "}"
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        return text if text.isidentifier() and text.isascii() and text.lower() not in _WORDS else quote(text)
    if not isinstance(value, Number | None):
        raise UsageError(
            f"A key takes numbers, text and lists of them; got a {type(value).__name__}. A model or a defense of your "
            "own goes into a config folder: see docs/own.md."
        )
    return "null" if value is None else str(value).lower()


_WORDS = ("null", "true", "false", "inf", "nan")
