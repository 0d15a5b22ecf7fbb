"""Keeping track of what a record is, and whose, while a trainer prepares its data set."""

import json
from collections.abc import Sized
from typing import Any

import numpy as np
from torch import Tensor

from privacy.errors import PrivacyError

_ROW = "privacy_row"  # a column of each record's place in the data set as it was given
_PACKS = "so one text would change many of the rows that are sampled and clipped, and ε wouldn't hold for it"


def needs_numbers(dataset: Any, user_ids: Any) -> bool:
    """TRL shuffles and drops rows, after which a list of ids would name the wrong users."""
    return user_ids is not None and not isinstance(user_ids, str) and _is_table(dataset)


def numbered(dataset: Any, user_ids: Any) -> Any:
    if not isinstance(user_ids, Sized) or len(user_ids) != len(dataset):
        raise PrivacyError(f"user_ids needs a column's name, or one id for each of the {len(dataset)} records.")
    return dataset.add_column(_ROW, [*range(len(dataset))])


def user_ids_of(dataset: Any, user_ids: Any, *, may_be_reordered: bool) -> Any:
    """An id for each record of the prepared `dataset`, or None. A column may hold conversations, as prompts do."""
    if not isinstance(dataset, Sized):  # a stream, which the sampler refuses
        return None
    if isinstance(user_ids, str):
        if (ids := _column(dataset, user_ids)) is None:
            raise PrivacyError(f"user_ids names the column {user_ids!r}, which the training records don't have.")
        return [json.dumps(one, sort_keys=True, default=str) if isinstance(one, list | dict) else one for one in ids]
    if not (may_be_reordered and needs_numbers(dataset, user_ids)):
        return user_ids
    if (rows := _column(dataset, _ROW)) is None:
        raise PrivacyError(
            "The training records were replaced or rebuilt, so the list of user_ids may no longer be in their order. "
            "Keep the ids in a column of the records, and give its name."
        )
    return np.asarray(user_ids.cpu() if isinstance(user_ids, Tensor) else user_ids, dtype=object)[rows]


def require_unpacked(dataset: Any, *, packing: bool, by_users: bool) -> None:
    """A pack that has a user's id is taken to be that user's alone."""
    if packing:
        raise PrivacyError(f"Packing joins records, {_PACKS}. Set packing=False.")
    if _is_table(dataset) and not by_users and "seq_lengths" in dataset.column_names:  # a pack of one may be a piece
        raise PrivacyError(
            f"The column seq_lengths shows that the data set is packed, {_PACKS}. Give the texts unpacked, or pack "
            "each user's by themselves and give user_ids."
        )


def require_no_repeats(dataset: Any, user_ids: Any) -> None:
    """A `datasets.Dataset` lists the rows that were selected from its table, until it is mapped."""
    selected = getattr(dataset, "_indices", None) if _is_table(dataset) and user_ids is None else None
    if selected is not None and len(selected.column(0).unique()) < len(dataset):
        raise PrivacyError(
            "The data set lists a record more than once, as after oversampling by interleave_datasets or select, which "
            "would multiply its privacy loss. Give each record once, or number the records in a column before they "
            "are repeated, and name it in user_ids."
        )


def require_same_count(given: int | None, prepared: int | None) -> None:
    if given != prepared:
        raise PrivacyError(
            f"The trainer has turned {given} records into {prepared}, so its rows may join or split them, and ε would "
            "hold for a row alone. Prepare the data set beforehand, with one row for each record."
        )


def count(dataset: Any) -> int | None:
    return len(dataset) if isinstance(dataset, Sized) else None


def _is_table(dataset: Any) -> bool:
    """Whether it is a `datasets.Dataset`."""
    return hasattr(dataset, "column_names") and isinstance(dataset, Sized)


def _column(dataset: Any, name: str) -> list[Any] | None:
    if _is_table(dataset):
        return dataset.with_format(None)[name][:] if name in dataset.column_names else None
    try:
        return [dataset[index][name] for index in range(len(dataset))]
    except (LookupError, TypeError):
        return None
