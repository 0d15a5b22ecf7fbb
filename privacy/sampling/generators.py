"""Keeping dropout masks and augmentations secret.

They are dealt out by a record's place in its batch, so one more record changes those of all after it. To someone who
knows the seed, that moves the sum by far more than the bound. Drawn in secret, they are as likely either way.
"""

import random
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from privacy.clipping.replay import RandomState
from privacy.randomness import Randomness
from privacy.sampling.draws import Draw

_TWISTER = slice(3, 627)  # where torch's CPU state, read as int64, has its Mersenne Twister's words


@dataclass
class _Process:
    """What all loaders share, as they share the generators."""

    own: RandomState | None = None  # the script's state, while that is set aside
    seed: int | None = None  # what torch reports until the script seeds it, or loads a state
    latest: "weakref.WeakKeyDictionary[GlobalGenerators, Draw]" = field(default_factory=weakref.WeakKeyDictionary)


_process = _Process()


class GlobalGenerators:
    """Python's, NumPy's and torch's. They are hidden from the fetch of a batch to its step, and then put back."""

    def __init__(self, randomness: Randomness, rank: int) -> None:
        self._randomness, self._rank, self._turn = randomness, rank, 0
        self._seed: int | None = None

    def start_pass(self) -> None:
        if torch.initial_seed() != _process.seed:  # the script has moved on from any batch that it left unused
            _process.own = None
            _process.latest.clear()
        self.hide()

    def fetched(self, draw: Draw) -> None:
        """New seeds, as the data set may have set its own."""
        _process.latest[self] = draw
        self.hide()

    def end_pass(self, draw: Draw | None) -> None:
        """`draw` is its last. An abandoned pass may be collected at any time, even in another's step."""
        is_latest = _process.latest.get(self) is draw and torch.initial_seed() == self._seed
        if is_latest and not _waiting():
            _put_back()

    def before_forward(self, is_transformed: bool) -> None:
        """The same state of torch's gives the same masks, for checkpointing and for DiSK's second point."""
        if is_transformed and torch.initial_seed() != _process.seed:
            warnings.warn(
                "torch was seeded after this batch was fetched, and the loop has changed the batch. If that was at "
                "random, ε doesn't hold against anyone who knows the seed. Seed once, before the loop.",
                stacklevel=2,
            )
        if torch.initial_seed() == self._seed:
            _seed_python_and_numpy()
        else:
            self.hide()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        _put_back()
        try:
            yield
        finally:
            for generators in _waiting()[:1]:
                generators.hide()

    def hide(self) -> None:
        self._turn += 1
        words = self._randomness.masks(self._rank, self._turn).words(2 + 312)
        _process.own = _process.own or RandomState()
        _process.seed = self._seed = int(words[0])
        state = torch.default_generator.manual_seed(self._seed).get_state()  # a seed counts for only 32 bits
        state.numpy().view(np.int64)[_TWISTER] = words[2:].view(np.uint32)
        torch.set_rng_state(state)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(int(words[1]))
        _seed_python_and_numpy()


def _seed_python_and_numpy() -> None:
    words = torch.randint(2**62, (8,), device="cpu").numpy()
    random.seed(words[:4].tobytes())
    np.random.seed(words[4:].view(np.uint32))


def _waiting() -> list[GlobalGenerators]:
    """Those whose latest batch still awaits its step."""
    return [generators for generators, draw in _process.latest.items() if not draw.spent]


def _put_back() -> None:
    if _process.own is not None:
        _process.own.restore()
    _process.own = _process.seed = None
