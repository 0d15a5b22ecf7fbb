"""The loader that a private loop draws from."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import binom
from torch.utils.data import DataLoader

from privacy.accounting.ledger import Sampling
from privacy.clipping import nested
from privacy.clipping.replay import generators_kept
from privacy.errors import PrivacyError, require_count
from privacy.randomness import Randomness
from privacy.ranks import Ranks
from privacy.sampling.draws import Draws, Place, example_shapes
from privacy.sampling.generators import GlobalGenerators
from privacy.sampling.records import read_loader
from privacy.sampling.users import InOrder, one_by_one, read_users

_KEPT = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")


class PrivateLoader(DataLoader[Any]):
    """The same records and number of batches as `original`, drawn as `sampling` says.

    Under Poisson sampling, each unit is in each batch independently, with probability `sample_rate`. An empty sample
    yields a placeholder, so the number of steps never depends on the draw. A unit is a record, or with `user_ids` all
    the records of one user. Of n ranks, each gets the part of the batch that lies in its own nth of the units.
    """

    original: DataLoader[Any]
    steps_left: Callable[[], int]  # set by the engine

    def __init__(
        self, original: DataLoader[Any], randomness: Randomness, *, poisson: bool, bands: int = 1, user_ids: Any = None
    ) -> None:
        if isinstance(original, PrivateLoader):
            original = original.original
        self.records, batch_size, drop_last = read_loader(original)
        self.users = None if user_ids is None else read_users(user_ids, original.dataset, self.records)
        size = len(self.records if self.users is None else self.users)
        if self.users is not None and (not poisson or batch_size > size):
            raise PrivacyError(f"user_ids needs poisson_sampling, and a batch_size of at most the {size} users.")
        scheme = "shuffle" if not poisson else "banded" if require_count("bands", bands) > 1 else "poisson"
        self.sampling = Sampling(scheme, size, batch_size, bands)
        self._options = {name: getattr(original, name) for name in (*_KEPT, "prefetch_factor")}
        if self.users is not None:
            self._options["collate_fn"] = InOrder(original.collate_fn)
        super().__init__(original.dataset, batch_size=batch_size, **self._options)
        self.original, self.ranks, self._randomness = original, Ranks.current(), randomness
        self.generators = GlobalGenerators(randomness, self.ranks.rank)
        self.draws = Draws(self.generators.before_forward, banded=scheme == "banded")
        self._batches = (math.floor if drop_last else math.ceil)(size / batch_size)
        self._epochs = itertools.count()
        self._parts = 1
        self._groups: list[NDArray[np.int64]] = []
        with generators_kept():
            some = [self.dataset[int(index)] for index in self.records[:: len(self.records) // 4 + 1]]
            self.unit = "user" if self.users is not None else "graph" if nested.is_graph(some[0]) else "example"
            self._shapes = {tuple(example_shapes(self.collate_fn([record]))) for record in some}

    @property
    def sample_rate(self) -> float:
        return self.sampling.rate

    def __len__(self) -> int:
        return self._batches * self._parts

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        planned, fetched = itertools.tee(self._plan(next(self._epochs), self.draws.turn))
        indices = (records.tolist() or [int(self.records[0])] for _, records, _ in fetched)
        dataset = self.dataset if self.users is None else one_by_one(self.dataset)
        batches = DataLoader(dataset, batch_sampler=indices, **self._options)
        name, draw = object(), None
        self.generators.start_pass(name)  # workers take their seeds from torch's
        try:
            for batch, (place, records, users) in zip(batches, planned, strict=True):
                self._shapes.add(tuple(example_shapes(batch)))
                padded, is_empty = len(self._shapes) > 1, len(records) == 0
                draw = self.draws.issue(batch, max(1, len(records)), place, placeholder=is_empty, padded=padded)
                draw.users = users
                self.generators.fetched(name, draw)
                yield batch
                self.generators.fetching(name)
        finally:
            self.generators.end_pass(name, draw)

    def remaining(self) -> Iterator[Any]:
        """The batches that the plan of `make_private_with_epsilon` still has room for, over all of its epochs."""
        passes = itertools.chain.from_iterable(itertools.repeat(self))
        return itertools.islice(passes, self.steps_left() * self._parts)

    def _plan(self, epoch: int, turn: int) -> Iterator[tuple[Place, NDArray[np.int64], torch.Tensor | None]]:
        for batch, sample in enumerate(itertools.islice(self._samples(epoch, turn), self._batches)):
            own = sample[sample % self.ranks.size == self.ranks.rank]
            for part, units in enumerate(np.array_split(own, self._parts)):
                place = Place(epoch, batch, part, self._parts, turn + batch)
                if self.users is None or not len(units):
                    yield place, self.records[units], None
                else:
                    held = [self.users[unit] for unit in units]
                    yield place, np.concatenate(held), torch.repeat_interleave(torch.tensor([*map(len, held)]))

    def _samples(self, epoch: int, turn: int) -> Iterator[NDArray[np.int64]]:
        sampling, source = self.sampling, self._randomness.sampler(epoch)
        size, bands = sampling.dataset_size, sampling.bands
        if sampling.scheme == "shuffle":
            return iter(np.split(source.permutation(size), range(sampling.batch_size, size, sampling.batch_size)))
        if sampling.scheme == "poisson":
            return (source.poisson(size, sampling.rate) for _ in itertools.count())
        if not self._groups:  # each unit's is drawn by itself, so that no other's depends on its presence
            group = (self._randomness.groups().words(size) % bands).astype(np.int64)
            self._groups += np.split(group.argsort(stable=True), np.bincount(group, minlength=bands).cumsum()[:-1])
        groups = (self._groups[one % bands] for one in itertools.count(turn))
        return (group[source.poisson(len(group), sampling.event(1.0, 1).sample_rate)] for group in groups)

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
