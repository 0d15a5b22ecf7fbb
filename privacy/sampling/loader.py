"""The loader that a private loop draws from."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom
from torch.utils.data import DataLoader

from privacy.accounting.ledger import Sampling
from privacy.errors import PrivacyError, require_count
from privacy.randomness import Randomness
from privacy.sampling.draws import Draws, Place, example_shapes
from privacy.sampling.records import read_loader

_KEPT = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")


class PrivateLoader(DataLoader[Any]):
    """The same records and number of batches as `original`, drawn as `sampling` says.

    Under Poisson sampling, each record is in each batch independently, with probability `sample_rate`. An empty
    sample yields a placeholder, so the number of steps never depends on the draw.
    """

    original: DataLoader[Any]

    def __init__(self, original: DataLoader[Any], randomness: Randomness, *, poisson: bool) -> None:
        if isinstance(original, PrivateLoader):
            original = original.original
        self.records, batch_size, drop_last = read_loader(original)
        self.sampling = Sampling("poisson" if poisson else "shuffle", len(self.records), batch_size)
        self._options = {name: getattr(original, name) for name in (*_KEPT, "prefetch_factor")}
        super().__init__(original.dataset, batch_size=batch_size, **self._options)
        self.original, self.draws, self._randomness = original, Draws(), randomness
        self._batches = (math.floor if drop_last else math.ceil)(len(self.records) / batch_size)
        self._epochs = itertools.count()
        self._parts = 1
        alone = (self.collate_fn([self.dataset[int(index)]]) for index in self.records[:: len(self.records) // 4 + 1])
        self._shapes = {tuple(example_shapes(batch)) for batch in alone}

    @property
    def sample_rate(self) -> float:
        return self.sampling.rate

    def __len__(self) -> int:
        return self._batches * self._parts

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        planned, fetched = itertools.tee(self._plan(next(self._epochs)))
        indices = (self.records[sample].tolist() or [int(self.records[0])] for _, sample in fetched)
        batches = DataLoader(self.dataset, batch_sampler=indices, **self._options)
        for batch, (place, sample) in zip(batches, planned, strict=True):
            self._shapes.add(tuple(example_shapes(batch)))
            padded = len(self._shapes) > 1
            self.draws.issue(batch, max(1, len(sample)), place, placeholder=len(sample) == 0, padded=padded)
            yield batch

    def _plan(self, epoch: int) -> Iterator[tuple[Place, NDArray[np.int64]]]:
        source, size, step = self._randomness.sampler(epoch), len(self.records), self.sampling.batch_size
        order = None if self.sampling.scheme == "poisson" else source.permutation(size)
        for batch in range(self._batches):
            sample = source.poisson(size, self.sampling.rate) if order is None else order[batch * step :][:step]
            for part, piece in enumerate(np.array_split(sample, self._parts)):
                yield Place(epoch, batch, part, self._parts), piece

    def split(self, most: int) -> "PrivateLoader":
        """This loader, with every batch in the same number of parts, of `most` records or fewer."""
        largest = self.sampling.batch_size
        if self.sampling.scheme == "poisson":  # a batch is larger than this with probability under 1e-12
            largest = max(largest, int(binom.isf(1e-12, len(self.records), self.sampling.rate)))
        parted = copy.copy(self)
        parted._parts = math.ceil(largest / most)
        return parted


class BatchMemoryManager:
    """Splits each batch into parts that fit in memory. The guarantee and the updates stay the same.

    >>> with BatchMemoryManager(data_loader=loader, max_physical_batch_size=64, optimizer=optimizer) as parts:
    ...     for x, y in parts:  # step() on every part; the weights move after a batch's last
    ...         ...
    """

    def __init__(self, *, data_loader: DataLoader[Any], max_physical_batch_size: int, optimizer: Any) -> None:
        if not isinstance(data_loader, PrivateLoader) or getattr(optimizer, "_loader", None) is not data_loader:
            raise PrivacyError("BatchMemoryManager needs the loader and the optimizer from one make_private call.")
        self._parts = data_loader.split(require_count("max_physical_batch_size", max_physical_batch_size))

    def __enter__(self) -> PrivateLoader:
        return self._parts

    def __exit__(self, *_: object) -> None:
        pass
