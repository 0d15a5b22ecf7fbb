"""The private records, as every generator is given them."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from privacy.teachers import Aggregator, Shards


@dataclass(frozen=True, repr=False)
class Private:
    """Record i has `values[i]`, and is in cell `cells[i]` of a class and a group. Only `sizes` has noise yet.

    `weights` depend on a record's own shard, or on releases already paid for. `budget` is the share that is left.
    """

    values: Tensor
    cells: np.ndarray
    weights: np.ndarray
    shards: Shards
    sizes: np.ndarray
    aggregator: Aggregator
    budget: float

    @property
    def noise(self) -> float:
        """Roughly the noise on one release of the whole budget, in units of one record's report."""
        crowd = self.sizes.sum() / self.shards.count if self.shards.has_teachers else 0
        return self.aggregator.deviation(self.budget, self.shards.sensitivity()) * (1 + crowd) ** 0.5
