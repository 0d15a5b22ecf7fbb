"""The secret random numbers behind sampling and noise. None of it follows a global seed, or outlives its use."""

import os
import random
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

_SAMPLING, _NOISE, _GROUPS, _MASKS, _STATISTICS = range(5)
_TWISTER = slice(3, 627)  # where torch's CPU state, read as int64, has its Mersenne Twister's words
TORCH_WORDS, PYTHON_WORDS = 314, 8  # of 64 bits, that seeding takes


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

    def noise(self, rank: int = 0) -> Source:
        """With a seed too, each rank's is its own: the same noise on two shards would cancel in their difference."""
        return self._source(_NOISE, rank) if rank else self._source(_NOISE)

    def statistics(self) -> Source:
        return self._source(_STATISTICS)

    def masks(self, rank: int, *key: int) -> Source:
        """For the draws of users' code: dropout masks and augmentations."""
        return self._source(_MASKS, rank, *key)

    def _source(self, *key: int) -> Source:
        if self.secure:
            return SystemSource()
        entropy = int.from_bytes(os.urandom(32)) if self.seed is None else self.seed
        return Source(np.random.SeedSequence(entropy, spawn_key=(*key, self.steps()), pool_size=8))


class RandomState:
    """Python's, NumPy's and torch's global generators, on which users' code draws for dropout and augmentation."""

    def __init__(self) -> None:
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch[0])
        torch.cuda.set_rng_state_all(self._torch[1:])

    def has_moved(self) -> bool:
        same_numpy = all(map(np.array_equal, self._numpy, np.random.get_state()))
        return not (same_numpy and self._python == random.getstate() and is_torch_state(self._torch))


def torch_state() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [])]


def is_torch_state(state: list[torch.Tensor]) -> bool:
    return all(map(torch.equal, state, torch_state()))


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leave the global generators as they were. How far records move them would tell of those records."""
    before = RandomState()
    try:
        yield
    finally:
        before.restore()


def seed_torch(words: NDArray[np.uint64]) -> None:
    """Fill the whole state of the CPU's generator, as its seed counts for only 32 bits."""
    state = torch.Generator().manual_seed(int(words[0])).get_state()
    state.numpy().view(np.int64)[_TWISTER] = words[2:].view(np.uint32)
    torch.set_rng_state(state)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(int(words[1]))


def seed_python_and_numpy(words: NDArray[np.uint64]) -> None:
    random.seed(words[:4].tobytes())
    np.random.seed(words[4:].view(np.uint32))


def seed_all(secret: Source) -> None:
    """torch's, Python's and NumPy's global generators."""
    seed_torch(secret.words(TORCH_WORDS))
    seed_python_and_numpy(secret.words(PYTHON_WORDS))
