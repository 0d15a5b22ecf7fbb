"""MNIST and Fashion-MNIST, from their four IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from privarena.data.files import CACHE, MOST_BYTES, download
from privarena.data.records import Records, Source
from privarena.errors import UsageError

_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
# The two sets have the same file names and sizes. Their first labels tell them apart.
_OPENINGS = {"mnist": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4], "fashion_mnist": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]}


def load(folder: str, url: str, root: str | None, offline: bool) -> Source:
    """Read the set from `root`/`folder` or `root` itself. Missing files are fetched from `url`, unless `offline`.

    With no `root`, the places are ~/.cache/privarena and Debian's /usr/share/datasets. Pixels are scaled from their
    fixed range, so no statistic of the data is used.
    """
    base = Path(CACHE if root is None else str(root)).expanduser()
    places = [base / folder, base / folder.replace("_", "-"), base]
    if root is None:
        places.append(Path("/usr/share/datasets", folder.replace("_", "-")))
    home = next((place for place in places if any(_find(place, name) for name in _FILES)), places[0])
    paths = [_find(home, name) or download(f"{url}{name}.gz", home / f"{name}.gz", offline) for name in _FILES]
    train, test = _records(*paths[:2]), _records(*paths[2:])
    if train.shape != test.shape:
        raise UsageError(f"{paths[0]} and {paths[2]} hold images of different sizes.")
    for other, opening in _OPENINGS.items():
        if other != folder and train.labels[:10].tolist() == opening:
            raise UsageError(f"{home} holds {other}, not {folder}. Point data.root at another folder.")
    return Source(train, 10, test)


def _find(folder: Path, name: str) -> Path | None:
    """Copies in circulation differ in letter case, in a dot before "idx", and in being unzipped."""
    files = sorted(path for path in folder.iterdir() if path.is_file()) if folder.is_dir() else []
    return next((path for path in files if path.name.lower().removesuffix(".gz").replace(".", "-") == name), None)


def _records(images_path: Path, labels_path: Path) -> Records:
    images, labels = _read(images_path, 3), _read(labels_path, 1)
    if len(images) != len(labels):
        raise UsageError(f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels.")
    if labels.max() > 9:
        raise UsageError(f"{labels_path} has the label {int(labels.max())}; the classes are 0 to 9.")
    return Records(images[:, None].float().div_(255), labels.long())


def _read(path: Path, dimensions: int) -> Tensor:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions:
                raise UsageError(f"{path} is not an IDX file of {'images' if dimensions == 3 else 'labels'}.")
            if not 0 < (size := math.prod(shape)) <= MOST_BYTES:
                raise UsageError(f"{path} declares {size:,} bytes of data; the limits are 1 and {MOST_BYTES:,}.")
            values = file.read(size + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise UsageError(
            f"{path} is cut off or damaged ({error}). Replace it, or delete it to fetch it anew."
        ) from error
    if len(values) != size:
        found = f"is cut off: it has {len(values):,} of" if len(values) < size else "has more than"
        raise UsageError(f"{path} {found} the {size:,} bytes that its header declares. Replace it.")
    return torch.from_numpy(np.frombuffer(values, np.uint8).reshape(shape).copy())
