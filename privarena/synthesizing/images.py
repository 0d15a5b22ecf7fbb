"""From a user's images to synthetic.npz."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from generative import ImageSchema, PFGuard
from generative.schema import MOST_PIXELS
from privacy.files import replacing
from privarena.data.own_images import Pictures, from_arrays, from_folders
from privarena.errors import UsageError
from privarena.synthesizing.generators import fitted, note_for_owner
from privarena.tasks.utility.fidelity import grid


def synthesized(given: dict[str, Any], rows: int) -> tuple[PFGuard, None]:
    classes, groups = (_names(key, given.get(key)) for key in ("classes", "groups"))
    if not (size := re.fullmatch(r"(\d{1,4})x(\d{1,4})(?:x([13]))?", given.get("size", "28x28").lower())):
        raise UsageError("size must be HEIGHTxWIDTH, or HEIGHTxWIDTHx3 for colour.")
    if not 4 <= np.prod(shape := (int(size[3] or 1), int(size[1]), int(size[2]))) <= MOST_PIXELS:
        raise UsageError(f"size can give 4 to {MOST_PIXELS:,} values, as 64x64x3 does.")

    def read(path: Path, classes: list[str], groups: list[str]) -> Pictures:
        found = from_folders(path, classes, shape) if path.is_dir() else from_arrays(path, classes, groups)
        for cause, count in found.left_out.items():
            note_for_owner(count, f"some records of {path.name} {cause} are left out")
        if not len(found.images):
            raise UsageError(f"{path} holds no image of the listed classes{' and groups' * bool(groups)}.")
        return found

    if given["input"].is_dir() and (not classes or groups):
        raise UsageError("Folders need classes=A,B,..., as their names may be private. Groups need an .npz file.")
    if "size" in given and not given["input"].is_dir():
        raise UsageError("size= is for folders of images. Arrays keep their own.")
    found = read(given["input"], classes, groups)
    reference = read(given["reference"], [], []).images if "reference" in given else None
    pixels = given.get("pixels", (0, 255) if found.images.dtype.kind in "iu" else (0, 1))
    schema = ImageSchema(found.images.shape[1:], len(classes) or 1, len(groups) or 1, pixels)
    generator = fitted(
        given, schema, rows, found.images, found.labels, groups=found.groups, ids=found.ids, reference=reference
    )
    _write(given["out"], generator, rows, given.get("seed", 0), classes, groups, found.images.dtype)
    return generator, None


def more(given: dict[str, Any], generator: PFGuard, rows: int) -> None:
    """A generator holds no names, so classes and groups are numbers unless they are named again."""
    schema, names = generator.schema, []
    assert isinstance(schema, ImageSchema)
    for key, count in (("classes", schema.classes), ("groups", schema.groups)):
        names.append(_names(key, given.get(key)) or [str(one) for one in range(count) if count > 1])
        if key in given and len(names[-1]) != count:
            raise UsageError(f"The generator has {count} {key}, and {key}= names {len(names[-1])}.")
    dtype = np.dtype(np.uint8 if schema.pixels == (0, 255) else np.float32)
    _write(given["out"], generator, rows, given.get("seed"), names[0], names[1], dtype)


def _write(
    out: Path, generator: PFGuard, rows: int, seed: int | None, classes: list[str], groups: list[str], dtype: np.dtype
) -> None:
    drawn, schema = generator.sample(rows, seed=seed), generator.schema
    assert isinstance(schema, ImageSchema)
    pixels, images = (
        schema.pixels,
        (drawn.images.round() if dtype.kind in "biu" else drawn.images).numpy().astype(dtype),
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
        with replacing(out / name) as file:
            file.write(contents)


def _names(key: str, text: str | None) -> list[str]:
    """A list, or a count that stands for 0, 1, and so on."""
    names = [] if text is None else [name.strip() for name in text.strip("[]").split(",")]
    names = list(map(str, range(min(int(names[0]), 1000)))) if len(names) == 1 and names[0].isdecimal() else names
    if not all(names) or len({name.casefold() for name in names}) < len(names):
        raise UsageError(f"{key} must be different names with commas between them, or their number.")
    return names
