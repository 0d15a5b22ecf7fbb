"""Reading and collating each unit alone, so that neither the data set nor `collate_fn` ever holds two."""

from collections import UserDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from privacy.core import nested
from privacy.core.randomness import (
    PYTHON_WORDS,
    TORCH_WORDS,
    Source,
    generators_kept,
    seed_python_and_numpy,
    seed_torch,
)
from privacy.errors import PrivacyError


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
    batches, runs_users_code = [], type(dataset) not in (list, TensorDataset) or collate is not default_collate
    with generators_kept():
        for unit in units:
            if runs_users_code:  # a record that seeds a generator must not set the next one's draws
                seed_torch(secret.words(TORCH_WORDS))
                seed_python_and_numpy(secret.words(PYTHON_WORDS))
            batches.append(collate(nested.copied(read_records(dataset, unit))))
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
        columns = [*map(torch.stack, zip(*(tensors for _, tensors in members), strict=True))]
        first, own = members[0]
        stack = Stack(nested.filled(first, columns), len(members))
        are_apart = [*map(id, nested.tensors([stack.batch, first]))] == [*map(id, columns + own)]
        if not are_apart:  # or every unit would be given the first one's data
            raise PrivacyError(f"A {type(first).__name__} can't be copied. Have collate_fn return a dict or a tuple.")
        stacks.append(stack)
    return stacks


def _outline(value: Any, tensors: list[Tensor] | None) -> Hashable:
    """All that there is to `value`, but for the values of its tensors, which go into `tensors`."""
    kind = type(value)
    if kind is Tensor and tensors is not None and value.layout == torch.strided and not value.is_nested:
        tensors.append(value)
        return value.shape, value.dtype, value.device
    if kind in nested.PLAIN:
        return repr(value)
    if kind in (list, tuple) or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
        return kind, *(_outline(item, tensors) for item in value)
    if isinstance(value, dict | UserDict):  # another mapping's copy might share its items
        attributes = [(name, one) for name, one in getattr(value, "__dict__", {}).items() if name != "data"]
        return kind, _outline(attributes, None), *((key, _outline(item, tensors)) for key, item in value.items())
    raise TypeError(kind)
