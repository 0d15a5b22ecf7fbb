"""PyG graphs, from one unit's batch to the ragged batch that stands for many. PyG itself is never imported."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from privacy.core import nested
from privacy.core.ragged.tensors import Ragged, Units

_RAGGED = ("x", "edge_index", "edge_attr", "edge_weight", "pos", "batch")  # even in a graph of one node or one edge
_OF_ANY_BATCH = {"_store", "_edge_attr_cls", "_tensor_attr_cls"}  # a batch's attributes that hold no data of their own
_OF_ANY_STORE = {"_mapping", "_parent", "_key", "_num_graphs"}


def _is_pygs(value: Any, name: str) -> bool:
    return type(value).__name__ == name and type(value).__module__.startswith("torch_geometric.")


def is_pygs_collator(collate: Any) -> bool:
    return _is_pygs(collate, "Collater") and not (collate.follow_batch or collate.exclude_keys)


def is_pygs_untransformed(dataset: Any) -> bool:
    """Whether reading a record runs none of the user's code."""
    return type(dataset).__module__.startswith("torch_geometric.") and getattr(dataset, "transform", True) is None


class Uncollated:
    """The batch that PyG's collator would make of one graph. That takes longer than the graph's share of a step."""

    def __init__(self, graph: Any, collate: Callable[[Any], Any]) -> None:
        self._graph, self._collate, nodes = graph, collate, graph.num_nodes
        self.fields = graph.to_dict() | {
            "batch": torch.zeros(nodes, dtype=torch.int64),
            "ptr": torch.tensor([0, nodes]),
        }

    def collated(self) -> Any:
        return self._collate([self._graph])


def without_dataset(collate: Any) -> Any:
    """PyG's collator holds the data set, which a worker would send along with every `Uncollated`, and never uses it."""
    light = copy.copy(collate)
    light.dataset = None
    return light


def collate_one(collate: Callable[[Any], Any], record: Any) -> Any:
    """What PyG's `collate` makes of `record` alone, with each plain graph left `Uncollated`."""
    if type(record) in (list, tuple):
        return [collate_one(collate, part) for part in record]
    if _is_pygs(record, "Data") and "x" in (fields := record.to_dict()) and not {"batch", "ptr"} & fields.keys():
        is_kept = (type(one) is str or key == "num_nodes" or _is_plain(one) for key, one in fields.items())
        if all(is_kept):
            return Uncollated(record, collate)
    return collate([record])


def is_joinable(value: Any) -> bool:
    if isinstance(value, Uncollated):
        return True
    is_batch = nested.is_graph(value) and not hasattr(type(value), "node_types") and hasattr(value, "_num_graphs")
    if not is_batch or not vars(value).keys() <= _OF_ANY_BATCH:
        return False
    fields = value.to_dict()
    return _is_plain(fields.get("batch")) and all(_is_plain(one) for one in fields.values() if isinstance(one, Tensor))


def outline(graph: Any) -> Hashable:
    """Equal for two units' batches that can be joined. It depends on each alone."""
    fields, count = _fields(graph), 1 if isinstance(graph, Uncollated) else graph._num_graphs
    found: list[Hashable] = [Uncollated if isinstance(graph, Uncollated) else type(graph).__mro__[1:], count]
    for key, value in fields.items():
        if not _is_plain(value):
            found.append(key)
            continue
        along = _ragged_dim(key, fields, count)
        found.append(
            (key, value.dtype, value.device, *(None if at == along else n for at, n in enumerate(value.shape)))
        )
    return tuple(found)


@dataclass
class Joined:
    """The graphs that stand in one place in several units' batches. `stacked` has the tensors of a fixed shape."""

    stacked: dict[str, Tensor]
    finish: Callable[[dict[str, Tensor], Units, torch.device], Any]

    @classmethod
    def of(cls, graphs: list[Any]) -> "Joined":
        empty = copy.copy(graphs[0].collated() if isinstance(graphs[0], Uncollated) else graphs[0])
        each, stacked, ragged, nodes = [*map(_fields, graphs)], {}, {}, None
        for name in vars(empty._store).keys() - _OF_ANY_STORE:
            del vars(empty._store)[name]
        for key, value in each[0].items():
            column, empty[key] = [fields[key] for fields in each], _Unreadable
            if key == "num_nodes":
                nodes = torch.tensor([len(fields["batch"]) for fields in each], device="cpu")
            elif _is_plain(value) and (along := _ragged_dim(key, each[0], empty._num_graphs)) is not None:
                lengths = torch.tensor([one.shape[along] for one in column], device="cpu")
                ragged[key] = torch.cat(column, along), along, lengths
            elif _is_plain(value):
                stacked[key] = torch.stack(column)
        others = [key for key in each[0] if key not in stacked and key not in ragged]

        def finish(mapped: dict[str, Tensor], units: Units, device: torch.device) -> Any:
            batch = copy.copy(empty)
            for key in others:
                batch[key] = _Unreadable(units)
            for key, tensor in mapped.items():
                batch[key] = tensor
            for key, (rows, along, lengths) in ragged.items():
                batch[key] = Ragged(rows.to(device, copy=True), along, units.size(lengths))
            if nodes is not None:
                batch["num_nodes"] = units.size(nodes)
            return batch

        return cls(stacked, finish)


class _Unreadable:
    """In place of a field that isn't a tensor, such as a list of names. To use it is to leave `vmap`."""

    def __init__(self, units: Units) -> None:
        self._units = units

    def _refuse(self, *_: Any) -> NoReturn:
        self._units.refuse_reading()

    __getitem__ = __iter__ = __len__ = __contains__ = __eq__ = __str__ = _refuse


def _fields(graph: Any) -> dict[str, Any]:
    return graph.fields if isinstance(graph, Uncollated) else graph.to_dict()


def _is_plain(value: Any) -> bool:
    return nested.is_plain_tensor(value) and value.ndim > 0


def _ragged_dim(key: str, fields: dict[str, Any], graphs: int) -> int | None:
    """That of a tensor with a row for each node or each edge."""
    along = fields[key].ndim - 1 if "index" in key else 0
    if key in _RAGGED:
        return along
    edges = [fields["edge_index"].shape[-1]] if _is_plain(fields.get("edge_index")) else []
    is_ragged = key != "ptr" and graphs != fields[key].shape[along] in (fields["batch"].shape[0], *edges)
    return along if is_ragged else None
