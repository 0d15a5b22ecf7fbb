"""The secret random numbers behind sampling and noise. None of it follows a global seed, or outlives its use."""

import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_SAMPLING, _NOISE, _GROUPS, _MASKS = range(4)


class Source:
    """A generator with 192 bits of secret state, seeded for one epoch's sampling or one step's noise."""

    def __init__(self, seed: np.random.SeedSequence) -> None:
        self._generator = np.random.Generator(np.random.SFC64(seed))

    def words(self, count: int) -> NDArray[np.uint64]:
        return self._generator.bit_generator.random_raw(count)

    def poisson(self, size: int, rate: float) -> NDArray[np.int64]:
        """Each of range(size) independently with probability `rate`, in time that grows with the sample alone."""
        return np.sort(self._generator.choice(size, self._generator.binomial(size, rate), replace=False))

    def permutation(self, size: int) -> NDArray[np.int64]:
        return self._generator.permutation(size)


class SystemSource(Source):
    """OpenSSL's cryptographic generator, which the operating system seeds. It is several times as fast as that."""

    def __init__(self) -> None:
        pass

    def words(self, count: int) -> NDArray[np.uint64]:
        return np.frombuffer(bytearray(ssl.RAND_bytes(8 * count)), dtype=np.uint64)

    def poisson(self, size: int, rate: float) -> NDArray[np.int64]:
        return np.flatnonzero(self.words(size) >> 11 < int(rate * 2**53))

    def permutation(self, size: int) -> NDArray[np.int64]:
        return np.argsort(self.words(size))


@dataclass(frozen=True, repr=False)
class Randomness:
    """Hands out sources. With a `seed`, `steps` (the ledger's count) keeps a resumed run from repeating itself."""

    steps: Callable[[], int]
    secure: bool = False
    seed: int | None = None

    @property
    def kind(self) -> str:
        return "seeded" if self.seed is not None else "cryptographic" if self.secure else "entropy"

    def sampler(self, epoch: int) -> Source:
        return self._source(_SAMPLING, epoch)

    def groups(self) -> Source:
        return self._source(_GROUPS)

    def noise(self) -> Source:
        return self._source(_NOISE)

    def masks(self, rank: int, turn: int) -> Source:
        return self._source(_MASKS, rank, turn)

    def _source(self, *key: int) -> Source:
        if self.secure:
            return SystemSource()
        entropy = int.from_bytes(os.urandom(32)) if self.seed is None else self.seed
        return Source(np.random.SeedSequence(entropy, spawn_key=(*key, self.steps()), pool_size=8))
