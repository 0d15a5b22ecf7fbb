"""Nodes with many features each, such as words, whose combinations are too many to list.

The gradient of column j of x is Σ y_v over the nodes v that have feature j. So every column's gradient lies in the
lattice of the y_v and in their cone, and a node with a feature of its own is an edge of that cone.
"""

from contextlib import suppress

import numpy as np
from scipy.optimize import LinearConstraint, milp, nnls

from attacks.graph.limits import Limits
from attacks.graph.reading.spans import Span
from attacks.graph.schema import FeatureSchema


def separate(span: Span, present: np.ndarray, schema: FeatureSchema, limits: Limits) -> tuple[np.ndarray, bool]:
    """The nodes, and whether some could be seen only as a sum, whose features are then dealt out arbitrarily."""
    columns = span.basis[present]  # whitened, which makes the y_v nearly orthogonal
    if not columns.size:
        return np.zeros((0, schema.width), np.float32), False
    limits.check(24 * len(columns) ** 2)
    tolerance = float(np.clip(3 * span.floor * np.linalg.norm(1 / span.strengths) / span.rank**0.5, 1e-4, 0.02))
    lengths = (columns**2).sum(1)
    first = (lengths[:, None] + lengths - 2 * columns @ columns.T < tolerance**2).argmax(1)
    distinct, which, repeats = np.unique(first, return_inverse=True, return_counts=True)
    points, order = columns[distinct], np.lexsort((lengths[distinct], -repeats))
    shares = _by_lattice(points, order, limits)
    if shares is None:
        rays = _edges(points[order], tolerance, limits)
        shares = np.stack([_whole(rays, point, tolerance, limits) for point in points], 1)
    counts = np.zeros((len(shares), schema.width))
    counts[:, present] = shares[:, which]
    one_hot = [part for name, part in schema.columns.items() if name not in schema.multi_hot]
    dealt = [_dealt(row, one_hot) for row in counts]
    x = np.concatenate(dealt)
    for part in one_hot[:1]:  # a node that has all of another's features shows only the rest
        rests = x[~x[:, part].any(1)][:4]
        x = np.concatenate([x, *(x[x @ rest == 0] + rest for rest in rests)])
    for part in one_hot:
        x = x[x[:, part].sum(1) == 1]
    return np.unique(x, axis=0), any((own != own[0]).any() for own in dealt)


def _dealt(row: np.ndarray, one_hot: list[slice]) -> np.ndarray:
    """A GCN only ever sums neighbours that have the same neighbours, so any way to share their features will do."""
    copies = int(np.clip(row.max(), 1, 8))
    nodes = (row > np.arange(copies)[:, None]).astype(np.float32)
    for part in one_hot:
        if row[part].sum() == copies:
            nodes[:, part] = (
                np.arange(len(row[part])) == np.repeat(np.arange(len(row[part])), row[part].astype(int))[:, None]
            )
    return nodes


def _by_lattice(points: np.ndarray, order: np.ndarray, limits: Limits) -> np.ndarray | None:
    """[nodes, points], where the y_v are independent. In a basis of likely y_v the points have whole coordinates.

    A basis vector that is really a sum shows as negative ones, which adding one node's row to another's removes.
    """
    rest, basis = points[order], []
    for _ in range(points.shape[1]):
        lengths = np.linalg.norm(rest, axis=1)
        basis.append(first := int(np.argmax(lengths > 0.1 * lengths.max())))
        rest = rest - np.outer(rest @ rest[first], rest[first]) / lengths[first] ** 2
    exact = np.linalg.lstsq(points[order[basis]].T, points.T)[0]
    if abs(exact - (rows := exact.round())).max() > 0.3 or abs(exact - rows).mean() > 0.03:
        return None
    moved = True
    while moved:
        moved = False
        for number, row in enumerate(rows):
            limits.check()
            others = np.delete(rows, number, 0)
            trials = np.concatenate([[row, -row], row + others, row - others, others - row])
            if best := int(np.maximum(trials, -20 * trials).sum(1).argmin()):
                rows[number], moved = trials[best], True
    return rows if rows.min() >= 0 else None


def _whole(rays: np.ndarray, point: np.ndarray, tolerance: float, limits: Limits) -> np.ndarray:
    """Where the y_v depend on each other, the nearest fit may not be the one in whole numbers."""
    limits.check()
    shares, miss = _solve(rays, point)
    if abs(shares - shares.round()).max() > 0.02 and miss <= tolerance < 0.01:
        near = LinearConstraint(rays.T, point - tolerance, point + tolerance)
        found = milp(np.ones(len(rays)), constraints=near, integrality=1, options={"time_limit": 0.1}).x
        shares = shares if found is None else found
    return shares.round()


def _solve(rays: np.ndarray, point: np.ndarray) -> tuple[np.ndarray, float]:
    if len(rays):
        with suppress(RuntimeError):  # out of iterations
            return nnls(rays.T, point)
    return np.zeros(len(rays)), float(np.linalg.norm(point))


def _edges(points: np.ndarray, tolerance: float, limits: Limits) -> np.ndarray:
    """The points that the others don't add up to. Of parallel ones, the first is kept."""
    rays = points[:0]
    for point in points:
        limits.check()
        if _solve(rays, point)[1] > tolerance:
            rays = np.vstack([rays, point])
    for number in reversed(range(len(rays))):
        if _solve(others := np.delete(rays, number, 0), rays[number])[1] <= tolerance:
            rays = others
    return rays
