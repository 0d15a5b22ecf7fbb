"""A cheap test of what `private_steps` must assume: that users' code keeps nothing of one record for another."""

import gc
import warnings
from collections.abc import Iterable, Iterator
from copy import deepcopy

import torch
from torch import Tensor

from privacy.core import nested
from privacy.core.fetch import Stack, fetch
from privacy.core.per_record import PerRecordLoss
from privacy.core.randomness import TORCH_WORDS, Randomness, Source
from privacy.core.sampler import Sampler
from privacy.errors import PrivacyError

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
            unit = stacks[0].units()[0] if stacks[0].count is None else stacks[0].take(torch.tensor([0])).units()[0]
            before = loss.value(unit, seed)
        yield stacks, is_last
    if before is not None and not is_same_loss(before, loss.value(unit, seed)):
        raise StatefulLossError(
            "The loss gave one record two different values, with the same weights and random draws. So it keeps "
            "something between calls, such as a memory bank, a counter or a generator of its own, through which "
            "records reach each other. Compute it from the model and its batch alone, and update any schedule in the "
            "body of the loop."
        )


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
        return nested.tensors([one.batch for one in fetch(loader.dataset, loader.collate_fn, units, deepcopy(source))])

    pairs = zip(read(), read(), strict=False)
    if not all(a.is_nested or a.to_dense().nan_to_num().equal(b.to_dense().nan_to_num()) for a, b in pairs):
        warnings.warn(
            "Reading the same records twice gave different values, with the global generators set alike. If the data "
            "set or collate_fn keeps something from other records, or has a generator whose seed is known, ε doesn't "
            "hold. Draw from torch's, NumPy's or Python's global generator, which the engine seeds in secret.",
            stacklevel=2,
        )
