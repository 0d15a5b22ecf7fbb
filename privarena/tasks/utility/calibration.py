"""Turning a classifier's logits into probabilities that can be believed.

Clipping weighs a rare class down, so a private model understates its risk. The correction is fitted to one noisy
histogram of the logits by outcome.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit, logit, logsumexp, softmax

from privacy.counts import Counter

_GRID = np.array([-24, -16, -12, -9, -7, -5, -3.5, -2, -0.7, 0.7, 2, 3.5, 5, 7, 9, 12, 16, 24])
_PRIOR = np.array([0.7, 4.0])  # how far the scale's logarithm and the offset are expected to be from 0


@dataclass(frozen=True)
class Decision:
    """Probabilities are softmax(scale · (logits − log weights) + offsets). The prediction is the class whose
    probability, times its weight, is largest."""

    weights: list[float]
    offsets: list[float]
    scale: float = 1.0

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(self.scale * (logits - np.log(self.weights)) + self.offsets, axis=1)

    def predictions(self, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities * self.weights).argmax(1)

    def calibrated(self, logits: np.ndarray, labels: np.ndarray, counter: Counter) -> "Decision":
        """Platt scaling for two classes, and temperature scaling for more. It uses all of the counter's budget."""
        logits, is_binary = np.nan_to_num(logits - np.log(self.weights)), logits.shape[1] == 2
        asked = np.ones_like(labels) if is_binary else logits.argmax(1)
        is_asked = np.arange(logits.shape[1]) == asked[:, None]
        odds = logits[is_asked] - logsumexp(np.where(is_asked, -np.inf, logits), axis=1)
        # A record is shared between its two nearest points, so it moves the histogram by at most 1.
        places, exact = np.interp(np.nan_to_num(odds), _GRID, range(len(_GRID))), np.zeros((2, len(_GRID) + 1))
        for step, part in ((0, 1 - places % 1), (1, places % 1)):
            np.add.at(exact, ((labels == asked).astype(int), places.astype(int) + step), part)
        noisy, error = counter.noisy(exact[:, :-1], 1), counter.deviation(1)
        is_filled = noisy.sum(0) > 3 * error
        hits, totals, points = noisy[1, is_filled], noisy.sum(0)[is_filled], _GRID[is_filled]

        def residuals(fit: np.ndarray, variances: np.ndarray) -> np.ndarray:
            expected = totals * expit(np.exp(fit[0]) * points + fit[1] * is_binary)
            return np.concatenate([(hits - expected) / np.sqrt(variances), fit / _PRIOR])

        fit, rates = np.zeros(2), (hits / totals).clip(0.01, 0.99)
        if len(points):  # a start at which no probability is too small to have a slope
            fit[1] = is_binary * (logit(np.average(rates, weights=totals)) - np.average(points, weights=totals))
        for _ in range(3):  # the variances follow from the fit
            variances = totals * rates * (1 - rates) + error**2 * (rates**2 + (1 - rates) ** 2) + 0.25
            fit = least_squares(residuals, fit, args=(variances,)).x
            rates = expit(np.exp(fit[0]) * points + fit[1] * is_binary)
        return Decision(self.weights, [0.0, float(fit[1])] if is_binary else self.offsets, float(np.exp(fit[0])))
