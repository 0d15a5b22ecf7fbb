"""The one way out of the edges: bound each node's vector, sum over neighbours, and add Gaussian noise.

This is the aggregation perturbation of GAP (Sajadmanesh et al., arXiv 2203.00949), with sensitivity √2 for an
undirected edge, which moves two rows.
"""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from privacy.accounting.events import Event
from privacy.accounting.ledger import AGGREGATION, BY_DIRECTED_EDGE, BY_EDGE, DeclaredEntry, Ledger
from privacy.accounting.planning import Target, calibrate_noise_multiplier
from privacy.core.randomness import Randomness
from privacy.counts import Counter
from privacy.errors import BudgetExceededError, PrivacyError, require_count, require_positive, require_probability
from privacy.graphs.inputs import Array, adjacency
from privacy.ledger_file import LedgerFile
from privacy.reporting.report import Report

MOST_HOPS = 16
_NO_STEP = 2**62  # that training reaches, so even from one seed the two get different noise
LedgerPlace = LedgerFile | str | os.PathLike[str] | None


def bounded(vectors: Array) -> Array:
    """Each row scaled down to norm 1 if it is longer. One that isn't finite counts as zero."""
    with np.errstate(over="ignore", invalid="ignore"):
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.where(np.isfinite(norms), vectors / np.maximum(1, norms * (1 + 1e-12)), 0)


def require_hops(hops: object, least: int) -> int:
    if (count := require_count("hops", hops, least=least)) > MOST_HOPS:
        raise PrivacyError(f"hops can be {MOST_HOPS} at most; got {count}. Each adds noise, so 1 or 2 is usual.")
    return count


def randomness(secure_mode: bool, seed: int | None) -> Randomness:
    if not isinstance(secure_mode, bool):
        raise PrivacyError(f"secure_mode must be True or False; got {secure_mode!r}.")
    if seed is not None and secure_mode:
        raise PrivacyError("secure_mode can't be combined with insecure_noise_seed.")
    seed = None if seed is None else require_count("insecure_noise_seed", seed, least=0)
    return Randomness(lambda: _NO_STEP, secure_mode, seed)


def noise_for(epsilon: float, delta: float) -> float:
    """The noise multiplier of one Gaussian mechanism at (ε, δ)."""
    target = Target("epsilon", require_positive("epsilon", epsilon), require_probability("delta", delta))
    return calibrate_noise_multiplier([Event(1.0, 1.0, 1)], target)


class NoisySums:
    """`hops` releases of A·H + noise, which together cost one Gaussian mechanism at `noise_multiplier`.

    With each row of H at most 1 in norm, a neighbouring graph must move A·H by at most √`rows`, as it does if that many
    rows gain one vector each. All the hops are charged to `ledger` before the first.
    """

    def __init__(
        self,
        edges: csr_array,
        rows: int,
        noise_multiplier: float,
        hops: int,
        neighbours: str,
        secret: Randomness,
        ledger: LedgerPlace,
    ) -> None:
        self._edges, self._sensitivity, self._hops, self._left = edges, math.sqrt(rows), hops, hops
        self._counter = Counter(noise_multiplier, secret.statistics())
        self._file = ledger if isinstance(ledger, LedgerFile | None) else LedgerFile(ledger)
        self.deviation = self._sensitivity * self._counter.deviation(1 / hops)
        name = f"Sums of bounded vectors over each node's neighbours, with L2 sensitivity {math.sqrt(rows):.4g} a hop"
        schedule = [[self._counter.deviation(1 / hops), hops]]
        self.entry = DeclaredEntry(name, AGGREGATION, schedule, neighbours=neighbours, noise=secret.kind)

    def __reduce__(self) -> Any:
        raise PrivacyError("An aggregator can't be copied or pickled: its budget would be spent twice.")

    def __call__(self, vectors: Array) -> Array:
        if not self._left:
            raise BudgetExceededError(
                f"All {self._hops} of the planned hops are used. Keep the sums and reuse them, or plan more hops."
            )
        if self._file is not None and self._left == self._hops:
            self._file._put(self.entry)
        self._left -= 1
        exact = self._edges @ bounded(vectors)
        return self._sensitivity * self._counter.noisy(exact / self._sensitivity, 1 / self._hops)


def sums_over_edges(
    edges: csr_array, directed: bool, epsilon: float, delta: float, hops: int, secret: Randomness, ledger: LedgerPlace
) -> NoisySums:
    """An edge adds its sender's vector to its receiver's row, and an undirected one does so both ways."""
    rows, neighbours = (1, BY_DIRECTED_EDGE) if directed else (2, BY_EDGE)
    return NoisySums(edges, rows, noise_for(epsilon, delta), require_hops(hops, 1), neighbours, secret, ledger)


def sending_weights(receives: NDArray[np.bool_]) -> Array:
    """Where only some nodes of an undirected graph get a sum, the others can send at √2 times the length.

    An edge then moves two rows by 1, one row by √2, or none, so the sensitivity stays √2. `receives` must be public.
    """
    return np.where(receives, 1, math.sqrt(2))


def to_receivers(edges: csr_array, receives: NDArray[np.bool_]) -> csr_array:
    """With empty rows for the other nodes, and each column at its `sending_weights`."""
    return (edges * receives[:, None] * sending_weights(receives)).tocsr()


class EdgeAggregator:
    """Edge-private sums over neighbours, for a model of your own. `fit_edge_private` says what the arguments mean.

    Each call of `sum` is a hop. The vectors, and all else that you release, may depend on the edges only through
    earlier sums. Nothing checks that, so the report's basis is "testing". `nodes` is public, so it must not be read
    off the edges, as PyG's `num_nodes` is where a graph has no features.

    Attributes:
        deviation: that of the noise on each value of a sum.
    """

    def __init__(
        self,
        edge_index: Tensor,
        nodes: int,
        *,
        epsilon: float,
        delta: float,
        hops: int = 1,
        directed: bool = False,
        ledger: LedgerPlace = None,
        secure_mode: bool = False,
        insecure_noise_seed: int | None = None,
    ) -> None:
        edges = adjacency(edge_index, require_count("nodes", nodes), directed)
        secret = randomness(secure_mode, insecure_noise_seed)
        self._sums = sums_over_edges(edges, directed, epsilon, delta, hops, secret, ledger)
        self._sums.entry = replace(self._sums.entry, origin="release")
        self._nodes, self._delta, self.deviation = nodes, delta, self._sums.deviation

    def sum(self, vectors: Tensor) -> Tensor:
        """For `vectors` [nodes, width], each cut to norm 1: every node's noisy sum of those of its neighbours."""
        if not (isinstance(vectors, Tensor) and vectors.is_floating_point() and vectors.shape[:-1] == (self._nodes,)):
            raise PrivacyError(f"vectors must be a tensor of floats, with a row for each of the {self._nodes} nodes.")
        return torch.from_numpy(self._sums(vectors.detach().cpu().double().numpy())).to(vectors)

    def report(self) -> Report:
        return Report(Ledger(self._sums.entry), self._delta)
