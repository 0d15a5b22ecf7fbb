"""`privarena synthesize`: synthetic records, their generator and its report, from a user's table or images."""

import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from privacy.errors import require_count
from privarena.commands import arguments
from privarena.errors import UsageError

_TABLE = ("schema", "label", "group", "id", "drop", "keep", "rules", "file_encoding")
_IMAGES = ("classes", "groups", "size", "pixels")
_DRAWING = ("generator", "out", "rows", "seed", "classes", "groups")
_KINDS = {
    arguments.count: ("rows", "teachers", "components", "steps", "seed", "insecure_noise_seed"),
    arguments.number: ("epsilon", "delta", "budget"),
    arguments.path: ("input", "schema", "reference", "ledger", "generator"),
    arguments.folder: ("out", "confidential"),
    arguments.flag: ("secure_mode",),
    arguments.word: (
        "label",
        "group",
        "id",
        "drop",
        "keep",
        "classes",
        "groups",
        "size",
        "form",
        "fairness",
        "file_encoding",
    ),
    lambda key, text: text.split(";"): ("rules",),
    lambda key, text: tuple(arguments.number(key, end) for end in arguments.names(key, text)): ("pixels",),
}
_GIVEN, _ROWS = "given.", 10_000


def run(words: Sequence[str]) -> int:
    given = arguments.settings([word for word in words if not word.startswith(_GIVEN)], _KINDS, "synthesize")
    values = [word.removeprefix(_GIVEN).partition("=") for word in words if word.startswith(_GIVEN)]
    if not all(equals for _, equals, _ in values) or len({name.casefold() for name, *_ in values}) < len(values):
        raise UsageError("Give each column one value, as given.COLUMN=VALUE.")
    rows = require_count("rows", given.get("rows", _ROWS))
    require_count("seed", given.get("seed", 0), least=0)
    if "generator" in given:
        _draw(given, {name: value for name, _, value in values}, rows)
    elif values:
        raise UsageError("given.COLUMN is for drawing from a saved generator. Fit one first, then give generator=DIR.")
    else:
        _fit(given, rows)
    return 0


def _fit(given: dict[str, Any], rows: int) -> None:
    arguments.require_keys(given, ("input", "epsilon", "out"), "input=people.csv epsilon=1 out=DIR")
    source, out = given["input"], given["out"]
    if not source.exists():
        raise UsageError(f"There is no file or folder {source}.")
    is_table = source.is_file() and source.suffix.lower() not in (".npz", ".npy")
    if wrong := given.keys() & (_IMAGES if is_table else _TABLE):
        raise UsageError(f"{min(wrong)}= is for {'images' if is_table else 'tables'}, and {source} isn't such.")
    if (public := given.get("reference")) and (_is_within(public, source) or _is_within(source, public)):
        raise UsageError("reference must be apart from input: it gets no noise, so it must be public.")
    confidential = _confidential(given)
    from privarena.synthesizing import folder, images, tables

    make: Any = partial((tables if is_table else images).synthesized, given, rows)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            generator, comparison = folder.alone_in(out, confidential, given, make)
        print(_summary(generator.report))
        print(f"\nWrote {rows:,} records to {_file(out)}, with the generator and privacy.html. ε covers them all.")
    finally:  # what was charged stays so, whether or not anything came of it
        if "ledger" in given and given["ledger"].exists():
            from privarena.reports import ledger_total

            print(ledger_total(given["ledger"], given.get("delta", 1e-5)))
    for warning in caught:
        print(f"Warning: {warning.message}", file=sys.stderr)
    if comparison:
        print(f"\n{comparison.publish(confidential)}")


def _draw(given: dict[str, Any], values: dict[str, str], rows: int) -> None:
    arguments.require_keys(given, ["out"], "generator=outputs/people rows=1000 out=outputs/more")
    if wrong := given.keys() - _DRAWING:
        raise UsageError(
            f"{min(wrong)}= is for fitting a generator. Drawing from a saved one reads no real data and spends no ε, "
            "so leave it out."
        )
    from generative import PFGuard, TableSchema, storage
    from privarena.synthesizing import folder, images, tables

    saved, out = given["generator"], given["out"]
    generator = PFGuard.load(saved.parent if saved.name == storage.FILE else saved)
    is_table = isinstance(generator.schema, TableSchema)
    if is_table and (wrong := given.keys() & _IMAGES):
        raise UsageError(f"{min(wrong)}= is for images, and {saved} makes tables.")
    if values and not is_table:
        raise UsageError(f"given.COLUMN is for tables, and {saved} makes images.")
    draw = partial((tables if is_table else images).more, given | {"given": values}, generator, rows)
    folder.alone_in(out, None, given, lambda: (generator, draw()))
    print(_summary(generator.report))
    print(f"\nWrote {rows:,} records to {_file(out)}, with privacy.html. Nothing more was spent.")


def _summary(report: object) -> str:
    """Its headline, summary and warnings, which come before its first section."""
    return str(report).split("\n\nAbout\n")[0]


def _confidential(given: dict[str, Any]) -> Path:
    """Beside `out`, so that `out` can be shared whole."""
    out = given["out"] if given["out"].name not in ("", "..") else given["out"].resolve()
    found = given.get("confidential") or out.parent / f"{out.name}-confidential"
    if _is_within(found, out):
        raise UsageError("confidential must be a folder outside out, which holds only what may be shared.")
    nearest = next(one for one in (found.resolve(), *found.resolve().parents) if one.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"Confidential files can't be written to {found}. Name another folder with confidential=DIR.")
    return found


def _is_within(inner: Path, outer: Path) -> bool:
    return inner.resolve().is_relative_to(outer.resolve())


def _file(out: Path) -> Path:
    return min(out.glob("synthetic.*"))
