"""The fewest stars whose rows, together, cover the span of the second convolution's gradient.

With a loss on only some nodes, the span holds one sum of rows for each of those nodes, and not the rows themselves.
"""

import numpy as np
import torch
from torch import Tensor

from attacks.graph.neighbourhoods.climbing import Climber, Score
from attacks.graph.neighbourhoods.colours import Star
from attacks.graph.neighbourhoods.regression import StarRegression
from attacks.graph.reading.spans import Span


class SpanCover(StarRegression):
    """The target is the span's basis, in which a direction counts for less the nearer it is to the noise."""

    significance = 0.03

    def __init__(self, climber: Climber, span: Span) -> None:
        super().__init__(climber, min(len(span.basis) // 2, 8 * span.rank + 20))
        weights = span.strengths / np.hypot(span.strengths, 1e4 * span.floor)
        self._target = self._missing = span.basis * weights / np.linalg.norm(weights)
        self.floor += span.rank * (span.floor * weights[-1] / span.strengths[-1]) ** 2 / (weights @ weights)
        self._known = self._rows = np.zeros((0, len(span.basis)))

    def _regressors(self, stars: list[Star]) -> tuple[np.ndarray, np.ndarray]:
        self._rows = self.climber.rows(stars)
        return self._rows @ self._rows.T, self._rows @ self._target

    def _keep(self, chosen: np.ndarray, coefficients: np.ndarray) -> None:
        self._known = np.linalg.qr(self._rows[chosen].T)[0].T
        self._missing = self._target - self._rows[chosen].T @ coefficients

    def _score(self) -> Score:
        left, values, _ = np.linalg.svd(self._missing, full_matrices=False)
        count = min(int((values > 0.03 * values[0]).sum()), 24)
        lens = torch.from_numpy(np.column_stack([left[:, :count] * values[:count] / values[0], self._known.T])).float()

        def score(stars: np.ndarray) -> Tensor:
            rows = self.climber.level.rows_of(stars)
            seen, lengths = (rows @ lens).square_(), torch.linalg.vector_norm(rows, dim=1).square_()
            return seen[:, :count].sum(1) / ((lengths - seen[:, count:].sum(1)).clamp_(min=0) + 1e-5 * lengths + 1e-20)

        return score
