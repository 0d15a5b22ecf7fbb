"""Gaussian noise from a secret source, with tails that have no end."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from privacy.core.devices import chunk_values
from privacy.core.randomness import Source, SystemSource

_TAIL = 2.0**-16  # a uniform value below this is drawn again, at a finer scale
_FAR_TAIL = 2.0**-40  # the same on a device, where a value has 63 bits
CACHED = 1 << 16  # values that are worked on at once, on the CPU


class Noise:
    """One step's N(0, std²) values. Those of the small tensors are drawn together, as each draw has a fixed cost."""

    def __init__(self, std: float, source: Source, sizes: list[int]) -> None:
        self._std, self._source, self._sizes = std, source, sizes
        self._pool, self._pooled = torch.empty(0), 0

    def fill(self, out: Tensor) -> None:
        size, most = out.numel(), chunk_values(out.device)
        if size > most // 16:
            fill(out, self._std, self._source)
            return
        if len(self._pool) < size or (self._pool.dtype, self._pool.device) != (out.dtype, out.device):
            wanted = sum(one for one in self._sizes if one <= most // 16) - self._pooled
            self._pool = out.new_empty(max(size, min(wanted, most)))
            fill(self._pool, self._std, self._source)
        out.view(-1).copy_(self._pool[:size])
        self._pool, self._pooled = self._pool[size:], self._pooled + size


def fill(out: Tensor, std: float, source: Source) -> None:
    """Overwrite the contiguous float32 or float64 tensor `out` with independent N(0, std²) values."""
    if std == 0:
        out.zero_()
    elif isinstance(source, SystemSource):
        # One floating-point Gaussian reaches only some values, which can give it away. A sum of four fills the gaps
        # (Holohan and Braghin 2021, arXiv 2107.10138).
        for piece in out.view(-1).split(8 * CACHED):
            fill_float64(draws := torch.empty(4 * len(piece), dtype=torch.float64), std / 2, source)
            piece.copy_(draws.view(4, -1).sum(0))
    elif not out.is_cpu:
        fill_on_device(out, std, source)
    else:
        for piece in out.view(-1).split(chunk_values(out.device)):
            _fill_on_host(piece, std, source)


def fill_float64(out: Tensor, std: float, source: Source) -> None:
    """Noise for a sum that `round_to_grid` will round: one float64 draw for each value."""
    if not out.is_cpu:
        fill_float64(on_host := torch.empty(out.shape, dtype=out.dtype), std, source)
        out.copy_(on_host)
        return
    for piece in out.view(-1).split(CACHED):
        _fill_on_host(piece, std, source)


def round_to_grid(noisy: Tensor, std: float) -> Tensor:
    """Round a float64 noisy sum, in place, to a power of two near std / 4096.

    Which floating-point values a sum can take depends on its secret term (Mironov 2012; Jin et al., arXiv 2112.05307).
    Rounding, which is post-processing, drops those digits. The noise is far finer than the grid, so it leaves no gaps.
    """
    grid = 2.0 ** (math.floor(math.log2(std)) - 12)
    return noisy.div_(grid).round_().mul_(grid).add_(0.0)  # the last drops the sign of a zero


def fill_on_device(out: Tensor, std: float, source: Source) -> None:
    """A CUDA generator's seed has 64 bits, so this joins the bits of two, each freshly seeded from `source`.

    Nothing is read back. The host draws which uniform values fall below `_FAR_TAIL`, which is nearly always none, and
    draws those itself. The device draws the others, above it.
    """
    generators = [torch.Generator(out.device).manual_seed(int(word)) for word in source.words(2)]
    for piece in out.view(-1).split(chunk_values(out.device) // 2):
        values = _of_even_length(piece)
        empty = partial(values.new_empty, len(values), dtype=torch.int64)
        first, second = (empty().random_(-(2**63), None, generator=generator) for generator in generators)
        radius, angle = values.copy_(first.bitwise_xor_(second)).chunk(2)
        radius.abs_().mul_((1 - _FAR_TAIL) * 2.0**-63).add_(_FAR_TAIL).clamp_(max=1).log_()
        if len(far := source.poisson(len(radius), _FAR_TAIL)):
            logs = torch.empty(len(far), dtype=torch.float64)
            logs = _log_uniform(logs.copy_(_integers(source, len(far), logs)), source) + math.log(_FAR_TAIL)
            radius[torch.from_numpy(far)] = logs.to(radius)
        _box_muller(radius, angle.mul_(math.pi * 2.0**-63), std)
        if values is not piece:
            piece.copy_(values[:-1])


def _integers(source: Source, count: int, like: Tensor) -> Tensor:
    """Uniform and signed, as wide as `like`'s values."""
    if like.element_size() == 4:
        return torch.from_numpy(source.words((count + 1) // 2).view(np.int32)[:count])
    return torch.from_numpy(source.words(count).view(np.int64))


def _fill_on_host(out: Tensor, std: float, source: Source) -> None:
    values = _of_even_length(out)
    radius, angle = values.copy_(_integers(source, len(values), out)).chunk(2)
    _box_muller(_log_uniform(radius, source), angle.mul_(math.pi * 2.0 ** (1 - 8 * out.element_size())), std)
    if values is not out:
        out.copy_(values[:-1])


def _of_even_length(out: Tensor) -> Tensor:
    return out.new_empty(len(out) + 1) if len(out) % 2 else out


def _box_muller(log_uniform: Tensor, angle: Tensor, std: float) -> None:
    """Turn both, in place, into normal values."""
    radius, sine = log_uniform.mul_(-2).sqrt_().mul_(std), angle.sin()
    angle.cos_().mul_(radius)
    radius.mul_(sine)


def _log_uniform(values: Tensor, source: Source) -> Tensor:
    """Turn random integers, in place, into log u for u uniform on (0, 1).

    31 bits alone would end the radius at 6.7 deviations, and an output past that would prove a record's presence.
    Given that u < t, u/t is uniform again, so small values are redrawn as log t plus a fresh log u, to any depth.
    """
    unit = 2.0 ** (1 - 8 * values.element_size())
    torch.add(values.new_tensor(unit / 2), values.abs_(), alpha=unit, out=values)  # the largest rounds to 1
    small = torch.from_numpy(np.flatnonzero(values.numpy() < _TAIL))
    values.log_()
    if len(small):
        values[small] = _log_uniform(_integers(source, len(small), values).to(values), source) + math.log(_TAIL)
    return values
