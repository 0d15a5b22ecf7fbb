"""Reading and collating each unit alone, so that neither the data set nor `collate_fn` ever holds two."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from privacy.core import nested
from privacy.core.randomness import (
    PYTHON_WORDS,
    TORCH_WORDS,
    RandomState,
    Source,
    generators_kept,
    seed_python_and_numpy,
    seed_torch,
)


@dataclass(frozen=True)
class Stack:
    """The batches of units that differ in nothing but their tensors' values, with those stacked along a new first
    dimension. A batch that can't be compared with others, such as a graph, is kept as it is, with `count` None."""

    batch: Any
    count: int | None

    def take(self, members: Tensor) -> "Stack":
        return Stack(nested.replace(self.batch, lambda tensor: tensor[members]), len(members))

    def units(self) -> list[Any]:
        if self.count is None:
            return [self.batch]
        return [nested.replace(self.batch, lambda tensor: tensor[index]) for index in range(self.count)]  # noqa: B023


def fetch(dataset: Any, collate: Callable[[Any], Any], units: list[list[int]], secret: Source) -> list[Stack]:
    """`units` holds each one's indices into `dataset`. Whatever is drawn at random on the way comes from `secret`."""
    while type(dataset) is Subset:
        dataset, units = dataset.dataset, [[dataset.indices[index] for index in unit] for unit in units]
    if type(dataset) is TensorDataset and collate is default_collate and {*map(len, units)} == {1}:
        rows = torch.tensor(units)  # the same as below, at once: no code of the user's runs here
        return [Stack([tensor[rows] for tensor in dataset.tensors], len(units))]

    def read(unit: list[int], *, reseed: bool) -> Any:
        if reseed:
            seed_torch(secret.words(TORCH_WORDS))
            seed_python_and_numpy(secret.words(PYTHON_WORDS))
        return collate(nested.copied(read_records(dataset, unit)))

    with generators_kept():
        batches = [read(unit, reseed=True) for unit in units[:1]]
        # A record that seeds a generator must not set the next one's draws. Seeding is slow, so see if any are made.
        untouched = RandomState()
        batches += [read(unit, reseed=False) for unit in units[1:2]]
        if not untouched.has_moved():
            batches += [read(unit, reseed=False) for unit in units[2:]]
        if untouched.has_moved():
            batches[1:] = [read(unit, reseed=True) for unit in units[1:]]
    return stacked(batches)


def read_records(dataset: Any, indices: list[int]) -> Any:
    """What a DataLoader would hand to `collate_fn`."""
    together = getattr(dataset, "__getitems__", None)
    return together(indices) if together else [dataset[index] for index in indices]


def stacked(batches: list[Any]) -> list[Stack]:
    alike: dict[Hashable, list[tuple[Any, list[Tensor]]]] = {}
    stacks = []
    for batch in batches:
        try:
            alike.setdefault(_outline(batch, tensors := list[Tensor]()), []).append((batch, tensors))
        except TypeError:
            stacks.append(Stack(batch, None))
    for members in alike.values():
        columns = map(torch.stack, zip(*(tensors for _, tensors in members), strict=True))
        stacks.append(Stack(nested.filled(members[0][0], columns), len(members)))
    return stacks


def _outline(value: Any, tensors: list[Tensor] | None) -> Hashable:
    """All that there is to `value`, but for the values of its tensors, which go into `tensors`."""
    kind = type(value)
    if kind is Tensor and tensors is not None and value.layout == torch.strided and not value.is_nested:
        tensors.append(value)
        return value.shape, value.dtype, value.device
    if value is None or kind in (bool, int, float, str, bytes):
        return repr(value)
    if kind in (list, tuple) or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
        return kind, *(_outline(item, tensors) for item in value)
    if isinstance(value, Mapping) and not nested.is_graph(value):
        attributes = [(name, one) for name, one in getattr(value, "__dict__", {}).items() if name != "data"]
        return kind, _outline(attributes, None), *((key, _outline(item, tensors)) for key, item in value.items())
    raise TypeError(kind)
