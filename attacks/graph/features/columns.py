"""The first layer's gradient, as it would be if that layer read the zeros and ones of x and nothing else.

Standardising x adds the same vector to every node, and a GINEConv adds one for each kind of edge. So column j of the
gradient is its own part plus Σ offset_kj · y_k, with the offsets known. Most values occur in no node, and those columns
hold nothing else, which gives the y_k away.
"""

from dataclasses import dataclass

import numpy as np
import torch

from attacks.graph.features.nodes import occurring
from attacks.graph.reading.gradients import Gradients
from attacks.graph.reading.network import Network
from attacks.graph.reading.spans import Span
from attacks.graph.schema import UnattackableError


@dataclass(frozen=True)
class Columns:
    present: np.ndarray  # whether some node has each value
    span: Span  # holds every node's zeros and ones, unless the adjacency matrix is singular

    @classmethod
    def of(cls, network: Network, seen: Gradients) -> "Columns":
        if not (readers := network.feature_readers()):
            raise UnattackableError(
                "No linear layer reads x as it is, or with each column scaled and shifted, so the schema doesn't "
                "describe any layer's input."
            )
        first = network.convs[0]
        readers = [one for one in readers if not (first.mixes_edges and one.module is first.message)] or readers
        lead, is_mixed = readers[0], first.mixes_edges and readers[0].module is first.message
        if is_mixed and network.schema.multi_hot:
            raise UnattackableError("A GINEConv that reads multi-hot fields needs a linear encoder before it.")
        readers = [one for one in readers if one.scale.equal(lead.scale) and one.shift.equal(lead.shift)]
        gradient = np.concatenate([seen.of(one.module)[:, one.columns] for one in readers])
        rounding, scale = max(seen.rounding(one.module) for one in readers), lead.scale.double().numpy()
        shifts = first.prepare(lead.shift[None], torch.zeros(1)).inputs if is_mixed else lead.shift[None]
        offsets = shifts[shifts.any(1)].double().numpy()
        if len(offsets) and gradient.any():
            gradient = _without(offsets, gradient, max(rounding, seen.noise))
        span = Span.of(gradient, zeros_count=True, rounding=rounding)
        present = occurring(gradient, span)
        if is_mixed:  # each kind of edge scales the columns in its own way, so any combination of values may be a node
            return cls(present, Span(np.eye(len(present))[:, present], np.ones(present.sum()), 1e-9))
        if (scale != 1).any():
            scaled = gradient / scale
            rounding *= 2 * abs(present / scale).max()
            span = span.scaled(present / scale) if span.noise else Span.of(scaled, zeros_count=True, rounding=rounding)
        return cls(present, span)


def _without(offsets: np.ndarray, gradient: np.ndarray, noise: float) -> np.ndarray:
    """Fits the y_k to as many columns as can be. If too few agree, the offsets join the span, and all values pass."""
    sizes = np.linalg.norm(gradient, axis=0)
    floors = 3e-6 * sizes + 2 * noise * len(gradient) ** 0.5 + 1e-12 * sizes.max()
    used = np.asarray(offsets.any(0))

    def rest(weights: np.ndarray) -> np.ndarray:
        return gradient - gradient @ (np.linalg.pinv(offsets * weights, rcond=1e-9) * weights[:, None]) @ offsets

    def misses(left: np.ndarray) -> np.ndarray:
        return np.maximum(np.linalg.norm(left, axis=0), floors)

    starts = [1 / floors, *(np.eye(len(used))[used] if len(offsets) == 1 and used.sum() <= 200 else ())]
    left = min(map(rest, starts), key=lambda one: np.log(misses(one)[used]).sum())
    for power in [0.5] * 15 * (len(offsets) > 1) + [1.0] * 15:  # the least sum of misses first, which is convex
        left = rest(misses(left) ** -power)
    is_absent = np.linalg.norm(left, axis=0) <= 2 * floors
    if (is_absent & used).sum() <= np.linalg.matrix_rank(offsets):
        return np.concatenate([gradient, offsets * sizes.max() / abs(offsets).max()])
    return rest(is_absent / floors) * ~is_absent
