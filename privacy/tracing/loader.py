"""The loader that a private loop draws from."""

import copy
import itertools
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from privacy.core import nested
from privacy.core.fetch import can_read_at_once, read_at_once, read_records
from privacy.core.randomness import generators_kept
from privacy.core.sampler import BatchPosition, Indices
from privacy.errors import PrivacyError, require_count
from privacy.run import Run
from privacy.tracing.batches import IssuedBatches
from privacy.tracing.generators import GlobalGenerators
from privacy.tracing.padding import ExampleShapes
from privacy.tracing.splitting import Splitting
from privacy.tracing.users import InOrder, one_by_one

_KEPT = (
    *("num_workers", "collate_fn", "pin_memory", "pin_memory_device", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)
_Batch = tuple[BatchPosition, Indices]


@dataclass
class _Pass:
    """The batches of one pass, drawn in advance from `turn` on, so that their parts can be counted."""

    turn: int
    batches: list[_Batch]
    has_begun: bool = False
    has_ended: bool = False


class _Reader:
    """Reads the records of each batch, through the loader's workers if it has any."""

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        self._dataset, self._options = dataset, options
        self._indices: Iterator[list[int]] = iter(())
        self._kept: DataLoader[Any] | None = None  # with persistent workers, while no pass is using them

    def __iter__(self) -> Iterator[list[int]]:
        return self._indices

    @contextmanager
    def reading(self, indices: Iterator[list[int]]) -> Iterator[Iterator[Any]]:
        """Two passes at once each get workers of their own, or one would be handed the other's batches."""
        options = self._options
        is_in_process = not (options["num_workers"] or options["pin_memory"])
        if is_in_process and can_read_at_once(self._dataset, options["collate_fn"]):
            yield (read_at_once(self._dataset, rows) for rows in indices)
            return
        loader, self._kept, self._indices = self._kept, None, indices
        if loader is None:
            loader = DataLoader(self._dataset, batch_sampler=self, **self._options)
        batches, self._indices = iter(loader), iter(())
        try:
            yield batches
        except GeneratorExit:
            self._kept = loader
            raise
        self._kept = loader


class PrivateLoader(DataLoader[Any]):
    """The same records and number of batches as `original`, drawn as `sampling` says.

    An empty sample yields a placeholder, so the number of steps never depends on the draw. Of n ranks, each gets the
    part of the batch that lies in its own nth of the units.
    """

    def __init__(self, run: Run) -> None:
        self._run, sampler = run, run.sampler
        original, self.sampling, self.ranks = sampler.loader, sampler.sampling, sampler.ranks
        self.records, self.users, self.unit = sampler.records, sampler.users, sampler.unit
        options = {name: getattr(original, name) for name in _KEPT}
        if self.users is not None:
            options["collate_fn"] = InOrder(original.collate_fn)
        super().__init__(original.dataset, batch_size=self.sampling.batch_size, **options)
        self.original = original
        self.generators = GlobalGenerators(sampler.randomness, self.ranks.rank)
        self.draws = IssuedBatches(self.generators.before_forward, banded=self.sampling.scheme == "banded")
        self._splitting: Splitting | None = None
        self._is_undecided = False  # whether to pad, until it is first used
        self._pass: _Pass | None = None
        self._is_asked_ahead: bool | None = None  # whether its length was asked for before its first pass
        self._fixed_length = 0  # of every pass, once a framework has been told one that it will keep
        with generators_kept():
            some = [read_records(self.dataset, [i]) for i in self.records[:: len(self.records) // 4 + 1].tolist()]
            source = one_by_one(self.dataset) if isinstance(some[0], list) or self.users else self.dataset
            self._shapes_of = ExampleShapes(
                original.collate_fn, lambda times: read_records(source, [int(self.records[0])] * times)
            )
            self._shapes = {self._shapes_of(original.collate_fn(nested.copied(one))) for one in some}
        self._reader = _Reader(source, options)
        # __getitems__ can work across the records that it is asked for. Its result can't always be taken apart.
        self.reads_together = hasattr(source, "__getitems__") and not isinstance(some[0], list)

    def __reduce__(self) -> Any:
        raise PrivacyError(
            "A private loader can't be pickled: it belongs to one optimizer, and its sampling is secret. Pickle "
            "loader.original and the engine, and call make_private on them again."
        )

    def __copy__(self) -> "PrivateLoader":
        """A copy draws for the same optimizer."""
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "PrivateLoader":
        return copy.copy(self)

    @property
    def sample_rate(self) -> float:
        return self.sampling.rate

    def __len__(self) -> int:
        """Of a split loader, the parts in the pass that is under way. Between passes, those in the next if the length
        was asked for before the first, as for a progress bar; otherwise those in the last, as for an average."""
        caller = sys._getframe(1).f_globals.get("__name__", "")
        self._decide(is_counted=not caller.startswith("tqdm"))
        batches, splitting = self._run.sampler.batches_per_epoch, self._splitting
        if splitting is None or splitting.padded:
            return batches * (splitting.parts_of_largest if splitting else 1)
        # Lightning asks once, cuts any longer epoch short, and skips validation after a shorter one.
        if caller.startswith(("lightning", "pytorch_lightning")):
            self._fixed_length = self._fixed_length or splitting.parts_of_longest_pass(batches)
        if self._fixed_length:
            return self._fixed_length
        self._is_asked_ahead, current = self._is_asked_ahead in (None, True), self._pass
        if current is None or not current.has_begun or (current.has_ended and self._is_asked_ahead):
            current = self._next_pass(splitting)
        return sum(position.parts for position, _ in current.batches)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._decide(is_counted=False)
        self._is_asked_ahead = bool(self._is_asked_ahead)
        self._pass = None if self._pass and self._pass.has_ended else self._pass
        return self._one_pass(None)

    def steps_left(self) -> int:
        self._run.catch_up()
        return self._run.steps_left()

    def remaining(self) -> Iterator[Any]:
        """The batches that the plan of `make_private_with_epsilon` still has room for, over all of its epochs."""
        self._decide(is_counted=False)
        lengths = range(self.steps_left(), 0, -self._run.sampler.batches_per_epoch)
        return itertools.chain.from_iterable(map(self._one_pass, lengths))

    def split(self, most: int, *, padded: bool | None = None) -> "PrivateLoader":
        """This loader, with every batch in parts of `most` units or fewer.

        Args:
            padded: if True, every batch gets enough parts for the largest likely one, so they may be counted. If
                False, it gets only those that it needs. That takes fewer passes, but their number tells its secret
                size, so whatever counts steps must count updates: see `optimizer.step_was_skipped`. Left out, batches
                are padded on several ranks, if the optimizer has a scheduler, or if the length is asked for before
                the first pass, other than by tqdm.
        """
        parted = copy.copy(self)
        parted._splitting = Splitting(self.sampling, self.ranks.size, require_count("most", most), bool(padded))
        parted._is_undecided = padded is None
        parted._pass, parted._fixed_length, parted._is_asked_ahead = None, 0, None
        return parted

    def _decide(self, *, is_counted: bool) -> None:
        """Pad where there is a sign that parts will be counted, or where ranks may wait for each other."""
        if self._splitting is None or not self._is_undecided:
            return
        is_scheduled = any("initial_lr" in group for group in self._run.optimizer.param_groups)
        self._splitting = replace(self._splitting, padded=is_counted or is_scheduled or self.ranks.size > 1)
        self._is_undecided = False
        if self._splitting.tells_sizes:
            warnings.warn(
                "Each batch gets only the parts that it needs, so their number tells its secret size. Average weights "
                "or count toward a last step only `if not optimizer.step_was_skipped`, or ε doesn't hold. If the loop "
                "does so, or counts nothing, split with padded=False. Otherwise split with padded=True.",
                stacklevel=3,
            )

    def _one_pass(self, most_batches: int | None) -> Iterator[Any]:
        sampler, splitting, own = self._run.sampler, self._splitting, None
        if splitting:
            own = self._next_pass(splitting)
            own.has_begun = True
        sampled = itertools.islice(own.batches if own else sampler.epoch(sampler.turn), most_batches)
        planned, fetched = itertools.tee(self._parts_of(sampled))
        indices = (records or [int(self.records[0])] for _, records, _ in fetched)
        name, draw, epoch = object(), None, -1
        self.generators.start_pass(name)  # workers take their seeds from torch's
        try:
            with self._reader.reading(indices) as batches:
                for batch, (place, records, users) in zip(batches, planned, strict=True):
                    self._shapes.add(self._shapes_of(batch))
                    padded, is_empty, epoch = len(self._shapes) > 1, len(records) == 0, place.epoch
                    draw = self.draws.issue(batch, max(1, len(records)), place, placeholder=is_empty, padded=padded)
                    draw.users, draw.records = users, records
                    draw.parts_tell_size = bool(splitting and splitting.tells_sizes)
                    self.generators.fetched(name, draw)
                    yield batch
                    self.generators.fetching(name)
        finally:
            if own:
                own.has_ended = True
            self.draws.open_passes.pop(epoch, None)
            self.generators.end_pass(name, draw)

    def _next_pass(self, splitting: Splitting) -> _Pass:
        sampler = self._run.sampler
        if self._pass is None or self._pass.has_begun or self._pass.turn != sampler.turn:
            batches = list(sampler.epoch(sampler.turn))
            parts = splitting.parts([len(sample) for _, sample in batches])
            self._pass = _Pass(
                sampler.turn, [(replace(at, parts=n), sample) for (at, sample), n in zip(batches, parts, strict=True)]
            )
        if (spare := self._fixed_length - sum(position.parts for position, _ in self._pass.batches)) > 0:
            last, sample = self._pass.batches[-1]
            self._pass.batches[-1] = replace(last, parts=last.parts + spare), sample
        return self._pass

    def _parts_of(self, batches: Iterable[_Batch]) -> Iterator[tuple[BatchPosition, list[int], torch.Tensor | None]]:
        for position, sample in batches:
            for part, units in enumerate(np.array_split(sample, position.parts)):
                held = self._run.sampler.records_of(units)
                users = torch.repeat_interleave(torch.tensor([*map(len, held)])) if self.users and held else None
                yield replace(position, part=part), [*itertools.chain(*held)], users


class BatchMemoryManager:
    """Splits each batch into parts that fit in memory, as `loader.split` does. The updates stay the same.

    >>> with BatchMemoryManager(data_loader=loader, max_physical_batch_size=64, optimizer=optimizer) as parts:
    ...     for x, y in parts:  # step() on every part; the weights move after a batch's last
    ...         ...
    """

    def __init__(
        self, *, data_loader: DataLoader[Any], max_physical_batch_size: int, optimizer: Any, padded: bool | None = None
    ) -> None:
        if not isinstance(data_loader, PrivateLoader) or getattr(optimizer, "_loader", None) is not data_loader:
            raise PrivacyError("BatchMemoryManager needs the loader and the optimizer from one make_private call.")
        most = require_count("max_physical_batch_size", max_physical_batch_size)
        self._parts = data_loader.split(most, padded=padded)

    def __enter__(self) -> PrivateLoader:
        return self._parts

    def __exit__(self, *_: object) -> None:
        pass
