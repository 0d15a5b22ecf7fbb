"""The one way out of the shards: bound each report, sum over all of them, and add Gaussian noise."""

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from torch import Tensor

from privacy.accounting import planning
from privacy.accounting.events import Event
from privacy.accounting.ledger import BY_PERSON, DeclaredEntry, Ledger
from privacy.core.noise import fill
from privacy.core.randomness import Randomness, Source, SystemSource
from privacy.counts import Counter
from privacy.errors import BudgetExceededError, PrivacyError, require_count, require_positive, require_probability
from privacy.ledger_file import LedgerFile
from privacy.reporting.report import Report
from privacy.teachers.shards import Shards


class Aggregator:
    """Spends one (ε, δ) on Gaussian releases. Neighbours add or remove a record, or with `by_person` all of an id's.

    Releases of sensitivity Δ and noise σ compose exactly to one with μ² = Σ (Δ/σ)². The whole μ is charged before the
    first, and each takes a `share` of μ². The bound never depends on the data, and claims no gain from sampling.
    `epsilon=None` adds no noise and proves nothing. `threshold_delta` is the part of δ that is set aside for finding
    frequent values with a `counter`.
    """

    def __init__(
        self,
        epsilon: float | None,
        delta: float,
        *,
        name: str = "Teacher ensemble",
        by_person: bool = False,
        ledger: LedgerFile | str | os.PathLike[str] | None = None,
        secure_mode: bool = False,
        insecure_noise_seed: int | None = None,
        threshold_delta: float = 0.0,
    ) -> None:
        self._delta, self._by_person, self._left = require_probability("delta", delta), by_person, 1.0
        if insecure_noise_seed is not None:
            require_count("insecure_noise_seed", insecure_noise_seed, least=0)
            if secure_mode:
                raise PrivacyError("secure_mode can't be combined with insecure_noise_seed.")
        self._randomness = Randomness(itertools.count().__next__, bool(secure_mode), insecure_noise_seed)
        self.noise_multiplier = 0.0  # 1/μ
        if not 0 <= threshold_delta < delta:
            raise PrivacyError(f"threshold_delta must be at least 0 and below delta; got {threshold_delta!r}.")
        if epsilon is not None:
            target = planning.Target("epsilon", require_positive("epsilon", epsilon), delta - threshold_delta)
            self.noise_multiplier = planning.calibrate_noise_multiplier([Event(1.0, 1.0, 1)], target)
        neighbours = BY_PERSON if by_person else "add_remove"
        self._entry = DeclaredEntry(
            name,
            "release",
            [[self.noise_multiplier, 1]],
            neighbours=neighbours,
            noise=self._randomness.kind,
            delta=0.0 if epsilon is None else threshold_delta,
        )
        self._counter = _SharedCounter(self, self._entry.delta)
        if ledger is not None and epsilon is None:
            raise PrivacyError("A release with no noise can't be charged to a ledger.")
        self._file = ledger if isinstance(ledger, LedgerFile | None) else LedgerFile(ledger)

    def __reduce__(self) -> Any:
        raise PrivacyError("An aggregator can't be copied or pickled: its budget would be spent twice.")

    @property
    def left(self) -> float:
        """The share of μ² that isn't spent yet."""
        return max(self._left, 0.0)

    @property
    def counter(self) -> Counter:
        """Noisy counts out of this budget. With `by_person`, count only the records of `representatives`."""
        return self._counter

    def representatives(self, records: int, ids: Sequence[Any] | np.ndarray | None = None) -> np.ndarray:
        """The number of one record of each person, chosen in secret and apart from everyone else's."""
        if not (shards := self.shards(records, None, ids)).by_person:
            return np.arange(records)
        order = np.argsort(self.source().words(records), kind="stable")
        return np.sort(order[np.unique(shards.owner[order], return_index=True)[1]])

    def report(self) -> Report:
        return Report(Ledger(self._entry), self._delta)

    def source(self) -> Source:
        """Fresh secret random numbers, as for a `Resampler`."""
        return self._randomness.noise()

    def shards(self, records: int, teachers: int | None, ids: Sequence[Any] | np.ndarray | None = None) -> Shards:
        """`teachers` must be public. With None, each record or person reports alone."""
        return self._own(Shards.draw(records, teachers, ids, self.source()))

    def deviation(self, share: float, sensitivity: float) -> float:
        return self.noise_multiplier * sensitivity / math.sqrt(share)

    def gradients(self, reports: Tensor, share: float, *, top_k: int | None = None) -> Tensor:
        """The noisy sum of every teacher's report, [teachers, samples, width], each clipped whole to norm 1.

        A report that isn't finite counts as zero. With `top_k`, each sample's row is first replaced by the signs of its
        k largest entries. Δ = 2, for all the samples together.
        """
        reports = reports.detach().cpu().double()
        reports = torch.where(reports.isfinite().flatten(1).all(1)[:, None, None], reports, 0)
        if top_k is not None:
            places = reports.abs().topk(min(require_count("top_k", top_k), reports.shape[2])).indices
            reports = torch.zeros_like(reports).scatter_(2, places, reports.gather(2, places).sign())
        scales = 1 / reports.flatten(1).norm(dim=1).clamp(min=1)
        return torch.from_numpy(self._noisy(torch.tensordot(scales, reports, 1).numpy(), 2.0, share))

    def argmax(self, votes: np.ndarray, classes: int, share: float) -> np.ndarray:
        """The noisy winner of each query, from `votes` [teachers, queries]. A vote for no class is an abstention.

        One teacher moves two counts of every query by 1, so Δ = √(2 × queries).
        """
        counts = np.stack([(votes == one).sum(0) for one in range(require_count("classes", classes))], 1)
        return self._noisy(counts, math.sqrt(2 * votes.shape[1]), share).argmax(1)

    def histograms(
        self, shards: Shards, tables: Sequence[tuple[np.ndarray, int]], weights: np.ndarray, share: float
    ) -> list[np.ndarray]:
        """For each (cell of each record, number of cells): noisy weighted counts, all in one release.

        Each shard's report over all the tables is scaled to norm 1. No two are opposed, so Δ = √2 with teachers.
        """
        owner, weights, squares = self._own(shards).owner, _usable(weights), np.zeros(shards.count)
        for cells, size in tables:
            squares += csr_array((weights, (owner, cells)), shape=(shards.count, size)).power(2).sum(1)
        scales = weights / np.maximum(np.sqrt(squares), 1e-100)[owner]
        exact = np.concatenate([np.bincount(cells, scales, size) for cells, size in tables])
        noisy = self._noisy(exact, shards.sensitivity(never_opposed=True), share)
        return np.split(noisy, np.cumsum([size for _, size in tables])[:-1])

    def moments(
        self,
        shards: Shards,
        blocks: tuple[np.ndarray, int],
        vectors: Tensor,
        weights: np.ndarray,
        share: float,
        *,
        anchor: float,
        second: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """For each of (block of each record, number of blocks): noisy Σ s and Σ s·v, or Σ s·v·vᵀ if `second`.

        A record adds weight × (anchor, its moment) to its block of its shard's report, and s scales that report to
        norm at most 1. Δ = 2 with teachers, or √2 for second moments, which are never opposed.
        """
        (block, count), owner = blocks, self._own(shards).owner
        lengths = torch.linalg.vector_norm(vectors, dim=1, dtype=torch.float64).numpy()
        sizes = np.hypot(require_positive("anchor", anchor), lengths ** (1 + second))
        weights = _usable(weights) * (sizes < 1e50)
        # Within a block by the triangle inequality, which never needs a report to be formed.
        parts = csr_array((weights * np.nan_to_num(sizes, posinf=0), (owner, block)), shape=(shards.count, count))
        scales = weights / np.maximum(np.sqrt(parts.power(2).sum(1)), 1e-100)[owner]
        exact = np.zeros((count, 1 + vectors.shape[1] ** (1 + second)))
        order = np.flatnonzero(scales)[np.argsort(block[scales > 0], kind="stable")]
        for row, own in zip(exact, np.split(order, np.searchsorted(block[order], np.arange(1, count))), strict=True):
            for piece in np.array_split(own, len(own) // 8192 + 1):
                values, scale = vectors[piece].double(), torch.from_numpy(scales[piece])
                row[0] += anchor * scales[piece].sum()
                row[1:] += ((values.T * scale) @ values if second else scale @ values).flatten().numpy()
        noisy = torch.from_numpy(self._noisy(exact, shards.sensitivity(never_opposed=second), share))
        return noisy[:, 0] / anchor, noisy[:, 1:].unflatten(1, [vectors.shape[1]] * (1 + second))

    def _own(self, shards: Shards) -> Shards:
        if shards.by_person != self._by_person:
            raise PrivacyError("Give ids exactly when the aggregator has by_person=True, or its claim would be wrong.")
        return shards

    def _noisy(self, exact: np.ndarray, sensitivity: float, share: float) -> np.ndarray:
        # Shares that add up to 1 may pass it by rounding, so all the noise has a margin to match.
        if require_positive("share", share) > self._left + 1e-9:
            raise BudgetExceededError(f"A share of {share:g} was asked for, and {max(self._left, 0):g} is left.")
        if self._file is not None:
            self._file._put(self._entry)
            self._file = None
        self._left -= share
        noise = torch.empty(exact.shape, dtype=torch.float64)
        fill(noise, self.deviation(share, sensitivity) * (1 + 1e-9), self.source())
        return exact + noise.numpy()


class _SharedCounter(Counter):
    def __init__(self, aggregator: Aggregator, delta: float) -> None:
        super().__init__(aggregator.noise_multiplier, SystemSource(), delta)
        self._aggregator = aggregator

    def noisy(self, counts: ArrayLike, share: float) -> np.ndarray:
        return self._aggregator._noisy(np.asarray(counts, np.float64), 1.0, share)


def _usable(weights: np.ndarray) -> np.ndarray:
    """A weight outside the range in which squares are exact enough counts as zero."""
    return np.where((weights > 1e-30) & (weights < 1e30), weights, 0.0)
