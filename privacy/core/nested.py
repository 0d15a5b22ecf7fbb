"""Finding and replacing the tensors inside arguments, batches and model outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor, strided

PLAIN = {bool, int, float, str, bytes, type(None)}  # types that hold nothing


def is_plain_tensor(value: Any) -> bool:
    """Whether `value` is a tensor of no subclass, and neither sparse nor nested."""
    return type(value) is Tensor and value.layout == strided and not value.is_nested


def is_graph(value: Any) -> bool:
    """Whether `value` is a PyG `Data`, `HeteroData` or `Batch`, told without importing PyG."""
    return hasattr(type(value), "edge_stores")


def graphs(batch: Any) -> list[Any]:
    """The PyG batches that `batch` is, or holds as its items."""
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else [batch]
    return [*filter(is_graph, parts)]


def _fields(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value.items())
    if is_graph(value):
        return value.to_dict()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def tensors(value: Any, kind: Any = Tensor) -> list[Tensor]:
    """Or all that is of another `kind`."""
    if isinstance(value, kind):
        return [value]
    items = value if isinstance(value, list | tuple) else _fields(value).values()
    return [tensor for item in items for tensor in tensors(item, kind)]


def replace(value: Any, change: Callable[[Any], Any], kind: type | tuple[type, ...] = Tensor) -> Any:
    """`value` with `change` applied to each `kind`. Containers are copied where they change, and keep their class."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in PLAIN:
        return value
    if isinstance(value, list | tuple):
        items = [replace(item, change, kind) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)._make(items) if hasattr(value, "_make") else type(value)(items)
    changed = {key: new for key, old in _fields(value).items() if (new := replace(old, change, kind)) is not old}
    if not changed:
        return value
    result = copy.copy(value)
    for key, new in changed.items():
        if isinstance(result, MutableMapping) or is_graph(result):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result


def operands(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operation's arguments. Quicker than `tensors`, as these nest only in lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += operands(value)
    return found


def filled(value: Any, parts: Iterable[Tensor]) -> Any:
    """`value` with `parts` in place of its tensors, in the order of `tensors`."""
    remaining = iter(parts)
    return replace(value, lambda _: next(remaining))


def copied(value: Any) -> Any:
    """`value` with new lists and mappings around the same tensors, for a `collate_fn` that changes its records."""
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if not isinstance(value, MutableMapping):
        return value
    result = copy.copy(value)
    result.update({key: copied(item) for key, item in value.items()})
    return result


def snapshot(value: Any) -> Any:
    """`value` with tensors, arrays and containers of its own. An object of any other kind isn't looked into."""
    if isinstance(value, Tensor):
        return value.clone()  # unlike a deep copy, this leaves out the rest of the memory that it is a view of
    if isinstance(value, np.ndarray | set | bytearray):
        return value.copy()
    if isinstance(value, list | tuple):
        items = [*map(snapshot, value)]
        return type(value)._make(items) if hasattr(value, "_make") else type(value)(items)
    if is_graph(value):
        for store in (value := copy.copy(value)).stores:
            store.update({key: snapshot(item) for key, item in store.items()})
    elif isinstance(value, MutableMapping):
        for key, item in [*(value := copy.copy(value)).items()]:
            value[key] = snapshot(item)
    elif not isinstance(value, Mapping) and (fields := _fields(value)):
        value = copy.copy(value)
        for key, item in fields.items():
            object.__setattr__(value, key, snapshot(item))
    return value
