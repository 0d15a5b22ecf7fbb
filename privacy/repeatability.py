"""A cheap test of what `private_steps` must assume: that users' code keeps nothing of one record for another."""

import gc
import warnings
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from privacy.core import nested
from privacy.core.fetch import Stack, fetch
from privacy.core.per_record import PerRecordLoss, Point
from privacy.core.randomness import TORCH_WORDS, Randomness, Source
from privacy.core.sampler import Sampler
from privacy.errors import PrivacyError
from privacy.noisy_means import NoisyMeans

_Parts = Iterable[tuple[list[Stack], bool]]


class StatefulLossError(PrivacyError):
    """The loss gave one record two values."""


def is_due(steps_taken: int) -> bool:
    return steps_taken in (0, 1, 4, 16, 64) or steps_taken % 256 == 0


def watched(batch: _Parts, loss: PerRecordLoss, sampler: Sampler, secret: Source) -> Iterator[tuple[list[Stack], bool]]:
    """`batch`, with one unit's loss computed before and after all of the others'. The two must be equal."""
    if sampler.turn == 0:
        _warn_of_unrepeatable_records(sampler)
        batch = _warning_of_kept_tensors(batch, loss)
    seed, unit, before = secret.words(TORCH_WORDS), None, None
    for stacks, is_last in batch:
        if stacks and before is None:
            unit = _first_unit(stacks)
            before = loss.value(unit, seed)
        yield stacks, is_last
    if before is not None and not is_same_loss(before, loss.value(unit, seed)):
        raise StatefulLossError(
            "The loss gave one record two different values, with the same weights and random draws. So it keeps "
            "something between calls, such as a memory bank, a counter or a generator of its own, through which "
            "records reach each other. Compute it from the model and its batch alone, and update any schedule in the "
            "body of the loop."
        )


class WatchedMeans:
    """Takes the `means`, and asks of their functions what `watched` asks of the loss."""

    def __init__(self, means: NoisyMeans, module: nn.Module) -> None:
        self._means, self._module = means, module
        self._functions = [one.settings.function for one in means.values() if one.settings.function]
        self._unit: Any = None
        self._parameters: list[Tensor] = []
        self._earlier: tuple[list[int], list[Tensor]] | None = None

    def measuring(
        self, batch: _Parts, parameters: list[Tensor], steps_taken: int, secret: Source
    ) -> Iterator[tuple[list[Stack], bool]]:
        for stacks, is_last in batch:
            is_watched = bool(self._functions and stacks) and is_due(steps_taken)
            if self._earlier and self._earlier[0] == self._version():
                self._require_same(self._earlier[1])
            self._earlier, self._parameters = None, parameters
            self._unit = _first_unit(stacks) if is_watched else None
            before = self._values() if is_watched else []
            self._means.measure(stacks, self._module, parameters, secret)
            if is_watched:
                self._require_same(before)
            yield stacks, is_last

    def look_again_later(self) -> None:
        """An unchanged loop runs between two steps, and a function must read nothing that it computes there."""
        self._earlier = None if self._unit is None else (self._version(), self._values())

    def _version(self) -> list[int]:
        return [one._version for one in self._module.parameters()] + [one.training for one in self._module.modules()]

    def _values(self) -> list[Tensor]:
        found, source = [], Randomness(int, seed=0).masks(0)  # these values are never released
        for function in self._functions:
            loss = PerRecordLoss(self._module, function, [Point({one: one for one in self._parameters})], source)
            with loss.isolated():
                found.append(loss.value(self._unit, source.words(TORCH_WORDS)))
        return found

    def _require_same(self, before: list[Tensor]) -> None:
        if not all(map(is_same_loss, before, self._values())):
            raise StatefulLossError(
                "The function of a NoisyMean gave one record two different values, with the same weights. So it reads "
                "something that other records have changed, such as a running average or the loop's own loss. Compute "
                "it from the model and its batch alone."
            )


def _first_unit(stacks: list[Stack]) -> Any:
    return (stacks[0] if stacks[0].count is None else stacks[0].take(torch.tensor([0]))).units()[0]


def _warning_of_kept_tensors(batch: _Parts, loss: PerRecordLoss) -> Iterator[tuple[list[Stack], bool]]:
    loss.made = []
    yield from batch
    if any(tensor() is not None for tensor in loss.made):
        gc.collect()
    if any(tensor() is not None for tensor in loss.made):
        warnings.warn(
            "The loss keeps a tensor after it returns, as a log or a metric would. That tensor carries no noise, and "
            "was made under torch.vmap, so it can't be read later. Evaluate in the body of the loop instead.",
            stacklevel=2,
        )


def is_same_loss(one: Tensor, other: Tensor) -> bool:
    """Kernels on an accelerator may add in any order."""
    return one.double().allclose(other.double(), rtol=1e-6 if one.is_cpu else 2e-2, atol=1e-12, equal_nan=True)


def _warn_of_unrepeatable_records(sampler: Sampler) -> None:
    """A generator of the data set's own is sound if nobody knows its seed, so this can't be a refusal."""
    loader, source = sampler.loader, Randomness(int).masks(0)
    units = [[index] for index in sampler.records[:: len(sampler.records) // 12 + 1].tolist()]

    def read() -> list[Tensor]:
        stacks = fetch(loader.dataset, loader.collate_fn, units, deepcopy(source))
        return nested.tensors([one.units() for one in stacks])

    pairs = zip(read(), read(), strict=False)
    if not all(a.is_nested or a.to_dense().nan_to_num().equal(b.to_dense().nan_to_num()) for a, b in pairs):
        warnings.warn(
            "Reading the same records twice gave different values, with the global generators set alike. If the data "
            "set or collate_fn keeps something from other records, or has a generator whose seed is known, ε doesn't "
            "hold. Draw from torch's, NumPy's or Python's global generator, which the engine seeds in secret.",
            stacklevel=2,
        )
