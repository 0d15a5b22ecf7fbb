"""The span check. A linear layer's gradient is Σ δ hᵀ over its input rows h, so its rows lie in their span."""

from dataclasses import dataclass

import numpy as np

ROUNDING = 2e-7  # of a float32 sum, relative to its largest singular value
_SKETCH = 96


@dataclass(frozen=True)
class Span:
    """The part of a gradient that stands above `floor`, the largest singular value of its noise."""

    basis: np.ndarray  # [inputs, rank], orthonormal
    strengths: np.ndarray
    floor: float
    noise: float = 0.0  # in one entry; 0 if there is only rounding
    saturated: bool = False  # the layer is too narrow for its inputs, so its span tells nothing

    @classmethod
    def of(cls, gradient: np.ndarray, *, zeros_count: bool = False, rounding: float = 0.0) -> "Span":
        """`gradient` is [outputs, inputs]. The noise is estimated from where its spectrum turns flat.

        Inputs with no gradient are dead units, unless `zeros_count` makes them evidence that there is no noise.
        `rounding` is the error in an entry that is a difference of weights, which doesn't count as noise.
        """
        outputs, inputs = (np.asarray(gradient.any(axis)) for axis in (1, 0))
        if not inputs.any():
            return cls(np.zeros((len(inputs), 0)), np.zeros(0), 0.0)
        if outputs.sum() > 2 * _SKETCH and inputs.sum() > _SKETCH and not rounding:  # far quicker, if the rank is low
            mix = np.random.default_rng(0).normal(size=(_SKETCH, len(gradient))) / _SKETCH**0.5
            if (quick := cls.of(mix @ gradient, zeros_count=zeros_count)).rank < _SKETCH / 2 and not quick.noise:
                return quick
        left, values, _ = np.linalg.svd(gradient[outputs][:, inputs].T, full_matrices=False)
        sides = (int(outputs.sum()), len(inputs) if zeros_count else int(inputs.sum()))
        least = max(ROUNDING * values[0], rounding * (outputs.sum() ** 0.5 + inputs.sum() ** 0.5))
        values = np.pad(values, (0, min(sides) - len(values)))
        ranks = np.arange(len(values))
        tall, wide = (side - ranks for side in sides)
        noises = np.sqrt(np.cumsum(values[::-1] ** 2)[::-1] / (tall * wide))  # if all from this rank on is noise
        edges = 1.1 * noises * (np.sqrt(tall) + np.sqrt(wide))
        is_flat = (values <= edges) & (values[ranks + (len(values) - ranks) * 3 // 4] > values / 10)
        rank = int(np.argmax(is_flat | (values <= least)))
        is_clean = values[rank] <= 3 * least
        saturated = len(values) - rank < (2 - is_clean if zeros_count else 8 - 5 * is_clean)
        if saturated:
            rank, is_clean = left.shape[1], True
        basis = np.zeros((len(inputs), rank))
        basis[inputs] = left[:, :rank]
        if is_clean:
            return cls(basis, values[:rank], max(least, 0 if saturated else 1.1 * values[rank]), 0.0, saturated)
        return cls(basis, values[:rank], edges[rank], noises[rank])

    @property
    def rank(self) -> int:
        return len(self.strengths)

    def scaled(self, factors: np.ndarray) -> "Span":
        """The span of the same gradient with each input's column multiplied by its factor."""
        if not self.rank:
            return self
        basis, strengths, _ = np.linalg.svd(factors[:, None] * self.basis * self.strengths, full_matrices=False)
        return Span(basis, strengths, self.floor * abs(factors).max(), self.noise, self.saturated)


class Pursuit:
    """Explains a span with candidate rows. `missing` is the part of it outside the rows that were added.

    `tolerance` is how far a true row may be from its candidate, as a share of its length.
    """

    def __init__(self, span: Span, tolerance: float = 0.0) -> None:
        self._span, self.missing, self.tolerance = span, span, tolerance
        self.known = np.zeros((len(span.basis), 0))

    def add(self, rows: np.ndarray) -> None:
        for row in rows:
            rest = row - self.known @ (row @ self.known)
            if np.linalg.norm(rest) > max(self.tolerance, 1e-5) * np.linalg.norm(row):
                rest -= self.known @ (rest @ self.known)
                self.known = np.column_stack([self.known, rest / np.linalg.norm(rest)])
        whole = self._span.basis * self._span.strengths
        left, values, _ = np.linalg.svd(whole - self.known @ (self.known.T @ whole), full_matrices=False)
        above = values > 1.5 * self._span.floor
        self.missing = Span(left[:, above], values[above], self._span.floor)

    def judge(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each row is in the span, as far as noise can tell; and its gain in it for each unit outside it."""
        rest = rows - rows @ self.known @ self.known.T
        inside = rest @ self.missing.basis
        outside = np.linalg.norm(rest - inside @ self.missing.basis.T, axis=1)
        rounding = max(self.tolerance, 3e-6) * np.linalg.norm(rows, axis=1) + 1e-30
        slack = self.missing.floor * np.linalg.norm(inside / self.missing.strengths, axis=1)
        gain = np.linalg.norm(inside, axis=1) / (outside + rounding)
        return (outside <= rounding) | ((outside <= slack + rounding) & (gain > 3)), gain
