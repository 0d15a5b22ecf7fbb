"""The loader that a private loop draws from."""

import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.stats import binom
from torch.utils.data import DataLoader

from privacy.core import nested
from privacy.core.fetch import read_records
from privacy.core.randomness import generators_kept
from privacy.core.sampler import BatchPosition
from privacy.errors import PrivacyError, require_count
from privacy.run import Run
from privacy.tracing.batches import IssuedBatches, example_shapes
from privacy.tracing.generators import GlobalGenerators
from privacy.tracing.users import InOrder, one_by_one

_KEPT = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")


class PrivateLoader(DataLoader[Any]):
    """The same records and number of batches as `original`, drawn as `sampling` says.

    An empty sample yields a placeholder, so the number of steps never depends on the draw. Of n ranks, each gets the
    part of the batch that lies in its own nth of the units.
    """

    def __init__(self, run: Run) -> None:
        self._run, sampler = run, run.sampler
        original, self.sampling, self.ranks = sampler.loader, sampler.sampling, sampler.ranks
        self.records, self.users, self.unit = sampler.records, sampler.users, sampler.unit
        self._options = {name: getattr(original, name) for name in (*_KEPT, "prefetch_factor")}
        if self.users is not None:
            self._options["collate_fn"] = InOrder(original.collate_fn)
        super().__init__(original.dataset, batch_size=self.sampling.batch_size, **self._options)
        self.original, self._parts = original, 1
        self.generators = GlobalGenerators(sampler.randomness, self.ranks.rank)
        self.draws = IssuedBatches(self.generators.before_forward, banded=self.sampling.scheme == "banded")
        with generators_kept():
            some = [read_records(self.dataset, [i]) for i in self.records[:: len(self.records) // 4 + 1].tolist()]
            self._shapes = {tuple(example_shapes(original.collate_fn(nested.copied(one)))) for one in some}
            self._source = one_by_one(self.dataset) if isinstance(some[0], list) or self.users else self.dataset
        # __getitems__ can work across the records that it is asked for. Its result can't always be taken apart.
        self.reads_together = hasattr(self._source, "__getitems__") and not isinstance(some[0], list)

    @property
    def sample_rate(self) -> float:
        return self.sampling.rate

    def __len__(self) -> int:
        return self._run.sampler.batches_per_epoch * self._parts

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        planned, fetched = itertools.tee(self._plan())
        indices = (records or [int(self.records[0])] for _, records, _ in fetched)
        batches = DataLoader(self._source, batch_sampler=indices, **self._options)
        name, draw, epoch = object(), None, -1
        self.generators.start_pass(name)  # workers take their seeds from torch's
        try:
            for batch, (place, records, users) in zip(batches, planned, strict=True):
                self._shapes.add(tuple(example_shapes(batch)))
                padded, is_empty, epoch = len(self._shapes) > 1, len(records) == 0, place.epoch
                draw = self.draws.issue(batch, max(1, len(records)), place, placeholder=is_empty, padded=padded)
                draw.users, draw.records = users, records
                self.generators.fetched(name, draw)
                yield batch
                self.generators.fetching(name)
        finally:
            self.draws.open_passes.pop(epoch, None)
            self.generators.end_pass(name, draw)

    def steps_left(self) -> int:
        self._run.catch_up()
        return self._run.steps_left()

    def remaining(self) -> Iterator[Any]:
        """The batches that the plan of `make_private_with_epsilon` still has room for, over all of its epochs."""
        passes = itertools.chain.from_iterable(itertools.repeat(self))
        return itertools.islice(passes, self.steps_left() * self._parts)

    def _plan(self) -> Iterator[tuple[BatchPosition, list[int], torch.Tensor | None]]:
        sampler = self._run.sampler
        for position, sample in sampler.epoch(sampler.turn):
            for part, units in enumerate(np.array_split(sample, self._parts)):
                held = sampler.records_of(units)
                users = torch.repeat_interleave(torch.tensor([*map(len, held)])) if self.users and held else None
                yield replace(position, part=part, parts=self._parts), [*itertools.chain(*held)], users

    def split(self, most: int) -> "PrivateLoader":
        """This loader, with every batch in the same number of parts, of `most` units or fewer."""
        largest = self.sampling.batch_size
        if self.sampling.scheme != "shuffle":  # a batch is larger than this with probability under 1e-12
            largest = int(binom.isf(1e-12, math.ceil(self.sampling.dataset_size / self.ranks.size), self.sample_rate))
        parted = copy.copy(self)
        parted._parts = max(1, math.ceil(largest / most))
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
