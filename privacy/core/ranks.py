"""The processes of one `torch.distributed` run. They trust each other, and the network between them."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from privacy.core import sharding
from privacy.errors import PrivacyError

_BITS, _FLAGS = 32, 16
HEADER = _BITS + _FLAGS  # values at the end of a step's message: a hash of its terms, and flags
OUT_OF_STEP = (
    "The ranks are out of step: they differ in the batch's number, the noise, the bound or the weights. Step on every "
    "batch on every rank, with the same schedulers, and load each checkpoint on all of them."
)


class VoidedError(PrivacyError):
    """Another rank found that the steps so far have no guarantee."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        joined = distributed.is_available() and distributed.is_initialized()
        return cls(distributed.get_rank(), distributed.get_world_size()) if joined else cls()

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        distributed.all_gather_object(values, value)
        return values

    def require_same(self, facts: Mapping[str, Any]) -> None:
        everyone = self.gather(facts)
        for name in facts:
            if any(other[name] != facts[name] for other in everyone):
                raise PrivacyError(f"The ranks differ in {name}.")

    def copy_first(self, tensors: Iterable[Tensor]) -> None:
        """A sharded tensor has only one copy."""
        for tensor in tensors if self.size > 1 else ():
            if not sharding.is_sharded(tensor):
                distributed.broadcast(values := tensor.detach().contiguous(), 0)
                tensor.detach().copy_(values)

    def stacked(self, own: Tensor) -> Tensor:
        """Each rank's vector, as a row."""
        rows = own.new_empty(self.size, len(own))
        with _noticing_lost_ranks():
            distributed.all_gather([*rows], own)
        return rows

    def own_sum(self, rows: Tensor) -> Tensor:
        """The sum, over the ranks, of the row of `rows` that has this rank's number."""
        own = torch.empty_like(rows[0])
        with _noticing_lost_ranks():
            distributed.reduce_scatter(own, [*rows])
        return own

    def total(self, message: Tensor, terms: str, flags: list[bool]) -> None:
        """Sum `message` over the ranks, in one all-reduce. Each of `flags` is set if any rank has set it.

        Every rank raises if one refused the step, or if they disagree on its `terms`.
        """
        code = int.from_bytes(hashlib.sha256(terms.encode()).digest())
        message[-HEADER:] = torch.tensor(
            [*((code >> bit) & 1 for bit in range(_BITS)), *flags, *[0] * (_FLAGS - len(flags))]
        )
        with _noticing_lost_ranks():
            distributed.all_reduce(message)
        header = message[-HEADER:].tolist()
        if math.isnan(header[-1]):
            raise VoidedError("Another rank found that examples are mixed, so these steps have no guarantee.")
        if math.isnan(header[0]):
            raise PrivacyError("Another rank refused this step, so none took it. Its error says why.")
        if any(count not in (0, self.size) for count in header[:_BITS]):
            raise PrivacyError(OUT_OF_STEP)
        flags[:] = [count > 0 for count in header[_BITS:][: len(flags)]]

    def refuse(self, message: Tensor, *, voids: bool) -> None:
        """Stand in for `total` on a rank that won't take the step. The NaNs leave the others nothing without noise."""
        message.fill_(torch.nan)[-1] = torch.nan if voids else 0
        with _noticing_lost_ranks():
            distributed.all_reduce(message)


@contextmanager
def _noticing_lost_ranks() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise PrivacyError(
            "The exchange with the other ranks failed, as it does when one has died, so this rank didn't take the "
            "step. It may have been charged. Start all ranks again from the last checkpoint."
        ) from error


def digest(tensors: Iterable[Tensor]) -> str:
    found = hashlib.sha256()
    for tensor in tensors:
        found.update(tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()
