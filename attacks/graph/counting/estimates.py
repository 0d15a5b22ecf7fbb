"""One graph's counts, where the terms fit the gradient only roughly or are too few to fix them.

That is so after several local steps, under dropout, and where the last convolution attends and no activation follows.
The counts are then held to what any graph must satisfy: none is negative, and every edge has two ends.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import Bounds, LinearConstraint, milp, nnls

from attacks.graph.counting.fit import Terms
from attacks.graph.limits import Limits
from attacks.graph.neighbourhoods.colours import Level, edge_ends

MOST_CANDIDATES = 1500
_MOST_NODES = 150


class Estimate:
    """`path` holds the candidates at each of the client's steps, with the loss's gradient at what is pooled there."""

    def __init__(self, path: Sequence[tuple[Level, np.ndarray]], gradient: np.ndarray, limits: Limits) -> None:
        level, self._limits = path[0][0], limits
        limits.check(len(level.stars) * (level.network.row_bytes + 32 * len(level.stars)))
        self._terms = terms = Terms.along(path)
        self._ahead, self._back = _whitening(terms.inputs, 0.01), _whitening(np.concatenate(terms.back), 0.2)
        self._factors = ahead, back = terms.ahead @ self._ahead, terms.back @ self._back
        self._gram = ((ahead @ ahead.mT) * (back @ back.mT)).sum(0)
        self._ends = edge_ends(level.stars)[0]
        scale = self._gram.diagonal().mean()
        held = self._gram + scale * (10 * self._ends.T @ self._ends + 1e-10 * np.eye(len(self._gram)))
        self._root = np.linalg.cholesky(held + 1e-300 * np.eye(len(held)))
        self._gradient = gradient

    def _matches(self, gradient: np.ndarray) -> np.ndarray:
        ahead, back = self._factors
        return ((back @ (self._back.T @ self._terms.target(gradient) @ self._ahead)) * ahead).sum((0, 2))

    def counts(self, size: int | None, guess: tuple[np.ndarray, np.ndarray] | None = None) -> list[np.ndarray]:
        """The likeliest few, for a graph of `size` nodes or of any.

        A `guess` holds counts and the gradient that they really give. What the terms miss of that is taken off.
        """
        matches = self._matches(self._gradient)
        sign = np.sign(matches.sum())
        if guess is not None:
            own, given = guess[0], self._matches(guess[1])
            matches = matches - given + self._gram @ own * (own @ given) / (own @ self._gram @ own)
        self._limits.check()
        try:
            amounts = nnls(self._root.T, solve_triangular(self._root, sign * matches, lower=True))[0]
        except RuntimeError:  # out of iterations
            return []
        if not amounts.any():
            return []
        sizes = np.arange(1, _MOST_NODES + 1) if size is None else np.array([size])
        trials = np.outer(sizes, amounts / amounts.sum())
        misses = np.linalg.norm(trials - trials.round(), axis=1) / np.sqrt(np.maximum((trials > 0.5).sum(1), 1))
        misses = misses * sizes**0.5 + (abs(trials.round().sum(1) - sizes) > 0.2 * sizes) * 1e3
        found = (self._balanced(trials[best]) for best in np.argsort(misses, kind="stable")[:3])
        distinct = {tuple(own // np.gcd.reduce(own)): None for own in found if own.any()}
        return [np.array(own) for own in distinct]

    def _balanced(self, wanted: np.ndarray) -> np.ndarray:
        """The nearest whole counts in which the ends of edges pair up."""
        if not (self._ends @ (counts := wanted.round())).any():
            return counts.astype(int)
        self._limits.check()
        used = np.flatnonzero(wanted > 0.02)
        low, rest, ends = np.floor(wanted[used]), wanted[used] % 1, self._ends[:, used]
        steps = milp(  # up to the ceiling, beyond it, and below the floor
            np.concatenate([1 - 2 * rest, np.ones(2 * len(used))]),
            constraints=LinearConstraint(np.hstack([ends, ends, -ends]), -ends @ low, -ends @ low),
            bounds=Bounds(0, np.concatenate([np.ones(len(used)), np.full(len(used), 2), low])),
            integrality=1,
            options={"time_limit": 0.5},
        ).x
        counts[:] = 0
        if steps is not None:
            counts[used] = low + np.array([1, 1, -1]) @ steps.round().reshape(3, -1)
        return counts.astype(int)


def _whitening(rows: np.ndarray, weakest: float) -> np.ndarray:
    """Shrinks what all the rows share, in which the errors lie too. Directions below `weakest` are left as they are."""
    _, values, turn = np.linalg.svd(rows, full_matrices=False)
    floor = weakest * values[0] + 1e-300
    return np.eye(rows.shape[1]) - turn.T * (1 - floor / np.hypot(values, floor)) @ turn
