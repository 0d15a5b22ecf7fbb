"""Banded noise: each step takes back part of the noise of those before it, so that less builds up in the weights."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def coefficients(bands: int) -> Tensor:
    """A column of the Toeplitz matrix M: the first terms of (1 − z)^(−1/2), scaled to norm 1."""
    terms = torch.from_numpy(np.cumprod([1.0, *(1 - 0.5 / np.arange(1, bands))]))
    return terms / terms.norm()


class BandedNoise:
    """Turns white noise w into z = M⁻¹w, a step at a time (Choquette-Choo et al., arXiv 2306.08153).

    M is the lower triangular Toeplitz matrix whose columns are `terms`, which are scaled to norm 1 here.
    Releasing x + z is releasing Mx + w. A record's steps lie `bands` apart, so its columns of M don't overlap, and each
    moves Mx by at most the bound. Starting afresh only cuts columns short, so any gap in the turns does that.
    The past noise is secret, and is never saved.
    """

    def __init__(self, bands: int, terms: Sequence[float] | None = None) -> None:
        given = coefficients(bands) if terms is None else torch.tensor(terms[:bands], dtype=torch.float64)
        self._terms = given / given.norm()
        self._past: dict[Tensor, tuple[Tensor, int]] = {}  # z of turn t in row t mod (bands − 1), and the last turn

    def correlate(self, parameter: Tensor, white: Tensor, turn: int) -> Tensor:
        """Overwrite `white`, which has deviation 1, with z."""
        flat, rows = white.view(-1), len(self._terms) - 1
        past, last = self._past.get(parameter, (None, -1))
        if past is None or last != turn - 1:
            past = flat.new_zeros(rows, len(flat))
        past, ages = past.to(flat), (turn - 1 - torch.arange(rows)) % rows + 1
        flat.addmv_(past.T, self._terms[ages].to(flat), alpha=-1).div_(float(self._terms[0]))
        past[turn % rows] = flat
        self._past[parameter] = past, turn
        return white
