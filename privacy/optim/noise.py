"""Gaussian noise from a secret source."""

import math

import numpy as np
import torch
from torch import Tensor

from privacy.randomness import Source, SystemSource

_CHUNK = 1 << 19
_SMALL = 1 << 15
CACHED = 1 << 16  # float64 values that are worked on at once


class Noise:
    """One step's N(0, std²) values. Those of the small tensors are drawn together, as each draw has a fixed cost."""

    def __init__(self, std: float, source: Source, sizes: list[int]) -> None:
        self._std, self._source = std, source
        self._wanted = sum(size for size in sizes if size <= _SMALL)
        self._pool = torch.empty(0)

    def fill(self, out: Tensor) -> None:
        size = out.numel()
        if size > _SMALL:
            fill(out, self._std, self._source)
            return
        if len(self._pool) < size or (self._pool.dtype, self._pool.device) != (out.dtype, out.device):
            self._pool = out.new_empty(max(size, min(self._wanted, _CHUNK)))
            fill(self._pool, self._std, self._source)
        out.view(-1).copy_(self._pool[:size])
        self._pool, self._wanted = self._pool[size:], self._wanted - size


def fill(out: Tensor, std: float, source: Source) -> None:
    """Overwrite the contiguous float32 or float64 tensor `out` with independent N(0, std²) values."""
    if std == 0:
        out.zero_()
        return
    if out.is_cuda and not isinstance(source, SystemSource):
        on_device(out, std, source)
        return
    for piece in out.view(-1).split(_CHUNK):
        if not isinstance(source, SystemSource):
            _box_muller(piece, std, source)
            continue
        # One floating-point Gaussian reaches only some values, which can give it away. A sum of four fills the gaps
        # (Holohan and Braghin 2021, arXiv 2107.10138).
        draws = torch.empty(4 * len(piece), dtype=torch.float64)
        _box_muller(draws, std / 2, source)
        piece.copy_(draws.view(4, -1).sum(0))


def fine(out: Tensor, std: float, source: Source) -> None:
    """Noise for a sum that `snap` will round: one float64 draw for each value."""
    for piece in out.view(-1).split(CACHED):
        _box_muller(piece, std, source)


def snap(noisy: Tensor, std: float) -> Tensor:
    """Round a float64 noisy sum, in place, to a power of two near std / 4096.

    Which floating-point values a sum can take depends on its secret term (Mironov 2012; Jin et al., arXiv 2112.05307).
    Rounding, which is post-processing, drops those digits. The noise is far finer than the grid, so it leaves no gaps.
    """
    grid = 2.0 ** (math.floor(math.log2(std)) - 12)
    return noisy.div_(grid).round_().mul_(grid).add_(0.0)  # the last drops the sign of a zero


def on_device(out: Tensor, std: float, source: Source) -> None:
    """A CUDA generator's seed has 64 bits, so this adds the draws of two, each freshly seeded from `source`."""
    first, second = (torch.Generator(out.device).manual_seed(int(word)) for word in source.words(2))
    out.normal_(0, std / math.sqrt(2), generator=first)
    out.add_(torch.empty_like(out).normal_(0, std / math.sqrt(2), generator=second))


def _box_muller(out: Tensor, std: float, source: Source) -> None:
    """Each radius takes 31 random bits in float32 and 63 in float64, so the tails reach 6.6 and 9.4 deviations."""
    pairs, bits = (len(out) + 1) // 2, 8 * out.element_size() - 1
    words = source.words(pairs * out.element_size() // 4).view(np.int32 if bits == 31 else np.int64)
    values = out if len(out) == 2 * pairs else out.new_empty(2 * pairs)
    radius, angle = values.copy_(torch.from_numpy(words)).chunk(2)
    radius.abs_().add_(0.5).mul_(2.0**-bits).log_().mul_(-2).sqrt_().mul_(std)
    sine = angle.mul_(math.pi * 2.0**-bits).sin()
    angle.cos_().mul_(radius)
    radius.mul_(sine)
    if values is not out:
        out.copy_(values[:-1])
