"""Drawing the units of each step, in the way that the ledger accounts for."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from privacy.accounting.ledger import NODE, Sampling
from privacy.core import nested
from privacy.core.randomness import Randomness, generators_kept
from privacy.core.ranks import Ranks
from privacy.core.records import NodeRecords, read_loader, read_users
from privacy.errors import PrivacyError, require_count

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class BatchPosition:
    """Physical batch `part` of `parts`, of the batch numbered `batch` in the pass over the data numbered `epoch`.

    `turn` goes on counting from one pass to the next, and says which group banded sampling drew from.
    """

    epoch: int
    batch: int
    part: int = 0
    parts: int = 1
    turn: int = 0


class Sampler:
    """Samples from the records of `loader`. A unit is a record, or with `user_ids` all the records of one user.

    Under Poisson sampling, each unit is in each batch independently. Of n ranks, each draws from its own nth of them.
    """

    def __init__(
        self, loader: DataLoader[Any], randomness: Randomness, *, poisson: bool, bands: int = 1, user_ids: Any = None
    ) -> None:
        self.loader, self.randomness, self.ranks = loader, randomness, Ranks.current()
        self.records, batch_size, drop_last = read_loader(loader)
        self.users = None if user_ids is None else read_users(user_ids, loader.dataset, self.records)
        size = len(self.records if self.users is None else self.users)
        if self.users is not None and not poisson:
            raise PrivacyError("user_ids needs poisson_sampling.")
        if self.users is not None and batch_size > size:
            raise PrivacyError(
                f"With user_ids the batch size counts users, and {batch_size} is more than the {size} users. Lower "
                "batch_size, or in a trainer per_device_train_batch_size × gradient_accumulation_steps × the processes."
            )
        scheme = "shuffle" if not poisson else "banded" if require_count("bands", bands) > 1 else "poisson"
        self.sampling = Sampling(scheme, size, batch_size, bands)
        self.batches_per_epoch = (math.floor if drop_last else math.ceil)(size / batch_size)
        with generators_kept():
            is_graph = nested.is_graph(loader.dataset[int(self.records[0])])
        record = NODE if isinstance(loader.dataset, NodeRecords) else "graph" if is_graph else "example"
        self.unit = record if self.users is None else "user"
        self.turn = 0  # the one after the last step's
        self._epochs = itertools.count()
        self._groups: list[Indices] = []

    def epoch(self, turn: int) -> Iterator[tuple[BatchPosition, Indices]]:
        """A new pass over the data that starts at `turn`: each batch's position, and this rank's units in it."""
        epoch = next(self._epochs)
        for batch, units in enumerate(itertools.islice(self._samples(epoch, turn), self.batches_per_epoch)):
            yield BatchPosition(epoch, batch, turn=turn + batch), units[units % self.ranks.size == self.ranks.rank]

    def records_of(self, units: Indices) -> list[list[int]]:
        """Each unit's indices into the data set."""
        return self.records[units, None].tolist() if self.users is None else [self.users[i].tolist() for i in units]

    def _samples(self, epoch: int, turn: int) -> Iterator[Indices]:
        sampling, source = self.sampling, self.randomness.sampler(epoch)
        size, bands = sampling.dataset_size, sampling.bands
        if sampling.scheme == "shuffle":
            return iter(np.split(source.permutation(size), range(sampling.batch_size, size, sampling.batch_size)))
        if sampling.scheme == "poisson":
            return (source.poisson(size, sampling.rate) for _ in itertools.count())
        if not self._groups:  # each unit's is drawn by itself, so that no other's depends on its presence
            group = (self.randomness.groups().words(size) % bands).astype(np.int64)
            self._groups += np.split(group.argsort(stable=True), np.bincount(group, minlength=bands).cumsum()[:-1])
        groups = (self._groups[one % bands] for one in itertools.count(turn))
        return (group[source.poisson(len(group), sampling.event(1.0, 1).sample_rate)] for group in groups)
