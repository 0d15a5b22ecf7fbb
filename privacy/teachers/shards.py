"""Who sees which record, and how often."""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from privacy.core.randomness import Source
from privacy.errors import PrivacyError, require_count

MOST_TEACHERS = 10_000_000
_UNIT = 2**20


@dataclass(frozen=True, repr=False, eq=False)
class Shards:
    """Record i belongs to shard `owner[i]` of `count`. This is as secret as the data; `Aggregator.shards` makes it.

    A neighbour may change a teacher's report in any way. Without teachers each record, or each person, is a shard,
    whose report a neighbour only adds or removes.
    """

    owner: np.ndarray
    count: int
    has_teachers: bool
    by_person: bool

    @classmethod
    def draw(
        cls, records: int, teachers: int | None, ids: Sequence[Any] | np.ndarray | None, source: Source
    ) -> "Shards":
        """Each record, or each id, gets its teacher independently of all others, so shards differ in size."""
        if teachers is not None and require_count("teachers", teachers) > MOST_TEACHERS:
            raise PrivacyError(f"teachers can be {MOST_TEACHERS:,} at most; got {teachers}.")
        if ids is None:
            owner = np.arange(records) if teachers is None else source.words(records) % teachers
            return cls(owner.astype(np.int64), teachers or records, teachers is not None, False)
        if len(ids) != records:
            raise PrivacyError(f"There are {len(ids)} ids for {records} records.")
        places: dict[str, int] = {}
        owner = np.array([places.setdefault(_name(one), len(places)) for one in np.asarray(ids, object)], np.int64)
        _require_distinct(places)
        if teachers is None:
            return cls(owner, len(places), False, True)
        key = source.words(4).tobytes()
        hashes = (hashlib.blake2b(name.encode(), key=key, digest_size=8).digest() for name in places)
        return cls(np.array([int.from_bytes(one) % teachers for one in hashes], np.int64)[owner], teachers, True, True)

    def sensitivity(self, *, never_opposed: bool = False) -> float:
        """Of a sum of reports of norm at most 1. `never_opposed` says that no two have a negative inner product."""
        return 1.0 if not self.has_teachers else 2**0.5 if never_opposed else 2.0

    def balanced(self, groups: np.ndarray) -> np.ndarray:
        """Weights that give each group in a shard the same total. They depend on no other shard."""
        _, which, sizes = np.unique(
            self.owner * (groups.max(initial=0) + 1) + groups, return_inverse=True, return_counts=True
        )
        return 1 / sizes[which]


def _name(value: Any) -> str:
    return str(int(value)) if isinstance(value, float | np.floating) and value.is_integer() else str(value).strip()


def _require_distinct(names: Collection[str]) -> None:
    """Taking one person for two, or two for one, would each make the claim wrong. So nothing is guessed."""
    plain = {re.sub(r"^\+?0*(?=\d)|\.0+$|\s", "", unicodedata.normalize("NFKC", name).casefold()) for name in names}
    if plain & {"", "nan", "nat", "none", "null", "<na>", "n/a"}:
        raise PrivacyError("A record has no id, so its person can't be protected. Give it one, or leave it out.")
    if len(plain) < len(names):
        raise PrivacyError(
            "Some ids differ only in letter case, spaces or zeros, and may be one person or two. Number the people."
        )


class Resampler:
    """Sampling-importance resampling: each teacher draws from its own shard, with replacement, by weight.

    `weights` must depend only on a record's own shard, on public data and on releases already paid for. With
    `leave_one_out` the chance is ∝ h / (H − h), for a shard of total weight H, which is less biased in small shards.
    """

    def __init__(self, shards: Shards, weights: np.ndarray, *, leave_one_out: bool = False) -> None:
        if weights.shape != shards.owner.shape or not (np.isfinite(weights) & (weights > 0)).all():
            raise PrivacyError("weights must hold a finite number above 0 for each record.")

        def totals(values: np.ndarray) -> np.ndarray:
            return np.bincount(shards.owner, values, shards.count)

        if leave_one_out:
            rest = totals(weights)[shards.owner] - weights
            weights = weights / np.maximum(rest, 1e-6 * weights)
        # In whole numbers, so that no rounding carries over from one shard to the next.
        ticks = np.ceil(weights / totals(weights)[shards.owner] * _UNIT).astype(np.int64)
        self._order = np.argsort(shards.owner, kind="stable")
        self._ends, self._sizes = np.cumsum(ticks[self._order]), totals(ticks).astype(np.int64)
        self._starts = np.cumsum(self._sizes) - self._sizes

    def draw(self, size: int, source: Source) -> np.ndarray:
        """[teachers, size] record numbers. An empty shard's are all the number of records, which names none."""
        words = (source.words(len(self._sizes) * size) >> 1).astype(np.int64).reshape(-1, size)
        places = np.searchsorted(
            self._ends, self._starts[:, None] + words % np.maximum(self._sizes, 1)[:, None], "right"
        )
        return np.where(self._sizes[:, None] > 0, np.append(self._order, 0)[places], len(self._order))
