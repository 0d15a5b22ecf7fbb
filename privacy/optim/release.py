"""Putting the noise on a step's clipped mean, in one process or across several."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from privacy.optim import noise
from privacy.optim.bands import Bands
from privacy.randomness import Randomness
from privacy.ranks import HEADER, Ranks

Add = Callable[[Tensor, Tensor], None]  # add(parameter, out) adds that parameter's clipped mean, once
Room = Callable[[Tensor], Tensor]
Means = Iterator[tuple[Tensor, Tensor]]  # each parameter, with its noisy mean


class Perturbation:
    """Each value gets N(0, std²), or with bands std times z. In secure mode, the sum is made in float64 and rounded."""

    def __init__(self, randomness: Randomness, bands: int) -> None:
        self._randomness, self._bands = randomness, Bands(bands) if bands > 1 else None

    def alone(self, parameters: list[Tensor], add: Add, room: Room, std: float, turn: int) -> Means:
        fill, secure = self._filler(parameters, std, turn), self._randomness.secure and std > 0
        for parameter in parameters:
            out = room(parameter)
            if not secure:
                add(parameter, fill(parameter, out))
                yield parameter, out
                continue
            add(parameter, out.zero_())
            for piece in [out.view(-1)] if self._bands else out.view(-1).split(noise.CACHED):
                fine = fill(parameter, torch.empty_like(piece, dtype=torch.float64))
                piece.copy_(noise.snap(fine.add_(piece), std))
            yield parameter, out

    def together(
        self, ranks: Ranks, parameters: list[Tensor], add: Add, room: Room, std: float, turn: int, terms: str,
        flags: list[bool],
    ) -> tuple[Means, list[bool]]:  # fmt: skip
        """The first rank adds all of the noise, so its total doesn't depend on how many ranks there are."""
        message, fill = self._message(parameters), self._filler(parameters, std, turn)
        pieces = message[:-HEADER].split([parameter.numel() for parameter in parameters])
        sums = {parameter: piece.view(parameter.shape) for parameter, piece in zip(parameters, pieces, strict=True)}
        for parameter, out in sums.items():
            add(parameter, fill(parameter, out) if ranks.rank == 0 else out.zero_())
        flags = ranks.total(message, terms, flags)
        if self._randomness.secure and std > 0:
            noise.snap(message, std)
        return ((parameter, room(parameter).copy_(out)) for parameter, out in sums.items()), flags

    def refuse(self, ranks: Ranks, parameters: list[Tensor], *, voids: bool) -> None:
        ranks.refuse(self._message(parameters), voids=voids)

    def _message(self, parameters: list[Tensor]) -> Tensor:
        least = torch.float64 if self._randomness.secure else torch.float32
        dtype = functools.reduce(torch.promote_types, (parameter.dtype for parameter in parameters), least)
        return torch.empty(sum(one.numel() for one in parameters) + HEADER, dtype=dtype, device=parameters[0].device)

    def _filler(self, parameters: list[Tensor], std: float, turn: int) -> Callable[[Tensor, Tensor], Tensor]:
        source, white_std = self._randomness.noise(), 1.0 if self._bands else std
        white = noise.Noise(white_std, source, [parameter.numel() for parameter in parameters])

        def fill(parameter: Tensor, out: Tensor) -> Tensor:
            if self._randomness.secure:
                noise.fine(out, white_std, source)
            else:
                white.fill(out)
            return self._bands.correlate(parameter, out, turn).mul_(std) if self._bands else out

        return fill


def buffer(parameter: Tensor, spare: Tensor | None = None) -> Tensor:
    """Room for a parameter's noisy sum, in float32 or better."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    if spare is not None and (spare.dtype, spare.device) == (dtype, parameter.device) and spare.is_contiguous():
        return spare
    return torch.empty(parameter.shape, dtype=dtype, device=parameter.device)
