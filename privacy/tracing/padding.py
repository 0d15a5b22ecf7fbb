"""Telling whether the shape of an example depends on the others in its batch."""

from collections.abc import Callable
from typing import Any

from privacy.core import nested

Shapes = tuple[tuple[int, ...], ...]


class ExampleShapes:
    """What is left of the shape of each of a batch's tensors, without the dimension along which examples lie.

    That dimension is the one that grows when `collate` gets a record twice. `repeated(n)` gives one record n times.
    """

    def __init__(self, collate: Callable[[Any], Any], repeated: Callable[[int], Any]) -> None:
        once, twice = (_shapes(collate(nested.copied(repeated(times)))) for times in (1, 2))
        self._dims = [
            next((dim for dim, size in enumerate(one) if size != two[dim]), None) if len(one) == len(two) else 0
            for one, two in zip(once, twice, strict=False)
        ]

    def __call__(self, batch: Any) -> Shapes:
        shapes = _shapes(batch)
        dims = self._dims if len(self._dims) == len(shapes) else [0] * len(shapes)
        return tuple(
            tuple(size for dim, size in enumerate(shape) if dim != along)
            for shape, along in zip(shapes, dims, strict=True)
        )


def _shapes(batch: Any) -> Shapes:
    """Graphs are joined, and never padded. A packed sequence's `batch_sizes` is as long as its longest example."""
    return () if nested.graphs(batch) else tuple(one.shape for one in nested.tensors(batch) if not one.is_nested)
