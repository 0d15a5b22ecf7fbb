"""Keeping dropout masks and augmentations secret.

They are dealt out by a record's place in its batch, so one more record changes those of all after it. To someone who
knows the seed, that moves the sum by far more than the bound. Drawn in secret, they are as likely either way.
"""

import random

import numpy as np
import torch

from privacy.clipping.replay import RandomState
from privacy.randomness import Randomness


class GlobalGenerators:
    """Python's, NumPy's and torch's. They are hidden from the fetch of a batch to its step, and then put back."""

    def __init__(self, randomness: Randomness, rank: int) -> None:
        self._randomness, self._rank, self._turn = randomness, rank, 0
        self._own: RandomState | None = None
        self._seed: int | None = None

    def hide(self) -> int:
        """Returns the number of this call, for `put_back`."""
        self._turn += 1
        if not self._are_hidden():
            self._reseed()
        return self._turn

    def put_back(self, turn: int | None = None) -> None:
        """With a `turn`, only if nothing has asked since: an abandoned pass may be collected in a later step."""
        if turn in (None, self._turn):
            if self._own is not None and self._are_hidden():
                self._own.restore()
            self._own = self._seed = None

    def _reseed(self) -> None:
        words = self._randomness.masks(self._rank, self._turn).words(6)
        self._own, self._seed = RandomState(), int(words[0])
        torch.default_generator.manual_seed(self._seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(int(words[1]))
        random.seed(int.from_bytes(words[2:4].tobytes()))
        np.random.seed(words[4:].view(np.uint32))

    def _are_hidden(self) -> bool:
        """Not once the loop has seeded torch or loaded its state, as a resuming Trainer does."""
        return torch.initial_seed() == self._seed
