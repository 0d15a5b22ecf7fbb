"""Packed sequences, whose rows are sorted by time and then by length."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def sequences(value: Any, count: int) -> list[PackedSequence]:
    """Those in `value` that hold `count` examples."""
    if isinstance(value, PackedSequence):
        return [value] if int(value.batch_sizes[0]) == count else []
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [found for item in items for found in sequences(item, count)]


def sample_index(packed: PackedSequence) -> Tensor:
    """The example of each row of `packed.data`."""
    sizes = packed.batch_sizes
    places = torch.arange(int(sizes.sum())) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
    return places if packed.sorted_indices is None else packed.sorted_indices.cpu()[places]


def are_batch_sizes(tensor: Tensor, others: list[Tensor], count: int) -> bool:
    """Whether this is the `batch_sizes` of `count` examples, whose data is among `others`."""
    if tensor.dtype != torch.int64 or tensor.ndim != 1 or not tensor.is_cpu or not len(tensor) or tensor[0] != count:
        return False
    return bool((tensor.diff() <= 0).all()) and any(one.shape[:1] == (int(tensor.sum()),) for one in others)
