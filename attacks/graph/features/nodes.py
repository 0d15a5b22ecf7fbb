"""Which feature values occur, and which combinations of them may be nodes."""

import numpy as np

from attacks.graph.limits import Limits
from attacks.graph.reading.spans import Span
from attacks.graph.schema import FeatureSchema

MOST = 30_000
_MOST_ENTRIES = 5_000_000
_FRONTIER = 40_000


def occurring(gradient: np.ndarray, span: Span) -> np.ndarray:
    """A column of x that is 0 in every node gets no gradient but noise."""
    return np.linalg.norm(gradient, axis=0) > span.noise * (np.sqrt(len(gradient)) + 2.5)


def combinations(span: Span, present: np.ndarray, schema: FeatureSchema, limits: Limits, least: int = 0) -> np.ndarray:
    """Rows of x that pass the span check, built field by field. With `least`, the nearest misses fill up to that many.

    Most are false where fields have few values, since a + b - c of true rows is often a valid row.
    """
    fields = [np.flatnonzero(present[part]) + part.start for part in schema.columns.values()]
    rows, seen, frontier = np.zeros((1, 0), int), np.zeros(0, int), max(least, 1) * 8 if least else 0
    for number, values in enumerate(sorted(fields, key=len, reverse=True)):
        if not len(values) or not len(rows):
            return np.zeros((0, schema.width), np.float32)
        seen = np.concatenate([seen, values])
        limits.check(len(rows) * len(values) * 8 * (len(fields) + 6))
        left, strengths, _ = np.linalg.svd(span.basis[seen] * span.strengths, full_matrices=False)
        left, strengths = left[:, strengths > span.floor], strengths[strengths > span.floor]
        places = np.arange(len(seen) - len(values), len(seen))
        missed = _lengths(np.eye(len(seen)) - left @ left.T, rows, places)
        excess = missed - span.floor * _lengths(left / strengths, rows, places) - 1e-5
        most, fill = (
            (min(MOST, max(4096, _MOST_ENTRIES // schema.width)), least)
            if number + 1 == len(fields)
            else (_FRONTIER, frontier)
        )
        kept = np.argsort(excess, axis=None, kind="stable")[: min(most, max(fill, int((excess <= 0).sum())))]
        rows = np.column_stack([rows[kept // len(values)], places[kept % len(values)]])
    limits.check(12 * len(rows) * schema.width)
    x = np.zeros((len(rows), schema.width), np.float32)
    np.put_along_axis(x, seen[rows], 1, axis=1)
    return x


def _lengths(vectors: np.ndarray, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    """[rows, places]: the length of the sum of a row's vectors and one more."""
    old = sum((vectors[column] for column in rows.T), np.zeros((len(rows), vectors.shape[1])))
    new = vectors[places]
    return np.sqrt(np.maximum((old**2).sum(1)[:, None] + 2 * old @ new.T + (new**2).sum(1), 0))
