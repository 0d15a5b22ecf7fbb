"""Reading and collating each unit alone, so that neither the data set nor `collate_fn` ever holds two."""

from collections import UserDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from privacy.core import nested
from privacy.core.ragged import batches as graphs
from privacy.core.ragged.batches import Joined, Uncollated
from privacy.core.randomness import Source, generators_kept, seed_all
from privacy.errors import PrivacyError


@dataclass(frozen=True)
class Stack:
    """The batches of units that differ in nothing but their tensors' values, with those stacked along a new first
    dimension. A batch that can't be compared with others is kept as it is, with `count` None."""

    batch: Any
    count: int | None

    @property
    def outline(self) -> Hashable:
        """Equal for two stacks of tensors whose units could be in one."""
        is_plain = type(self) is Stack and self.count is not None
        return _outline(nested.replace(self.batch, lambda tensor: tensor[0]), []) if is_plain else object()

    def take(self, members: Tensor) -> "Stack":
        return Stack(nested.replace(self.batch, lambda tensor: tensor[members]), len(members))

    def units(self) -> list[Any]:
        if self.count is None:
            return [self.batch]
        return [nested.replace(self.batch, lambda tensor: tensor[index]) for index in range(self.count)]  # noqa: B023


@dataclass(frozen=True)
class GraphStack(Stack):
    """The batches of units that also differ in the sizes of their graphs. Here `batch` is the list of them."""

    leaves: list[list[Any]]  # the tensors and graphs in each

    def take(self, members: Tensor) -> Stack:
        batches, leaves = ([own[index] for index in members.tolist()] for own in (self.batch, self.leaves))
        return GraphStack(batches, len(members), leaves)

    def units(self) -> list[Any]:
        return [nested.replace(one, Uncollated.collated, Uncollated) for one in self.batch]

    def joined(self) -> Any:
        """One batch, with the units' tensors stacked, and with `Joined` in place of their graphs."""
        columns = zip(*self.leaves, strict=True)
        joined = [torch.stack(one) if isinstance(one[0], Tensor) else Joined.of([*one]) for one in columns]
        return _filled(self.batch[0], self.leaves[0], joined)


def fetch(dataset: Any, collate: Callable[[Any], Any], units: list[list[int]], secret: Source) -> list[Stack]:
    """`units` holds each one's indices into `dataset`. Whatever is drawn at random on the way comes from `secret`."""
    while type(dataset) is Subset:
        dataset, units = dataset.dataset, [[dataset.indices[index] for index in unit] for unit in units]
    if can_read_at_once(dataset, collate) and {*map(len, units)} == {1}:
        return [Stack(read_at_once(dataset, units), len(units))]
    batches, is_pygs = list[Any](), graphs.is_pygs_collator(collate)
    is_plain = type(dataset) in (list, TensorDataset) or graphs.is_pygs_untransformed(dataset)
    runs_users_code = not (is_plain and (is_pygs or collate is default_collate))
    collate = graphs.without_dataset(collate) if is_pygs else collate
    # The data set or the collator may fill the same memory with the next unit. torch's own collator copies everything.
    own = nested.snapshot if runs_users_code and collate is not default_collate else lambda value: value
    with generators_kept():
        for unit in units:
            if runs_users_code or not batches:  # a record that seeds a generator must not set the next one's draws
                seed_all(secret)
            records = nested.copied(read_records(dataset, unit))
            if is_pygs and type(records) is list and len(records) == 1:
                batches.append(graphs.collate_one(collate, own(records[0])))
            else:
                batches.append(own(collate(records)))
    return stacked(batches)


def can_read_at_once(dataset: Any, collate: Callable[[Any], Any]) -> bool:
    """Whether reading and collating records would run none of the user's code, and only stack rows of tensors."""
    return type(dataset) is TensorDataset and collate is default_collate


def read_at_once(dataset: TensorDataset, indices: list[int] | list[list[int]]) -> list[Tensor]:
    """What collating would give, many times as fast. That is contiguous even where the data set's tensors aren't."""
    rows = torch.tensor(indices)
    return [tensor[rows].contiguous() for tensor in dataset.tensors]


def read_records(dataset: Any, indices: list[int]) -> Any:
    """What a DataLoader would hand to `collate_fn`."""
    together = getattr(dataset, "__getitems__", None)
    return together(indices) if together else [dataset[index] for index in indices]


def stacked(batches: list[Any]) -> list[Stack]:
    alike: dict[Hashable, list[tuple[Any, list[Any]]]] = {}
    stacks = []
    for batch in batches:
        try:
            alike.setdefault(_outline(batch, leaves := list[Any]()), []).append((batch, leaves))
        except TypeError:
            stacks.append(Stack(nested.replace(batch, Uncollated.collated, Uncollated), None))
    for members in alike.values():
        first, own = members[0]
        if not all(isinstance(one, Tensor) for one in own):
            stacks.append(GraphStack([batch for batch, _ in members], len(members), [own for _, own in members]))
            continue
        columns = [*map(torch.stack, zip(*(tensors for _, tensors in members), strict=True))]
        stacks.append(Stack(_filled(first, own, columns), len(members)))
    return stacks


def _filled(batch: Any, leaves: list[Any], columns: list[Any]) -> Any:
    """A copy of `batch`, with `columns` in place of its `leaves`."""
    remaining, kinds = iter(columns), tuple({type(one) for one in leaves})
    filled = nested.replace(batch, lambda _: next(remaining), kinds)
    found = nested.tensors([filled, batch], (*kinds, Joined))
    if [*map(id, found)] != [*map(id, columns + leaves)]:  # every unit would be given the first one's data
        raise PrivacyError(f"A {type(batch).__name__} can't be copied. Have collate_fn return a dict or a tuple.")
    return filled


def _outline(value: Any, tensors: list[Any] | None) -> Hashable:
    """All that there is to `value`, but for the values of its tensors and graphs, which go into `tensors`."""
    kind = type(value)
    if tensors is not None and nested.is_plain_tensor(value):
        tensors.append(value)
        return value.shape, value.dtype, value.device
    if kind in nested.PLAIN:
        return repr(value)
    if kind in (list, tuple) or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
        return kind, *(_outline(item, tensors) for item in value)
    if isinstance(value, dict | UserDict):  # another mapping's copy might share its items
        attributes = [(name, one) for name, one in getattr(value, "__dict__", {}).items() if name != "data"]
        return kind, _outline(attributes, None), *((key, _outline(item, tensors)) for key, item in value.items())
    if tensors is not None and graphs.is_joinable(value):
        tensors.append(value)
        return graphs.outline(value)
    raise TypeError(kind)
