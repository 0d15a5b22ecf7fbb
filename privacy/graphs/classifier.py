"""A trained node classifier: a linear layer on the features, and one more for each hop's noisy sums."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from scipy.special import log_softmax
from torch import Tensor

from privacy.errors import PrivacyError
from privacy.files import replacing
from privacy.graphs.aggregation import bounded
from privacy.graphs.inputs import Array, features
from privacy.reporting.report import Report

FORMAT = 1
CLASSIFIER = "classifier.safetensors"  # its name in a run's release
_KIND = "node classifier"
_LEAST_LOG = -12.0


@dataclass(frozen=True, repr=False)
class Layer:
    """`weight` is [inputs, classes]."""

    weight: Array
    bias: Array

    def __call__(self, inputs: Any) -> Array:
        """Log-probabilities."""
        return log_softmax(inputs @ self.weight + self.bias, 1)


def vectors_to_send(log_probabilities: Array, labelled: NDArray[np.int64], labels: NDArray[np.int64]) -> Array:
    """Each node's class probabilities, or the label of those in `labelled`, centred and stretched to norm 1.

    A node that later layers train on should send its label only in the last hop. From an earlier one, the label would
    come back to it through its neighbours, and the next layer would learn to read what no other node has.
    """
    chances, classes = np.exp(log_probabilities), log_probabilities.shape[1]
    chances[labelled] = np.eye(classes)[labels]
    centred = chances - 1 / classes
    return bounded(centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-3))


def hop_inputs(log_probabilities: Array, sums: Array, deviation: float) -> Array:
    """Three blocks, each as wide as there are classes: the belief so far, the sums, and the sums held below norm 1.

    The last stands in for a mean over the neighbours, whose number is private.
    """
    sums = sums - sums.mean(1, keepdims=True)  # centred vectors sum to zero, so this part is all noise
    scale = np.sqrt(1 + sums.shape[1] * deviation**2 + (sums**2).sum(1, keepdims=True))
    return np.hstack([log_probabilities.clip(_LEAST_LOG), sums, sums / scale])


@dataclass(frozen=True, repr=False)
class NodeClassifier:
    """From `fit_edge_private` or `fit_node_private`. It holds no edge, so no prediction costs any more privacy.

    Attributes:
        report: the privacy statement.
        sums: each hop's noisy sums, [nodes, classes]. Under node privacy, a row is for its own node alone.
        sent: under edge privacy, the vectors that were summed, for an audit.
        deviation: that of the noise on each value of `sums`.
        receives: under edge privacy, which nodes got sums. The others are training nodes that only sent their labels.
    """

    layers: Sequence[Layer]
    report: Report
    sums: Sequence[Array] = ()
    sent: Sequence[Array] = ()
    deviation: float = 0.0
    receives: NDArray[np.bool_] | None = None

    def __repr__(self) -> str:
        return f"NodeClassifier(hops={len(self.layers) - 1}, epsilon={self.report.epsilon})"

    def predict(self, x: Tensor, *, use_edges: bool = True) -> Tensor:
        """Class probabilities, [nodes, classes]. Nodes outside `receives` get those of their features alone.

        Args:
            x: the features of the graph's nodes, in the order of training, which nothing can check.
            use_edges: False uses the features alone. That is the floor to compare with, and works for new nodes.
        """
        rows, width = features(x, compress=False), len(self.layers[0].weight)
        if rows.shape[1] != width:
            raise PrivacyError(f"The classifier takes {width} features for each node; got {rows.shape[1]}.")
        found, hops = self.layers[0](rows), self.layers[1:] if use_edges else ()
        if hops and not (self.sums and len(self.sums[0]) == rows.shape[0]):
            held = len(self.sums[0]) if self.sums else "no"
            raise PrivacyError(
                f"The classifier holds sums for {held} nodes, and x has {rows.shape[0]} rows. Other nodes' sums would "
                "be a new release. Train again with them, or set use_edges=False."
            )
        for layer, sums in zip(hops, self.sums, strict=False):
            own = slice(None) if self.receives is None else self.receives
            found[own] = layer(hop_inputs(found[own], sums[own], self.deviation))
        return torch.from_numpy(np.exp(found))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what ε covers, and its report, as safetensors. Under node privacy, that leaves out the sums."""
        parts: dict[str, Sequence[Any]] = {key: [vars(one)[key] for one in self.layers] for key in ("weight", "bias")}
        if self.receives is not None:
            parts |= {"sums": self.sums, "sent": self.sent, "receives": [self.receives]}
        arrays = {f"{key}.{at}": np.ascontiguousarray(one) for key, own in parts.items() for at, one in enumerate(own)}
        header = {"format": FORMAT, "kind": _KIND, "deviation": self.deviation, "report": self.report.to_dict()}
        with replacing(path) as file:
            file.write(save(arrays, {"privarena": json.dumps(header)}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "NodeClassifier":
        """From a file that `save` wrote, or from a run's release folder."""
        if not (path := Path(path) / CLASSIFIER if Path(path).is_dir() else Path(path)).is_file():
            raise PrivacyError(f"There is no file {path}.")
        try:
            with safe_open(path, "numpy") as file:
                header, names = json.loads((file.metadata() or {})["privarena"]), file.keys()
                if (found := (header.get("kind"), header["format"])) != (_KIND, FORMAT):
                    raise ValueError(f"its kind and format are {found}, and this version reads {(_KIND, FORMAT)}")
                weights, biases, sums, sent, receives = (
                    [file.get_tensor(f"{key}.{at}") for at in range(sum(one.startswith(key) for one in names))]
                    for key in ("weight", "bias", "sums", "sent", "receives")
                )
            layers = [Layer(*pair) for pair in zip(weights, biases, strict=True)]
            if not layers or len(sums) != len(receives) * (len(layers) - 1):
                raise ValueError("a layer or a hop is missing")
            report = Report.recomputed(header["report"])
            return cls(layers, report, sums, sent, float(header["deviation"]), next(iter(receives), None))
        except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise PrivacyError(f"{path} can't be read as a node classifier: {cause}.") from error
