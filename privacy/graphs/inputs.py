"""A PyG `Data` as plain arrays. What becomes of an edge here depends on no other edge, and no node's on any edge."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from privacy.errors import PrivacyError, require_count

Array = NDArray[np.float64]
MOST_CLASSES = 1000


def adjacency(edge_index: Any, nodes: int, directed: bool) -> csr_array:
    """[receiver, sender], with a 1 for each edge. Repeats count once, and self-loops are dropped.

    Unless `directed`, an edge that is listed either way joins both ways. That is never read off the edges, since one
    edge could then change how all the others count.
    """
    if not isinstance(directed, bool):
        raise PrivacyError(f"directed must be True or False; got {directed!r}.")
    edges = _array(edge_index)
    if edges.ndim != 2 or len(edges) != 2 or (edges.size and edges.dtype.kind not in "iu"):
        raise PrivacyError(
            f"edge_index must hold whole numbers, in the shape [2, edges]; got {edges.dtype} {list(edges.shape)}."
        )
    if edges.size and not 0 <= edges.min() <= edges.max() < nodes:
        raise PrivacyError(f"edge_index names a node outside 0 to {nodes - 1}. Give every node a row of features.")
    senders, receivers = edges[:, edges[0] != edges[1]].astype(np.int64)
    if not directed:
        senders, receivers = np.concatenate([senders, receivers]), np.concatenate([receivers, senders])
    matrix = csr_array((np.ones(len(senders)), (receivers, senders)), shape=(nodes, nodes))  # which adds up repeats
    matrix.data[:] = 1
    return matrix


def features(x: Any, *, compress: bool = True) -> Any:
    """As a float64 array. With `compress`, it is sparse if most of it is zero, which speeds up training."""
    if hasattr(x, "edge_index"):
        raise PrivacyError("Give the nodes' features, data.x, and not the whole graph.")
    if isinstance(x, Tensor) and x.layout != torch.strided and x.ndim == 2:
        entries = x.detach().cpu().to_sparse_coo().coalesce()
        found = csr_array((entries.values().double().numpy(), tuple(entries.indices().numpy())), shape=tuple(x.shape))
    else:
        found = _array(x)
        if found.ndim != 2 or not found.size or found.dtype.kind not in "biuf":
            raise PrivacyError("data.x must hold numbers, in the shape [nodes, features].")
        found = csr_array(found) if compress and 5 * np.count_nonzero(found) < found.size else found
        found = found.astype(np.float64, copy=False)
    if not np.isfinite(found.data if isinstance(found, csr_array) else found).all():
        raise PrivacyError("Some features in data.x are NaN or infinite. Fill them in first.")
    return found


@dataclass(frozen=True, repr=False)
class Graph:
    """`labels` are those of the nodes in `train`. No other node's is kept."""

    x: Any
    adjacency: csr_array
    train: NDArray[np.int64]
    labels: NDArray[np.int64]
    classes: int

    @classmethod
    def of(cls, data: Any, train_mask: Any, classes: int | None, directed: bool) -> "Graph":
        if absent := [name for name in ("x", "y", "edge_index") if getattr(data, name, None) is None]:
            raise PrivacyError(f"data has no {absent[0]}. Give a PyG Data with x, y and edge_index, for one graph.")
        x, y = features(data.x), _array(data.y)
        nodes, y = x.shape[0], y[:, 0] if y.shape[1:] == (1,) else y
        if y.shape != (nodes,):
            raise PrivacyError(f"data.y must hold one class for each of the {nodes} nodes; got shape {list(y.shape)}.")
        if (train_mask := getattr(data, "train_mask", None) if train_mask is None else train_mask) is None:
            raise PrivacyError("Say which nodes' labels to train on, with data.train_mask or train_mask=.")
        if (mask := _array(train_mask)).shape != (nodes,) or mask.dtype != bool or mask.sum() < 2:
            raise PrivacyError(
                f"train_mask must hold True or False for each of the {nodes} nodes, and True for at least two; got "
                f"{mask.dtype} {list(mask.shape)}. Convert 0 and 1 with .bool(), and indices with PyG's index_to_mask."
            )
        labels = y[mask]
        if labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels < MOST_CLASSES) & (labels % 1 == 0)).all():
            raise PrivacyError(
                f"Each training node's class must be a whole number from 0 to {MOST_CLASSES - 1}. Leave nodes that "
                "have none out of train_mask."
            )
        least = max(2, int(labels.max()) + 1)
        if (classes := least if classes is None else require_count("classes", classes, least=least)) > MOST_CLASSES:
            raise PrivacyError(f"classes can be {MOST_CLASSES} at most; got {classes}.")
        edges = adjacency(data.edge_index, nodes, directed)
        return cls(x, edges, np.flatnonzero(mask), labels.astype(np.int64), classes)


def _array(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    value = value.detach().cpu().to_dense()
    return (value.float() if value.dtype in (torch.bfloat16, torch.float16) else value).numpy()
