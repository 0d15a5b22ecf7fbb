"""The Gaussian mechanism: charge the ledger, then release the noisy mean of a step's clipped gradients."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from privacy.accounting.ledger import Segment
from privacy.core import noise, sharding
from privacy.core.banded_noise import BandedNoise
from privacy.core.clipping import ClippedTotal, Clipping, buffer
from privacy.core.randomness import Source
from privacy.core.ranks import HEADER, digest
from privacy.core.sampler import BatchPosition, Sampler
from privacy.core.statistics import Statistic, gradient_noise_multiplier, noisy_sums
from privacy.errors import PrivacyError, require_positive

Means = Iterator[tuple[Tensor, Tensor]]  # each parameter, with its noisy mean gradient
_Fill = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Release:
    """The settings of one step's release.

    Attributes:
        compare_weights: on several ranks, refuse the step unless their weights are the same.
        flags: on several ranks, each is set in place if any rank has set it.
    """

    position: BatchPosition
    parameters: list[Tensor]
    noise_multiplier: float
    max_grad_norm: float
    compare_weights: bool = False
    flags: list[bool] | None = None


@dataclass(frozen=True)
class Mechanism:
    """Everything that the guarantee rests on, bound together so that the parts can't drift apart. The ledger's entry
    is made from `sampler.sampling`, and `charge` gets the very noise multiplier that the gradient and any `statistics`
    then share."""

    sampler: Sampler
    clipping: Clipping
    charge: Callable[[Segment], None]  # raises if the step may not be taken
    band_coefficients: Sequence[float] = (1.0,)
    statistics: Sequence[Statistic] = ()

    def __post_init__(self) -> None:
        if len(self.band_coefficients) != self.sampler.sampling.bands:
            raise PrivacyError("Banded noise needs one coefficient for each band.")

    @functools.cached_property
    def _bands(self) -> BandedNoise | None:
        bands = self.sampler.sampling.bands
        return BandedNoise(bands, self.band_coefficients) if bands > 1 else None

    def release(self, total: ClippedTotal, step: Release) -> Means:
        """(total + N(0, σ²C²)) / the expected batch size, where C is the largest bound that went into `total`."""
        sampler, sampling, position = self.sampler, self.sampler.sampling, step.position
        try:
            sigma = require_positive("noise_multiplier", step.noise_multiplier, or_zero=True)
            bound = max(total.bound, require_positive("max_grad_norm", step.max_grad_norm))
            if self._bands and position.turn < sampler.turn:
                raise PrivacyError(
                    "Banded noise needs the batches in the order drawn, and this one's turn has passed. Step on each "
                    "batch before starting another pass over the loader."
                )
            for_gradient = gradient_noise_multiplier(sigma, self.statistics)
            use = {"shuffle": position.epoch, "banded": position.turn // sampling.bands}.get(sampling.scheme)
            self.charge(Segment(sigma, bound, use))
        except Exception:
            self.refuse(step.parameters)
            raise
        sampler.turn, std = position.turn + 1, for_gradient * bound / sampling.batch_size
        source = sampler.randomness.noise(sampler.ranks.rank)
        if sampler.ranks.size == 1 and not any(map(sharding.is_sharded, step.parameters)):
            means = self._add_noise(total, step, std, source)
        else:
            weights = step.compare_weights and digest(_replicated(step.parameters))
            sizes = [parameter.numel() for parameter in step.parameters]
            terms = repr((sigma, for_gradient, bound, position.epoch, position.batch, position.turn, weights, sizes))
            means = self._add_noise_across_ranks(total, step, std, source, terms)
        if self.statistics:
            source = sampler.randomness.statistics()
            sums = noisy_sums(self.statistics, total, sigma, source, sampler.ranks, step.parameters[0].device)
            for statistic, noisy in zip(self.statistics, sums, strict=True):
                statistic.receive(noisy / sampling.batch_size)
        return means

    def refuse(self, parameters: list[Tensor], *, voids: bool = False) -> None:
        """Tell the other ranks, which are waiting for a step that this one won't take."""
        if self.sampler.ranks.size > 1:
            self.sampler.ranks.refuse(self._message(parameters), voids=voids)

    def _add_noise(self, total: ClippedTotal, step: Release, std: float, source: Source) -> Means:
        """In secure mode, the sum is made in float64 and rounded."""
        fill, share = self._filler(step, std, source), 1 / self.sampler.sampling.batch_size
        for parameter in step.parameters:
            out = buffer(parameter)
            if self.sampler.randomness.secure and std > 0:
                total.add_to(parameter, out.zero_(), share)
                for piece in [out.view(-1)] if self._bands or not out.is_cpu else out.view(-1).split(noise.CACHED):
                    drawn = fill(parameter, torch.empty_like(piece, dtype=torch.float64))
                    piece.copy_(noise.round_to_grid(drawn.add_(piece), std))
            else:
                total.add_to(parameter, fill(parameter, out), share)
            yield parameter, out

    def _add_noise_across_ranks(
        self, total: ClippedTotal, step: Release, std: float, source: Source, terms: str
    ) -> Means:
        """Each value gets all of its noise from one rank, so the total doesn't depend on how many there are. That is
        the first rank, or in a sharded parameter the one that holds it. Shards follow once all agree to the step."""
        ranks, message, fill = self.sampler.ranks, self._message(step.parameters), self._filler(step, std, source)
        replicated = _replicated(step.parameters)
        pieces = message[:-HEADER].split([parameter.numel() for parameter in replicated]) if replicated else ()
        sums = {one: piece.view(one.shape) for one, piece in zip(replicated, pieces, strict=True)}
        for parameter, out in sums.items():
            out = fill(parameter, out) if ranks.rank == 0 else out.zero_()
            total.add_to(parameter, out, 1 / self.sampler.sampling.batch_size)
        ranks.total(message, terms, step.flags or [])
        if self.sampler.randomness.secure and std > 0:
            noise.round_to_grid(message, std)
        shards = {one: self._noisy_shard(total, one, std, fill) for one in step.parameters if one not in sums}
        return ((one, shards.pop(one) if one in shards else buffer(one).copy_(sums[one])) for one in step.parameters)

    def _noisy_shard(self, total: ClippedTotal, parameter: Tensor, std: float, fill: _Fill) -> Tensor:
        """A reduce-scatter of the ranks' clipped sums, and then this rank's noise on the rows that it holds."""
        ranks, secure, own = self.sampler.ranks, self.sampler.randomness.secure, sharding.local(parameter)
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        shape = ranks.size, sharding.rows_per_rank(parameter), *parameter.shape[1:]
        rows = own.new_zeros(shape, dtype=torch.float64 if secure else dtype)
        total.add_to(parameter, rows.flatten(0, 1)[: len(parameter)], 1 / self.sampler.sampling.batch_size)
        noisy = ranks.own_sum(rows)[: len(own)]
        if noisy.numel():
            noisy += fill(parameter, torch.empty_like(noisy))
        if secure and std > 0:
            noise.round_to_grid(noisy, std)
        return sharding.sharded_like(parameter, noisy.to(dtype))

    def _message(self, parameters: list[Tensor]) -> Tensor:
        least = torch.float64 if self.sampler.randomness.secure else torch.float32
        dtype = functools.reduce(torch.promote_types, (parameter.dtype for parameter in parameters), least)
        size = sum(one.numel() for one in _replicated(parameters)) + HEADER
        return torch.empty(size, dtype=dtype, device=parameters[0].device)

    def _filler(self, step: Release, std: float, source: Source) -> _Fill:
        """fill(parameter, out) gives each value N(0, std²), or with bands std times their correlated noise."""
        randomness, bands = self.sampler.randomness, self._bands
        white_std = 1.0 if bands else std
        white = noise.Noise(white_std, source, [sharding.local(one).numel() for one in step.parameters])

        def fill(parameter: Tensor, out: Tensor) -> Tensor:
            if randomness.secure:
                noise.fill_float64(out, white_std, source)
            else:
                white.fill(out)
            return bands.correlate(parameter, out, step.position.turn).mul_(std) if bands else out

        return fill


def _replicated(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if not sharding.is_sharded(parameter)]
