"""What synthetic records are good for, judged against real ones."""

import base64
import io
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from generative import TableSchema, disparities, evenness, frechet_distance
from privarena.data.records import Records
from privarena.data.tabular import codes_of
from privarena.tasks.classification import ModelTask
from privarena.tasks.utility import downstream

_NETWORK = "the last hidden layer of the downstream CNN, trained on the real training set"
_networks: dict[tuple[Any, ...], nn.Module] = {}


def judge(synthetic: Records, task: ModelTask) -> tuple[dict[str, Any], dict[str, Any]]:
    """The run's `utility`, and its `preview` for the report."""
    data, source, test = task.data, task.source, task.data.test
    assert source is not None
    model = downstream.trained(synthetic.tensor, synthetic.labels, data.classes, task.seed)
    utility: dict[str, Any] = {}
    if len(data.held_out):
        right = downstream.applied(model, data.held_out.tensor).argmax(1) == data.held_out.labels
        utility["validation_accuracy"] = float(right.double().mean())
    guesses = downstream.applied(model, test.tensor).argmax(1)
    right = (guesses == test.labels).double()
    utility |= {"accuracy": float(right.mean()), "accuracy_by_class": _by(right, test.labels)}
    utility["accuracy_disparity"] = float(np.ptp(list(utility["accuracy_by_class"].values())))
    if test.groups is not None:
        utility |= {"accuracy_by_group": _by(right, test.groups)} | disparities(test.labels, guesses, test.groups)
    if source.table:
        return utility | _of_table(synthetic, test, source.table, model), {
            "marginals": _marginals(synthetic, data.train, source.table)
        }
    cells = synthetic.labels if test.groups is None else 2 * synthetic.labels + groups_of(synthetic, test)
    features = (downstream.applied(_features(task), one.tensor[:10_000]) for one in (synthetic, test))
    utility |= evenness(cells, data.classes * (1 if test.groups is None else 2)) | {
        "frechet_distance": frechet_distance(*features)
    }
    low, high = source.pixels
    picture = base64.b64encode(grid((synthetic.tensor - low) / (high - low), synthetic.labels)).decode()
    return utility, {"grid": picture, "feature_network": _NETWORK}


def grid(images: Tensor, labels: Tensor) -> bytes:
    """A PNG with a row of samples for each of the first classes. Pixels are from 0 to 1."""
    rows = [images[labels == label][:16] for label in labels.unique()[:12]]
    rows = [F.pad(row, (0, 1, 0, 1, 0, 0, 0, 16 - len(row)), value=1) for row in rows]
    whole = torch.cat([torch.cat(list(row), 2) for row in rows], 1)
    whole = whole if len(whole) == 3 else whole[:1].expand(3, -1, -1)
    picture = Image.fromarray(whole.permute(1, 2, 0).mul(255).round().byte().numpy())
    ImageOps.scale(picture, max(1, 900 // picture.width), Image.Resampling.NEAREST).save(file := io.BytesIO(), "png")
    return file.getvalue()


def _by(right: Tensor, keys: Tensor) -> dict[str, float]:
    return {str(key): float(right[keys == key].mean()) for key in keys.unique().tolist()}


def groups_of(synthetic: Records, real: Records) -> Tensor:
    """As in the paper, an image's group is that of the nearest real centroid of its class."""
    found = torch.zeros(len(synthetic), dtype=torch.long)
    for label in real.labels.unique():
        members = [real.tensor[(real.labels == label) & (real.groups == group)].flatten(1) for group in (0, 1)]
        own = synthetic.labels == label
        gaps = torch.cdist(synthetic.tensor[own].flatten(1), torch.stack([one.mean(0) for one in members]))
        found[own] = gaps.nan_to_num(torch.inf).argmin(1)
    return found


def _features(task: ModelTask) -> nn.Module:
    train = task.data.train
    key = (
        task.source and task.source.fingerprint,
        task.seed,
        len(train),
        len(task.data.planted),
        len(task.data.held_out),
    )
    if key not in _networks:
        _networks[key] = downstream.trained(train.tensor, train.labels, task.data.classes, 0)[:-1]
    return _networks[key]


def _of_table(synthetic: Records, test: Records, schema: TableSchema, model: nn.Module) -> dict[str, float]:
    from sklearn.metrics import roc_auc_score

    found = {} if synthetic.groups is None else evenness(synthetic.groups, schema.groups)
    if schema.classes == 2 and len(test.labels.unique()) == 2:
        found["roc_auc"] = float(roc_auc_score(test.labels, downstream.applied(model, test.tensor).softmax(1)[:, 1]))
    return found


def _marginals(synthetic: Records, real: Records, schema: TableSchema) -> dict[str, dict[str, list[Any]]]:
    codes = {"real": codes_of(real, schema), "synthetic": codes_of(synthetic, schema)}
    return {
        name: {"values": one.labels()}
        | {
            kind: (np.bincount(own[name], minlength=one.size) / len(own[name])).round(4).tolist()
            for kind, own in codes.items()
        }
        for name, one in schema.columns.items()
    }
