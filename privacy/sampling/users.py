"""Users as the unit. A row of a batch is known to be a user's only by its place, so the order must be kept."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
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
        pairs = zip(_rows(batch), _rows(rolled), strict=False)
        found = [_following(one, two, len(records)) for one, two in pairs if len(records) in one.shape[:2]]
        # The tensor that tells the rows apart best must follow them, though random masking may change some of it.
        if not found or max(found)[1] < 0.6 or any(is_stuck for _, _, is_stuck in found):
            raise PrivacyError(
                "With user_ids, collate_fn must give tensors with a row for each record, in the order it got them, or "
                "a user's records would be clipped apart. Don't sort there (pack with enforce_sorted=False), and "
                "augment in the data set."
            )
        return batch


def _rows(batch: Any) -> list[Tensor]:
    return [graph.ptr.diff() for graph in nested.graphs(batch)] or nested.tensors(batch)


def _following(one: Tensor, rolled: Tensor, count: int) -> tuple[int, float, bool]:
    """How many values should have changed, the share of those that did as they should, and whether none changed."""
    if one.shape != rolled.shape:
        return one.numel(), 0.0, False
    one, rolled = one.nan_to_num(), rolled.nan_to_num()
    moved = [one.roll(1, dim) for dim, size in enumerate(one.shape[:2]) if size == count]
    expected = max(moved, key=lambda option: int((option == rolled).sum()))
    if not (tells := expected != one).any():
        return 0, float(one.equal(rolled)), False
    return int(tells.sum()), float((expected == rolled)[tells].double().mean()), one.equal(rolled)
