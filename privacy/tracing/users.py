"""Users as the unit. A row of a batch is known to be a user's only by its place, so the order must be kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.utils.data import Dataset, Subset, default_collate

from privacy.core import nested
from privacy.errors import PrivacyError
from privacy.tracing.batches import IssuedBatch
from privacy.tracing.independence import is_positional


def one_by_one(dataset: Dataset[Any]) -> Dataset[Any]:
    """Without `__getitems__`, which may work across its records, or return them in the order of storage."""
    inner = dataset
    while type(inner) is Subset:
        inner = inner.dataset
    return _OneByOne(dataset) if hasattr(inner, "__getitems__") else dataset


@dataclass
class _OneByOne(Dataset[Any]):
    dataset: Dataset[Any]

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]


@dataclass(frozen=True)
class InOrder:
    """Collates each batch a second time with its records moved along by one, and sees that every row moves too."""

    collate: Callable[[Any], Any]

    def __call__(self, records: Any) -> Any:
        if self.collate is default_collate or len(records) < 2:
            return self.collate(records)
        count, batch = len(records), self.collate(nested.copied(records))
        rows, rolled = _rows(batch), _rows(self.collate(nested.copied(records[-1:] + records[:-1])))
        places = [place for place, one in enumerate(rows) if count in one.shape[:2]] if len(rows) == len(rolled) else []
        if astray := [place for place in places if not _follows(rows[place], rolled[place], count)]:
            # What the records share, such as a mask, can have the batch's size by chance.
            longer = _rows(self.collate(nested.copied(records + records[:1])))
            shared = {place for place in astray if place < len(longer) and _same(rows[place], longer[place])}
            places = [place for place in places if place not in shared] if shared.issuperset(astray) else []
        if not places:
            raise PrivacyError(
                "With user_ids, collate_fn must give tensors with a row for each record, in the order it got them, or "
                "a user's records would be clipped apart. Don't sort there (pack with enforce_sorted=False). Random "
                "changes hide the order, so augment and mask in the data set."
            )
        return batch


def require_as_given(draw: IssuedBatch, made: list[Tensor], batch_dim: int) -> None:
    """`made` are the model's inputs that the loader didn't give."""
    if draw.fits([tensor for tensor in made if not is_positional(tensor)], batch_dim):
        raise PrivacyError(
            "With user_ids, the model must get the batch as the loader gave it, since only a row's place says "
            "whose it is. Transform records in the data set, or inside forward()."
        )


def _rows(batch: Any) -> list[Tensor]:
    return [rows for graph in nested.graphs(batch) for rows in _by_graph(graph)] or nested.tensors(_unpacked(batch))


def _unpacked(value: Any) -> Any:
    if isinstance(value, PackedSequence):
        return pad_packed_sequence(value, batch_first=True)
    if isinstance(value, Mapping | list | tuple):
        return [*map(_unpacked, value.values() if isinstance(value, Mapping) else value)]
    return value


def _by_graph(graph: Any) -> list[Tensor]:
    """Each graph's size and label, and the sum of its nodes' features."""
    rows = [graph.ptr.diff()]
    if isinstance(graph.y, Tensor) and graph.y.shape[:1] == rows[0].shape != graph.batch.shape:
        rows.append(graph.y)
    if graph.x is not None:
        features = graph.x.to_dense().double()
        rows.append(features.new_zeros(len(rows[0]), *features.shape[1:]).index_add_(0, graph.batch, features))
    return rows


def _follows(one: Tensor, rolled: Tensor, count: int) -> bool:
    return any(_same(one.roll(1, dim), rolled) for dim, size in enumerate(one.shape[:2]) if size == count)


def _same(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    return one.allclose(other, rtol=1e-5, atol=1e-7, equal_nan=True) if one.is_floating_point() else one.equal(other)
