"""PATE (Papernot et al. 2018, arXiv 1802.08908): private labels for public queries."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from privacy.errors import PrivacyError, require_count
from privacy.teachers.aggregator import Aggregator


def pate_labels(
    teach: Callable[[np.ndarray], ArrayLike],
    aggregator: Aggregator,
    *,
    records: int,
    teachers: int,
    queries: int,
    classes: int,
    ids: Sequence[Any] | np.ndarray | None = None,
) -> np.ndarray:
    """A label for each query, by a noisy vote that takes the aggregator's whole budget.

    `teach(indices)` trains a new model on those private records alone, and returns its class for each query. It must
    keep nothing from one call to the next, a random generator of its own included.
    An empty shard abstains.
    """
    shards = aggregator.shards(records, require_count("teachers", teachers), ids)
    votes, order = np.full((teachers, require_count("queries", queries)), -1.0), np.argsort(shards.owner, kind="stable")
    shares = np.split(order, np.searchsorted(shards.owner[order], np.arange(1, teachers)))
    for number, own in enumerate(shares):
        if len(own):
            with _own_random_numbers(number):
                answers = np.asarray(teach(own))
            if answers.shape != (queries,):
                raise PrivacyError(f"teach must return one class for each of the {queries} queries.")
            votes[number] = answers
    return aggregator.argmax(votes, classes, 1.0)


@contextmanager
def _own_random_numbers(seed: int) -> Iterator[None]:
    """Or one shard's size would shift the global generators, for the next teachers and for the student."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng():
            for reseed in (random.seed, np.random.seed, torch.manual_seed):
                reseed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
