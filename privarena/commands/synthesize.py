"""`privarena synthesize`: synthetic records, their generator and its report, from a user's table or images."""

import hashlib
import io
import math
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from privacy.errors import require_count
from privacy.files import replacing, require_space, sha256, write_text
from privarena.commands import arguments
from privarena.errors import UsageError

if TYPE_CHECKING:
    from generative import PFGuard

_TABLE, _IMAGES = ("schema", "label", "group", "id", "file_encoding"), ("classes", "groups", "size", "pixels")
_KINDS = {
    arguments.count: ("rows", "teachers", "components", "steps", "seed", "insecure_noise_seed"),
    arguments.number: ("epsilon", "delta", "budget"),
    arguments.path: ("input", "schema", "reference", "ledger"),
    arguments.folder: ("out",),
    arguments.flag: ("secure_mode",),
    arguments.word: ("label", "group", "id", *_IMAGES, "form", "fairness", "file_encoding"),
}
_GENERATOR, _NOT_ASKED = "generator.safetensors", ("out", "ledger", "budget", "rows")
_WRITTEN = ("synthetic.*", "samples.png", _GENERATOR, "privacy.json", "privacy.html")
_ROWS = 10_000


def run(words: Sequence[str]) -> int:
    given = arguments.settings(words, _KINDS, "synthesize")
    arguments.require_keys(given, ("input", "epsilon", "out"), "input=people.csv schema=schema.yaml epsilon=1 out=DIR")
    source, out, rows = given["input"], given["out"], require_count("rows", given.get("rows", _ROWS))
    if not source.exists():
        raise UsageError(f"There is no file or folder {source}.")
    is_table = source.is_file() and source.suffix.lower() not in (".npz", ".npy")
    if wrong := given.keys() & (_IMAGES if is_table else _TABLE):
        raise UsageError(f"{min(wrong)}= is for {'images' if is_table else 'tables'}, and {source} isn't such.")
    if (public := given.get("reference")) and any(
        a.resolve().is_relative_to(b.resolve()) for a, b in ((public, source), (source, public))
    ):
        raise UsageError("reference must be apart from input: it gets no noise, so it must be public.")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            generator, written = _alone_in(out, given, partial(_table if is_table else _images, given, rows))
        print(str(generator.report).split("\n\nGuarantee")[0])
        print(f"\nWrote {rows:,} records to {out / written}, with the generator and privacy.html. ε covers them all.")
    finally:  # what was charged stays so, whether or not anything came of it
        if "ledger" in given and given["ledger"].exists():
            from privarena.reports import ledger_total

            print(ledger_total(given["ledger"], given.get("delta", 1e-5)))
    for warning in caught:
        print(f"Warning: {warning.message}", file=sys.stderr)
    return 0


def _alone_in(out: Path, given: dict[str, Any], make: Callable[[], tuple["PFGuard", str]]) -> tuple["PFGuard", str]:
    """Run `make` with the folder locked. While it is unfinished, the folder holds a hash of what was asked for."""
    from privarena.runner.identity import contents, forget

    forget()
    asked = {
        key: contents(one) if isinstance(one, Path) and one.exists() else one
        for key, one in given.items()
        if key not in _NOT_ASKED
    }
    request, marker = hashlib.sha256(repr(sorted(asked.items())).encode()).hexdigest(), out / ".unfinished"
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", timeout=0):
            is_resumed = marker.exists() and marker.read_text() == request
            if (taken := [path for name in _WRITTEN for path in out.glob(name)]) and not is_resumed:
                raise UsageError(
                    f"{taken[0]} is there already. Choose another folder; each run spends its ε anew. More records "
                    f"from a saved generator are free, in Python: generative.PFGuard.load({str(out)!r}).sample(1000)"
                )
            write_text(marker, request)
            try:
                generator, written = make()
                files = {path.name: sha256(path) for name in _WRITTEN[:3] for path in sorted(out.glob(name))}
                for name in _WRITTEN[3:]:
                    generator.report.extended(files=files).save(out / name)
                marker.unlink()
            finally:
                if not (out / _GENERATOR).exists():
                    marker.unlink(missing_ok=True)
                (out / ".lock").unlink(missing_ok=True)
    except Timeout as error:
        raise UsageError(f"Another command is writing to {out}. Wait for it, or choose another folder.") from error
    finally:
        if is_new and not any(out.iterdir()):
            out.rmdir()
    return generator, written


def _fitted(given: dict[str, Any], schema: Any, rows: int, *data: Any, **more: Any) -> "PFGuard":
    from generative import PFGuard
    from privarena.defenses.guarantees import record

    if (given["out"] / _GENERATOR).exists():
        print(f"Finishing from the generator in {given['out']}, which spends nothing.", file=sys.stderr)
        generator = PFGuard.load(given["out"])
        if (generator.report.epsilon or math.inf) > given["epsilon"] + 1e-3:
            raise UsageError(f"{given['out'] / _GENERATOR} has a larger ε than this command's. Choose another folder.")
        if given.get("ledger"):
            record(generator.report.to_dict()["ledger"], given["ledger"], given.get("budget"), generator.report.delta)
        return generator
    (generator := _generator(given, schema, rows).fit(*data, **more)).save(given["out"])
    return generator


def _generator(given: dict[str, Any], schema: Any, rows: int) -> "PFGuard":
    """Whatever could still go wrong is tried here, before any privacy is spent."""
    from generative import PFGuard
    from generative.pfguard import require_drawable
    from privarena.defenses.guarantees import Guaranteed

    require_drawable(schema, rows)
    keys = ("epsilon", "delta", "form", "teachers", "fairness", "components", "steps", "seed", "insecure_noise_seed")
    options = {key: given[key] for key in keys if key in given}
    options["secure_mode"] = given.get("secure_mode", False)
    PFGuard(schema, **options)
    terms = Guaranteed(
        epsilon=given["epsilon"], delta=given.get("delta", 1e-5), ledger=given.get("ledger"), budget=given.get("budget")
    )
    terms.check_ledger()
    width = 12 * len(schema.columns) if hasattr(schema, "columns") else math.prod(schema.shape)
    require_space(given["out"], rows * width + (4 << 20))
    return PFGuard(schema, ledger=terms.file(), **options)


def _table(given: dict[str, Any], rows: int) -> tuple["PFGuard", str]:
    from privarena.data.own_tables import NO_SCHEMA, is_parquet, read_columns, read_rows, write_like

    if "schema" not in given:
        raise UsageError(NO_SCHEMA)
    from generative import TableSchema
    from privarena.data.cells import as_text
    from privarena.data.tables import folded, require_no_typo

    schema = TableSchema(read_columns(given["schema"]), label=given.get("label"), group=given.get("group"))
    if (person := given.get("id")) and folded(person) in map(folded, schema.columns):
        raise UsageError(f"The id column {person} must not be in the schema, or ids would be written.")
    table, spelled = read_rows(given["input"], [*schema.columns, *filter(None, [person])], given.get("file_encoding"))
    if table.empty:
        raise UsageError(f"{given['input']} has a header and no rows.")
    for name, codes in schema.encode(table).items():
        is_odd = (codes == schema.columns[name].size - 1) & (table[name] != "")
        if is_odd.any() and (codes == schema.columns[name].size - 1).all():
            raise UsageError(f"No cell of {name} fits the schema. Check its values or bounds there.")
        if name in (schema.label, schema.group):
            unused = [value for code, value in enumerate(schema.columns[name].labels()[:-1]) if code not in codes]
            require_no_typo(unused, table[name][is_odd].astype(str).unique())
        effect = "their rows are left out" if name in (schema.label, schema.group) else "they count as missing"
        unread, outside = schema.columns[name].strays(table[name])
        _note(unread, f"some cells of {name} don't fit the schema, so {effect}")
        _note(outside, f"some cells of {name} are outside its bounds, so they count as the nearer one")
    reference = (
        read_rows(given["reference"], [one.name for one in schema.others], given.get("file_encoding"))[0]
        if "reference" in given
        else None
    )
    generator = _fitted(
        given, schema, rows, table, ids=table[person].astype(str).to_numpy() if person else None, reference=reference
    )
    drawn: Any = generator.sample(rows, seed=given.get("seed", 0))
    drawn = drawn[[name for name in spelled if name != person]].rename(columns=spelled)
    if is_parquet(given["input"]):
        write_like(given["input"], drawn, given["out"] / "synthetic.parquet")
    drawn = drawn.rename(columns=as_text)
    for name in drawn.select_dtypes(["object", "string"]):
        drawn[name] = drawn[name].map({one: as_text(one) for one in drawn[name].dropna().unique()})
    write_text(given["out"] / "synthetic.csv", drawn.to_csv(index=False, lineterminator="\n"))
    return generator, "synthetic.csv"


def _images(given: dict[str, Any], rows: int) -> tuple["PFGuard", str]:
    import numpy as np

    from generative import ImageSchema
    from generative.schema import MOST_PIXELS
    from privarena.data.own_images import Pictures, from_arrays, from_folders
    from privarena.tasks.utility.fidelity import grid

    classes, groups = (_names(key, given.get(key)) for key in ("classes", "groups"))
    if not (size := re.fullmatch(r"(\d{1,4})x(\d{1,4})(?:x([13]))?", given.get("size", "28x28").lower())):
        raise UsageError("size must be HEIGHTxWIDTH, or HEIGHTxWIDTHx3 for colour.")
    if not 4 <= np.prod(shape := (int(size[3] or 1), int(size[1]), int(size[2]))) <= MOST_PIXELS:
        raise UsageError(f"size can give 4 to {MOST_PIXELS:,} values, as 64x64x3 does.")

    def read(path: Path, classes: list[str], groups: list[str]) -> Pictures:
        found = from_folders(path, classes, shape) if path.is_dir() else from_arrays(path, classes, groups)
        for cause, count in found.left_out.items():
            _note(count, f"some records of {path.name} {cause} are left out")
        if not len(found.images):
            raise UsageError(f"{path} holds no image of the listed classes{' and groups' * bool(groups)}.")
        return found

    if given["input"].is_dir() and (not classes or groups):
        raise UsageError("Folders need classes=A,B,..., as their names may be private. Groups need an .npz file.")
    if "size" in given and not given["input"].is_dir():
        raise UsageError("size= is for folders of images. Arrays keep their own.")
    found = read(given["input"], classes, groups)
    reference = read(given["reference"], [], []).images if "reference" in given else None
    usual = "0,255" if found.images.dtype.kind in "iu" else "0,1"
    pixels: Any = tuple(arguments.number("pixels", end) for end in given.get("pixels", usual).split(","))
    schema = ImageSchema(found.images.shape[1:], len(classes) or 1, len(groups) or 1, pixels)
    generator = _fitted(
        given, schema, rows, found.images, found.labels, groups=found.groups, ids=found.ids, reference=reference
    )
    drawn = generator.sample(rows, seed=given.get("seed", 0))
    images = (
        (drawn.images.round() if found.images.dtype.kind in "biu" else drawn.images).numpy().astype(found.images.dtype)
    )
    arrays: dict[str, Any] = {"images": images, **({"labels": np.array(classes)[drawn.labels]} if classes else {})}
    arrays |= {} if drawn.groups is None else {"groups": np.array(groups)[drawn.groups]}
    arrays = {
        name: own.astype(int) if own.dtype.kind == "U" and np.char.isdecimal(own).all() else own
        for name, own in arrays.items()
    }
    np.savez_compressed(packed := io.BytesIO(), **arrays)
    for name, contents in (
        ("synthetic.npz", packed.getvalue()),
        ("samples.png", grid((drawn.images - pixels[0]) / (pixels[1] - pixels[0]), drawn.labels)),
    ):
        with replacing(given["out"] / name) as file:
            file.write(contents)
    return generator, "synthetic.npz"


def _names(key: str, text: str | None) -> list[str]:
    """A list, or a count that stands for 0, 1, and so on."""
    names = [] if text is None else [name.strip() for name in text.strip("[]").split(",")]
    names = list(map(str, range(min(int(names[0]), 1000)))) if len(names) == 1 and names[0].isdecimal() else names
    if not all(names) or len({name.casefold() for name in names}) < len(names):
        raise UsageError(f"{key} must be different names with commas between them, or their number.")
    return names


def _note(count: int, what: str) -> None:
    if count:
        print(f"Note, for you alone as it has no noise: {what} ({count:,}).", file=sys.stderr)
