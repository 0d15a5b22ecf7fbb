"""Into how many physical batches each sampled batch is split."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp
from scipy.stats import binom

from privacy.accounting.ledger import Sampling

_RARE = 1e-12  # the probability with which a bound here may be passed


@dataclass(frozen=True)
class Splitting:
    """Physical batches of `most` units or fewer.

    The number that a Poisson batch needs follows its secret size. If `padded`, each gets the largest likely number.
    """

    sampling: Sampling
    ranks: int
    most: int
    padded: bool

    @property
    def tells_sizes(self) -> bool:
        return not self.padded and self.sampling.scheme != "shuffle" and self.parts_of_largest > 1

    @property
    def parts_of_largest(self) -> int:
        return max(1, math.ceil(self._largest / self.most))

    def parts(self, sizes: list[int]) -> list[int]:
        """For batches of these sizes. An empty one takes one part, which is a placeholder."""
        least = self.parts_of_largest if self.padded else 1
        return [max(least, math.ceil(size / self.most)) for size in sizes]

    def parts_of_longest_pass(self, batches: int) -> int:
        """A Chernoff bound on the parts of so many batches, which depends on no draw."""
        if not self.tells_sizes:
            return batches * self.parts_of_largest
        sizes, slopes = np.arange(self._largest + 1), np.geomspace(1e-3, 30, 100)
        exponents = binom.logpmf(sizes, self._units, self.sampling.rate) + np.outer(slopes, self.parts(sizes.tolist()))
        bounds = (batches * logsumexp(exponents, axis=1) - math.log(_RARE)) / slopes
        return min(math.floor(bounds.min()), batches * self.parts_of_largest)

    @property
    def _units(self) -> int:
        return math.ceil(self.sampling.dataset_size / self.ranks)

    @property
    def _largest(self) -> int:
        if self.sampling.scheme == "shuffle":
            return self.sampling.batch_size
        return int(binom.isf(_RARE, self._units, self.sampling.rate))
