"""A user's labelled data for a run: a table, arrays, a folder of images or a Python data set.

Whatever is read off the data and not stated, such as its classes or a column's range, is listed as not covered by ε.
"""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from privacy.errors import require_count
from privarena.data.files import MOST_BYTES, located
from privarena.data.own_images import as_names, from_folders, read_arrays
from privarena.data.records import Records, Source
from privarena.data.tables import folded
from privarena.errors import UsageError

MOST_CLASSES = 1000
_CLASSES = "the list of classes (state it as data.classes)"
_NAMES = {"features": ("features", "x", "images"), "labels": ("labels", "y"), "groups": ("groups",)}


def path_of(file: str | None, root: str | None, name: str) -> Path:
    if file is None:
        raise UsageError(f"data={name} needs data.file, the path of your data.")
    if not (path := located(str(file), root, None, True)).exists():
        raise UsageError(f"There is no file or folder {path}.")
    return path


def arrays(file: str | None, root: str | None = None, classes: Any = None) -> Source:
    """An .npz of `features` (or x, images) and `labels` (or y), with any `groups`. Bytes are scaled to [0, 1]."""
    stored, found = read_arrays(path := path_of(file, root, "arrays")), {}
    for role, names in _NAMES.items():
        if len(own := [name for name in names if name in stored]) > 1 or not (own or role == "groups"):
            raise UsageError(f"{path} must hold one array called {' or '.join(names)}; it has {', '.join(stored)}.")
        found[role] = stored[own[0]] if own else None
    features: Any = found["features"]
    if features.ndim < 2 or features.dtype.kind not in "biuf":
        raise UsageError(f"The features in {path} must be numbers, with a row or an image for each record.")
    if any(
        own is not None and own.shape not in ((len(features),), (len(features), 1)) for own in list(found.values())[1:]
    ):
        raise UsageError(f"The labels and groups in {path} must each be one value for each record.")
    if features.ndim == 3 and "images" in stored:
        features = features[:, None]
    elif features.ndim == 4 and features.shape[3] <= 4 < features.shape[1]:
        features = features.transpose(0, 3, 1, 2)
    scale = 255 if features.dtype == np.uint8 and features.ndim > 2 else 1
    return _source(
        torch.from_numpy(features.astype(np.float32, order="C")) / scale, found["labels"], classes, found["groups"]
    )


def images(file: str | None, root: str | None = None, classes: Any = None, size: Sequence[int] = (1, 28, 28)) -> Source:
    """A folder for each class. `size` is (channels, height, width)."""
    if not (path := path_of(file, root, "images")).is_dir():
        raise UsageError(f"{path} must be a folder that holds a folder of images for each class.")
    if not isinstance(size, Sequence) or len(size) != 3 or size[0] not in (1, 3):
        raise UsageError("data.size must be [1,HEIGHT,WIDTH] for grey images, or [3,HEIGHT,WIDTH] for colour.")
    channels, height, width = (require_count("Each of data.size", one) for one in size)
    folders = sorted(
        {folded(one.name) for one in path.iterdir() if one.is_dir() and not one.name.startswith((".", "__"))}
    )
    names = _listed(classes) or folders
    if len(names) < 2:
        raise UsageError(f"{path} must hold a folder of images for each of 2 classes or more.")
    found = from_folders(path, names, (channels, height, width))
    source = _source(torch.from_numpy(found.images) / 255, np.array(names)[found.labels], names)
    notes = [f"Left out of {path.name}: {count:,} files {cause}." for cause, count in found.left_out.items()]
    return replace(source, notes=notes, uncovered=[] if classes else [_CLASSES])


def python(dataset: Callable[[], Any] | None, root: str | None = None, classes: Any = None) -> Source:
    """`dataset()` gives (features, label) pairs, or PyG graphs with a `y`. It is read once, into memory."""
    if not callable(dataset):
        raise UsageError("data=python needs data.dataset._target_=my_package.MyDataset.")
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # each worker must get the same records
        seed(0)
    made, features, labels, size = dataset(), [], [], 0
    is_indexed = hasattr(made, "__getitem__") and not isinstance(made, torch.utils.data.IterableDataset)
    for item in map(made.__getitem__, range(len(made))) if is_indexed else made:
        if hasattr(item, "edge_index"):
            from torch_geometric.data import Data

            one, label = Data(item.x.float(), item.edge_index), item.y
        elif isinstance(item, tuple | list) and len(item) == 2:
            one, label = (
                torch.as_tensor(item[0] if torch.is_tensor(item[0]) else np.array(item[0])).detach().clone(),
                item[1],
            )
        else:
            raise UsageError("Each item of data.dataset must be a pair of features and a label, or a PyG graph.")
        if np.size(label := np.asarray(label)) != 1:
            raise UsageError("Each record of data.dataset must have one class as its label.")
        if (size := size + 100 + getattr(one, "x", one).nbytes) > 4 * MOST_BYTES:
            raise UsageError(f"data.dataset is past the limit of {4 * MOST_BYTES:,} bytes in memory.")
        features.append(one)
        labels.append(label.item())
    if not features or not torch.is_tensor(features[0]):
        return _source(features, labels, classes)
    if len({one.shape for one in features}) > 1:
        raise UsageError("The features of data.dataset must all have one shape. Pad or crop them.")
    stacked = torch.stack(features)  # integers stay, as they may be tokens
    return _source(stacked if stacked.dtype in (torch.int32, torch.int64) else stacked.float(), labels, classes)


def _source(features: Any, labels: Any, classes: Any, groups: Any = None) -> Source:
    if torch.is_tensor(features) and not features.isfinite().all():
        raise UsageError("Some features are NaN or infinite. Fill them with a public value.")
    texts = as_names(labels)
    names = _listed(classes) or _distinct(texts)
    if not 2 <= len(names) <= MOST_CLASSES:
        raise UsageError(f"There must be 2 to {MOST_CLASSES:,} classes; there are {len(names):,}.")
    places = {name: place for place, name in enumerate(names)}
    if strays := Counter(text for text in texts if text not in places):
        raise UsageError(f"{strays.total():,} records have a label that is missing, or not among data.classes.")
    group_names = [] if groups is None else sorted(set(groups := as_names(groups)))
    records = Records(
        features,
        torch.tensor([places[text] for text in texts], dtype=torch.long),
        None if groups is None else torch.from_numpy(np.searchsorted(group_names, groups)),
    )
    return Source(
        records,
        len(names),
        names={"class": names, "group": group_names},
        is_own=True,
        uncovered=[] if classes else [_CLASSES],
    )


def _distinct(texts: list[str]) -> list[str]:
    return sorted(set(texts) - {"", "nan", "none"}, key=lambda text: text.zfill(20) if text.isdecimal() else text)


def _listed(classes: Any) -> list[str]:
    """A list of names, or a count that stands for 0, 1, and so on."""
    if classes is None or isinstance(classes, list | tuple):
        return list(dict.fromkeys(as_names([str(one) for one in classes or ()])))
    return list(map(str, range(min(require_count("data.classes", classes, least=2), MOST_CLASSES + 1))))
