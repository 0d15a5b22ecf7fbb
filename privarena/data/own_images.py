"""A user's images, as arrays or as a folder for each class."""

import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from privarena.data.files import MOST_BYTES
from privarena.data.tables import folded, require_no_typo
from privarena.errors import UsageError


@dataclass(frozen=True)
class Pictures:
    """`images` is [n, channels, height, width]. `left_out` counts the records that couldn't be used, by cause."""

    images: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None = None
    ids: np.ndarray | None = None
    left_out: Counter[str] = field(default_factory=Counter)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """By their names in lower case; an .npy file holds `images`. Nothing is unpickled."""
    try:
        if path.suffix.lower() == ".npy":
            arrays: Any = {"images": np.load(path, mmap_mode="r")}
            size = arrays["images"].nbytes
        else:
            arrays = np.load(path)
            size = sum(one.file_size for one in arrays.zip.infolist())
        if size > 2 * MOST_BYTES:
            raise UsageError(f"it holds over the limit of {2 * MOST_BYTES:,} bytes")
        return {name.lower(): np.asarray(arrays[name]) for name in arrays}
    except (ValueError, EOFError, MemoryError, AttributeError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{path} can't be read as NumPy arrays of numbers and text: {str(error).split('. ')[0]}."
        ) from error


def as_names(values: Any) -> list[str]:
    """Classes or groups, spelled so that 1, 1.0 and b"1" are one."""
    plain = np.asarray(values).ravel().tolist()
    return [
        folded(one.decode(errors="replace") if isinstance(one, bytes) else str(one)).removesuffix(".0") for one in plain
    ]


def from_arrays(path: Path, classes: list[str], groups: list[str]) -> Pictures:
    """An .npz with `images` and any of `labels`, `groups` and `ids`, or an .npy of images."""
    arrays = read_arrays(path)
    if unknown := set(arrays) - {"images", "labels", "groups", "ids"}:
        raise UsageError(f"{path} holds {min(unknown)}. Its arrays must be called images, labels, groups and ids.")
    images = arrays.get("images", np.zeros(0))
    if images.ndim not in (3, 4) or images.dtype.kind not in "biuf":
        raise UsageError(f"{path} must hold images as numbers [n, height, width], with any channels second or last.")
    if any(own.shape != images.shape[:1] for name, own in arrays.items() if name != "images"):
        raise UsageError(f"The labels, groups and ids in {path} must each be one value for each image.")
    images = (
        images[:, None]
        if images.ndim == 3
        else images.transpose(0, 3, 1, 2)
        if images.shape[3] <= 4 < images.shape[1]
        else images
    )
    numbers = {}
    for name, key, names in (("labels", "classes", classes), ("groups", "groups", groups)):
        if (name in arrays) != bool(names):
            raise UsageError(f"Give {key}=A,B,... exactly when {path} has {name}. The list must be public knowledge.")
        places = {folded(one): place for place, one in enumerate(names)}
        texts = as_names(arrays[name]) if names else []
        numbers[name] = np.array([places.get(text, -1) for text in texts], int) if names else np.zeros(len(images), int)
    kept = (numbers["labels"] >= 0) & (numbers["groups"] >= 0)
    left_out = +Counter({"with a class or a group that isn't listed": int((~kept).sum())})
    ids = arrays["ids"][kept] if "ids" in arrays else None
    return Pictures(images[kept], numbers["labels"][kept], numbers["groups"][kept] if groups else None, ids, left_out)


def from_folders(root: Path, classes: list[str], shape: tuple[int, int, int]) -> Pictures:
    """Each image is cropped and scaled to `shape`. With no `classes`, all are in one."""
    places, images, labels, left_out = (
        {folded(name): place for place, name in enumerate(classes)},
        [],
        [],
        Counter[str](),
    )
    paths = sorted(
        path
        for path in root.rglob("*")
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(root).parts)
    )
    if len(paths) * np.prod(shape) > MOST_BYTES:
        raise UsageError(f"{root} would give over the limit of {MOST_BYTES:,} pixels. Choose a smaller size.")
    present = {folded(path.relative_to(root).parts[0]) for path in paths}
    require_no_typo(set(places) - present, present - set(places))
    for path in paths:
        if classes and folded(path.relative_to(root).parts[0]) not in places:
            left_out["outside the folders of the listed classes"] += 1
            continue
        try:
            with Image.open(path, formats=["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP"]) as image:
                upright = ImageOps.exif_transpose(image)
                if upright.mode.startswith("I"):  # 16 bits, which converting would clip
                    upright = Image.fromarray((np.asarray(upright) // 257).astype(np.uint8))
                fitted = ImageOps.fit(upright.convert("RGB" if shape[0] == 3 else "L"), shape[:0:-1])
        except (OSError, ValueError, Image.DecompressionBombError):
            left_out["that aren't readable images"] += 1
            continue
        images.append(np.atleast_3d(np.asarray(fitted)).transpose(2, 0, 1))
        labels.append(places[folded(path.relative_to(root).parts[0])] if classes else 0)
    return Pictures(np.array(images, np.uint8).reshape(-1, *shape), np.array(labels, int), left_out=left_out)
