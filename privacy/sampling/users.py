"""Users as the unit. A row of a batch is known to be a user's only by its place, so the order must be kept."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate

from privacy.clipping import nested
from privacy.errors import PrivacyError

_MISSING = ("", "nan", "<NA>", "NaT", "None")


def read_users(ids: Any, dataset: Any, indices: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Each user's records among `indices`, given an id for each record of `dataset`."""
    ids = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids, dtype=object)
    if ids.shape != (len(dataset),):
        raise PrivacyError(
            f"user_ids needs one id for each of the data set's {len(dataset)} records; got shape {ids.shape}."
        )
    own = [one.item() if isinstance(one, Tensor) else one for one in ids[indices]]
    if any(str(one).strip() in _MISSING for one in own):
        raise PrivacyError("Some user_ids are missing, so there is no telling whose those records are. Leave them out.")
    if len({isinstance(one, str) for one in own}) > 1:
        raise PrivacyError("user_ids mixes text with other values, so 1 and '1' would be two users. Convert them.")
    users: dict[Any, list[int]] = {}
    for user, index in zip(own, indices.tolist(), strict=True):
        users.setdefault(user, []).append(index)
    return [np.array(records) for records in users.values()]


@dataclass(frozen=True)
class InOrder:
    """Collates each batch a second time with its records moved along by one, and sees that the rows move with them."""

    collate: Callable[[Any], Any]

    def __call__(self, records: Any) -> Any:
        if self.collate is default_collate or not isinstance(records, list) or len(records) < 2:
            return self.collate(records)
        rolled, batch = self.collate(records[-1:] + records[:-1]), self.collate(records)
        pairs = [(one, two) for one, two in zip(_rows(batch), _rows(rolled), strict=False) if len(records) in one.shape]
        moved = [any(_same(one.roll(1, dim), two) for dim in _dims(one, len(records))) for one, two in pairs]
        if not any(moved) or any(_same(*pair) and not follows for pair, follows in zip(pairs, moved, strict=True)):
            raise PrivacyError(
                "With user_ids, collate_fn must give tensors with a row for each record, in the order it got them, or "
                "a user's records would be clipped apart. Don't sort there: pack with enforce_sorted=False."
            )
        return batch


def _rows(batch: Any) -> list[Tensor]:
    graphs = [*filter(nested.is_graph, batch if isinstance(batch, list | tuple) else [batch])]
    return [graph.ptr.diff() for graph in graphs] or nested.tensors(batch)


def _dims(tensor: Tensor, count: int) -> list[int]:
    return [dim for dim, size in enumerate(tensor.shape[:2]) if size == count]


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)
