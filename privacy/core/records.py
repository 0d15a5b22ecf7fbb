"""Which records a user's loader covers. A loader that doesn't plainly visit each one once is refused."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from privacy.core import nested
from privacy.core.randomness import generators_kept
from privacy.core.ranks import Ranks
from privacy.errors import ONE_GRAPH, PrivacyError

_MISSING = ("", "nan", "<NA>", "NaT", "None")
_UNIFORM = "Private batches must be drawn uniformly. To train on a part of the data, use Subset or SubsetRandomSampler."


class NodeRecords(TensorDataset):
    """A row for each training node of one graph. Training on them is charged with the node as its unit."""


@generators_kept()
def read_loader(loader: DataLoader[Any]) -> tuple[NDArray[np.int64], int, bool]:
    """The indices of the records, the batch size, and whether a short last batch is dropped."""
    if not isinstance(loader, DataLoader):
        raise PrivacyError(f"data_loader must be a torch DataLoader; got {type(loader).__name__}.")
    if isinstance(loader.dataset, IterableDataset):
        raise PrivacyError(
            "An IterableDataset can't be sampled at a known rate. Use a data set with len() and [index]."
        )
    if any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in ("__iter__", "_get_iterator")):
        raise PrivacyError(
            f"{type(loader).__name__} draws batches in its own way, which can't be accounted. Use a plain DataLoader, "
            "or PyG's over whole graphs: with nodes as the unit, each would reach its neighbours' gradients."
        )
    batches = loader.batch_sampler
    if batches is None:
        raise PrivacyError("The loader has batch_size=None, so its records aren't single examples. Set a batch size.")
    if type(batches) is not BatchSampler:
        raise PrivacyError(f"The loader's batch sampler, {type(batches).__name__}, can't be accounted. {_UNIFORM}")
    indices = _indices(batches.sampler)
    if len(indices) == 0:
        raise PrivacyError("The data set is empty.")
    if any(len(np.unique(rows)) < len(rows) for rows in origins(loader.dataset, indices).values()):
        raise PrivacyError(
            "The sampler or data set lists a record more than once, which would multiply its privacy loss."
        )
    if len(indices) == 1 and nested.is_graph(loader.dataset[int(indices[0])]):
        raise PrivacyError(
            "The data set is one graph. The unit of privacy is a whole graph: a node reaches its neighbours' "
            f"gradients, so clipping gives no node-level privacy. {ONE_GRAPH}"
        )
    return indices, batches.batch_size * getattr(batches.sampler, "num_replicas", 1), batches.drop_last


def origins(dataset: Any, indices: NDArray[np.int64]) -> dict[int, NDArray[np.int64]]:
    """The rows that `indices` come to in each underlying data set, through any Subset and ConcatDataset."""
    indices = indices % len(dataset)
    if isinstance(dataset, Subset):
        return origins(dataset.dataset, np.asarray(dataset.indices)[indices])
    if not isinstance(dataset, ConcatDataset):
        return {id(dataset): indices}
    found: dict[int, list[NDArray[np.int64]]] = {}
    ordered, starts = np.sort(indices), [0, *dataset.cumulative_sizes]
    pieces = np.split(ordered, np.searchsorted(ordered, starts[1:-1]))
    for part, start, own in zip(dataset.datasets, starts, pieces, strict=False):
        for key, rows in origins(part, own - start).items() if len(own) else ():
            found.setdefault(key, []).append(rows)
    return {key: np.concatenate(parts) for key, parts in found.items()}


def _indices(sampler: Any) -> NDArray[np.int64]:
    kind = type(sampler)
    if kind is RandomSampler and (sampler.replacement or sampler.num_samples != len(sampler.data_source)):
        raise PrivacyError(f"A RandomSampler with replacement or num_samples can't be accounted. {_UNIFORM}")
    if kind in (RandomSampler, SequentialSampler):
        return np.arange(len(sampler.data_source))
    if kind is DistributedSampler and sampler.num_replicas == Ranks.current().size:
        return np.arange(len(sampler.dataset))
    if kind is SubsetRandomSampler or kind in (list, tuple, range, np.ndarray, torch.Tensor):
        return np.array(
            getattr(sampler, "indices", sampler) if kind is SubsetRandomSampler else sampler, dtype=np.int64
        )
    raise PrivacyError(f"The loader's sampler, {kind.__name__}, can't be accounted. {_UNIFORM}")


def read_users(ids: Any, dataset: Any, indices: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Each user's records among `indices`, given an id for each record of `dataset`."""
    ids = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids, dtype=object)
    if ids.shape != (len(dataset),):
        raise PrivacyError(
            f"user_ids needs one id for each of the data set's {len(dataset)} records; got shape {ids.shape}."
        )
    own = [one.item() if isinstance(one, Tensor) else one for one in ids[indices]]
    if any(str(one).strip() in _MISSING for one in own):
        raise PrivacyError("Some user_ids are missing, so there is no telling whose those records are. Leave them out.")
    if len({isinstance(one, str) for one in own}) > 1:
        raise PrivacyError("user_ids mixes text with other values, so 1 and '1' would be two users. Convert them.")
    users: dict[Any, list[int]] = {}
    for user, index in zip(own, indices.tolist(), strict=True):
        users.setdefault(user, []).append(index)
    return [np.array(records) for records in users.values()]
