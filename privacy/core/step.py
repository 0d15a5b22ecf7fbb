"""One private step: sample, take each unit's gradient alone, clip, charge, add noise."""

import io
import itertools
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from privacy.core import nested
from privacy.core.clipping import ClippedTotal, Clipping
from privacy.core.devices import Readback
from privacy.core.fetch import Stack, fetch
from privacy.core.gathering import Shards
from privacy.core.mechanism import Means, Mechanism, Release
from privacy.core.per_record import PerRecordLoss
from privacy.core.randomness import Source
from privacy.core.sampler import BatchPosition, Sampler
from privacy.errors import require_positive

_WORKER_OPTIONS = ("num_workers", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
_FEW_STACKS = 4
_Request = tuple[BatchPosition, list[list[int]], Source]


def private_gradient(
    mechanism: Mechanism,
    loss: PerRecordLoss,
    batch: Iterable[tuple[list[Stack], bool]],
    step: Release,
    shards: Shards,
    readback: Readback,
) -> tuple[Means, ClippedTotal]:
    """DP-SGD's gradient (Abadi et al. 2016, arXiv 1607.00133, Algorithm 1) on `batch`, one of `sampled_batches`."""
    with stopping_all_ranks(mechanism, step.parameters, shards):
        total = clipped_total(
            loss, batch, mechanism.clipping, step.max_grad_norm, step.parameters, shards.parameters, readback
        )
    shards.serve()
    return mechanism.release(total, step), total


@contextmanager
def stopping_all_ranks(mechanism: Mechanism, parameters: list[Tensor], shards: Shards) -> Iterator[None]:
    """An error in here is told to the other ranks, which would otherwise wait for this one's part of the step."""
    try:
        yield
    except Exception:
        shards.serve()
        mechanism.refuse(parameters)
        raise


def clipped_total(
    loss: PerRecordLoss,
    batch: Iterable[tuple[list[Stack], bool]],
    clipping: Clipping,
    bound: float,
    parameters: Any,
    sharded: Mapping[Tensor, Tensor] | None = None,
    readback: Readback | None = None,
) -> ClippedTotal:
    """`sharded` gives the parameter behind each one that `loss` knows by a stand-in."""
    readback, bound, last = readback or Readback(), require_positive("max_grad_norm", bound), None
    total = ClippedTotal(clipping, readback)
    with loss.isolated(readback):
        for stacks, is_last_part in batch:
            for gradients, is_last in loss.gradients(stacks):
                if sharded:
                    gradients.parameters = {sharded.get(one, one): held for one, held in gradients.parameters.items()}
                if is_last and is_last_part:
                    last = gradients
                else:
                    total.add(gradients, bound, parameters)
                    total.fold()  # frees its factors before the next forward pass
    if last is not None:  # only now, so that its norms and the check of the model's state are read together
        total.add(last, bound, parameters)
    readback.settle()
    return total


def sampled_batches(sampler: Sampler, most: int | None) -> Iterator[tuple[BatchPosition, Iterator[Any]]]:
    """Without end: each batch's position, and its physical batches of `most` units or fewer, with whether each is the
    last. They are read as they are needed, by the loader's workers if it has any."""
    loader, requests = sampler.loader, _requests(sampler, most)
    reader = _Reader(loader.dataset, loader.collate_fn)
    parts: Iterator[tuple[BatchPosition, list[Stack]]] = map(reader.__getitem__, requests)
    if loader.num_workers:
        options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
        seeds = torch.Generator().manual_seed(int(sampler.randomness.masks(sampler.ranks.rank).words(1)[0]))
        parts = map(
            _unpacked, DataLoader(reader, None, sampler=requests, collate_fn=_packed, generator=seeds, **options)
        )
    for position, stacks in parts:
        rest = itertools.islice(parts, position.parts - 1)
        yield position, ((one, at.part + 1 == at.parts) for at, one in itertools.chain([(position, stacks)], rest))
        if next(rest, None) is not None:
            return  # a step stopped halfway, and what is left of its batch must not pass for another


def _requests(sampler: Sampler, most: int | None) -> Iterator[_Request]:
    for turn in itertools.count(sampler.turn, sampler.batches_per_epoch):
        for position, units in sampler.epoch(turn):
            records, size = sampler.records_of(units), most or max(1, len(units))
            starts = range(0, max(1, len(records)), size)
            for part, start in enumerate(starts):
                secret = sampler.randomness.masks(sampler.ranks.rank, position.turn, part)
                yield replace(position, part=part, parts=len(starts)), records[start : start + size], secret


def _packed(part: Any) -> Any:
    """A worker opens a file for each tensor that it sends, and graphs make thousands. Bytes need none."""
    if len(part[1]) <= _FEW_STACKS and all(type(stack) is Stack for stack in part[1]):
        return part
    _ByValue(packed := io.BytesIO()).dump(part)
    return packed.getvalue()


def _unpacked(part: Any) -> tuple[BatchPosition, list[Stack]]:
    return pickle.loads(part) if isinstance(part, bytes) else part  # only ever from this loader's own workers


class _ByValue(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy pickles a small array many times as fast as torch does a tensor."""
        is_plain = nested.is_plain_tensor(value) and value.is_cpu
        if is_plain and value.dtype in (torch.float32, torch.float64, torch.int64) and not value.requires_grad:
            return torch.from_numpy, (value.numpy(force=True),)
        return NotImplemented


class _Reader(Dataset[Any]):
    """Its attributes are the data set's, since a `worker_init_fn` finds this in its place."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        vars(self)["_parts"] = dataset, collate

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_parts":
            raise AttributeError(name)
        return getattr(self._parts[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._parts[0], name, value)

    def __getitem__(self, request: _Request) -> tuple[BatchPosition, list[Stack]]:
        position, units, secret = request
        return position, fetch(self._parts[0], self._parts[1], units, secret)
