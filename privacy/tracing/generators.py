"""Keeping dropout masks and augmentations secret.

They are dealt out by a record's place in its batch, so one more record changes those of all after it. To someone who
knows the seed, that moves the sum by far more than the bound. Drawn in secret, they are as likely either way.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray

from privacy.core.randomness import (
    PYTHON_WORDS,
    TORCH_WORDS,
    Randomness,
    RandomState,
    seed_python_and_numpy,
    seed_torch,
)
from privacy.tracing.batches import IssuedBatch


@dataclass
class _Process:
    """What all loaders share, as they share the generators."""

    own: RandomState | None = None  # the script's state, while that is set aside
    seed: int | None = None  # what torch reports until the script seeds it, or loads a state
    latest: "weakref.WeakKeyDictionary[GlobalGenerators, IssuedBatch]" = field(
        default_factory=weakref.WeakKeyDictionary
    )
    passes: dict[object, int] = field(default_factory=dict)  # the thread that last took a batch from each open one
    reading: set[object] = field(default_factory=set)  # the passes that are in the middle of a fetch
    lock: threading.RLock = field(default_factory=threading.RLock)


_process = _Process()
if hasattr(os, "register_at_fork"):  # a worker may be forked while another thread holds the lock
    os.register_at_fork(after_in_child=lambda: setattr(_process, "lock", threading.RLock()))


class GlobalGenerators:
    """Python's, NumPy's and torch's. They are hidden from the fetch of a batch to its step, and then put back.

    While another thread fetches, they stay hidden throughout, and that thread leaves torch's alone: a forward pass
    may be under way.
    """

    def __init__(self, randomness: Randomness, rank: int) -> None:
        self._randomness, self._rank, self._turn = randomness, rank, 0
        self._seed: int | None = None
        self._loop_thread = threading.get_ident()

    def start_pass(self, name: object) -> None:
        with _process.lock:
            if torch.initial_seed() != _process.seed:  # the script has moved on from any batch that it left unused
                _process.own = None
                _process.latest.clear()
            self.fetching(name)

    def fetching(self, name: object) -> None:
        """The pass called `name` is about to read records."""
        with _process.lock:
            _process.passes[name] = threading.get_ident()
            _process.reading.add(name)
            if threading.get_ident() == self._loop_thread or torch.initial_seed() != _process.seed:
                self.hide()
            else:
                seed_python_and_numpy(self._words(PYTHON_WORDS))

    def fetched(self, name: object, draw: IssuedBatch) -> None:
        """New seeds, as the data set may have set its own."""
        with _process.lock:
            _process.latest[self] = draw
            self.fetching(name)
            _process.reading.remove(name)

    def end_pass(self, name: object, draw: IssuedBatch | None) -> None:
        """`draw` is its last. An abandoned pass may be collected at any time, even in another's step."""
        with _process.lock:
            del _process.passes[name]
            _process.reading.discard(name)
            is_latest = _process.latest.get(self) is draw and torch.initial_seed() == self._seed
            if is_latest and not _waiting():
                _put_back()

    def before_forward(self, is_transformed: bool) -> None:
        """The same state of torch's gives the same masks, for checkpointing and for DiSK's second point."""
        self._loop_thread = threading.get_ident()
        if _fetched_elsewhere():
            warnings.warn(
                "Another thread fetches private batches, and shares this one's generators. While it does, ε doesn't "
                "hold for draws from any seed that is set, and probes may take its draws for examples that mix. To "
                "fetch in the background, give the DataLoader num_workers instead.",
                stacklevel=2,
            )
        if is_transformed and torch.initial_seed() != _process.seed:
            warnings.warn(
                "The loop has changed this batch after seeding torch, or after stepping on a later batch. If that was "
                "at random, ε doesn't hold against anyone who knows the seed. Seed once, before the loop, and take "
                "the batches in order.",
                stacklevel=2,
            )
        if torch.initial_seed() == self._seed:
            seed_python_and_numpy_from_torch()
        else:
            self.hide()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        _put_back()
        try:
            yield
        finally:
            with _process.lock:
                if waiting := _waiting():
                    waiting[0].hide()
                else:
                    _put_back()  # another thread's pass may have ended during the step

    def hide(self) -> None:
        with _process.lock:
            _process.own = _process.own or RandomState()
            seed_torch(self._words(TORCH_WORDS))
            _process.seed = self._seed = torch.initial_seed()
            seed_python_and_numpy_from_torch()

    def _words(self, count: int) -> NDArray[Any]:
        self._turn += 1
        return self._randomness.masks(self._rank, self._turn).words(count)


def seed_python_and_numpy_from_torch() -> None:
    seed_python_and_numpy(torch.randint(2**62, (PYTHON_WORDS,), device="cpu").numpy())


def _waiting() -> list[GlobalGenerators]:
    """Those whose latest batch still awaits its step."""
    return [generators for generators, draw in _process.latest.items() if not draw.spent]


def _fetched_elsewhere() -> bool:
    with _process.lock:
        return bool(set(_process.passes.copy().values()) - {threading.get_ident()})


def _put_back() -> None:
    with _process.lock:
        if _process.reading or _fetched_elsewhere():
            return
        if _process.own is not None:
            _process.own.restore()
        _process.own = _process.seed = None
