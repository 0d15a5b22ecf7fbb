"""What the engine asks of a model, an optimizer, a data set and the other ranks before it changes anything."""

import random
import warnings
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from privacy.accounting.bookkeeper import Plan
from privacy.accounting.ledger import Entry, Ledger
from privacy.core import nested, sharding
from privacy.core.fetch import read_records
from privacy.core.randomness import generators_kept
from privacy.core.ranks import digest
from privacy.core.records import origins
from privacy.core.sampler import Sampler
from privacy.errors import ONE_GRAPH, PrivacyError
from privacy.optim import update

_COMPARED = 64
_ledgers: WeakKeyDictionary[nn.Module, Ledger] = WeakKeyDictionary()  # of the engine that last took each model
contaminated: WeakSet[nn.Module] = WeakSet()  # models to which a loss wrote in a way that couldn't be undone


def require_supported(
    module: nn.Module, optimizer: Optimizer, layer_problems: Callable[[nn.Module], Iterable[str]]
) -> list[Tensor]:
    """Returns the parameters in training."""
    if not isinstance(module, nn.Module) or not isinstance(optimizer, Optimizer):
        raise PrivacyError("module must be a torch.nn.Module, and optimizer a torch optimizer over its parameters.")
    sharding.reshard(module)
    if problems := list(layer_problems(module)):
        raise PrivacyError("\n".join(problems))
    if any(map(sharding.is_sharded, module.parameters())) and not sharding.has_shards(module):
        raise PrivacyError(
            "The model holds DTensors that fully_shard didn't make, as with tensor parallelism, or is a part of a "
            "sharded model. Shard it with fully_shard alone, and pass the whole of it."
        )
    if not contaminated.isdisjoint(module.modules()):
        raise PrivacyError("A loss has written private data to this model's weights or buffers. Build it afresh.")
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise PrivacyError(
            f"{type(optimizer).__name__} needs the loss itself or sparse gradients, and a private step gives only a "
            "dense noisy gradient. Use another optimizer."
        )
    return trainable_in(module, optimizer)


def trainable_in(module: nn.Module, optimizer: Optimizer) -> list[Tensor]:
    sharding.reshard(module)
    if not (trainable := update.trainable(optimizer)):
        raise PrivacyError("The optimizer has no trainable parameter.")
    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
    for parameter in trainable:
        require_inside(parameter, names)
        if parameter.is_complex():
            raise PrivacyError(
                f"{names[parameter]} is complex, which isn't supported. Store it as two real parameters."
            )
    return trainable


def require_inside(parameter: Tensor, names: dict[Tensor, str]) -> None:
    if parameter not in names:
        raise PrivacyError(
            f"A trainable parameter of shape {tuple(parameter.shape)} is in the optimizer or the loss, but not in the "
            "module, so its gradient can't be clipped. Make it a part of the module that forward() uses, or freeze it. "
            "With fully_shard, which replaces the parameters, build the optimizer afterwards."
        )


def warn_of_surprises(module: nn.Module, trainable: list[Tensor], ledger: Ledger) -> None:
    previous, _ledgers[module] = _ledgers.get(module, ledger), ledger
    if any(entry.id not in ledger.entries for entry in previous.used):
        warnings.warn(
            "Another PrivacyEngine has trained this model, and this one's ε doesn't count that.", stacklevel=5
        )
    if any(parameter._backward_hooks for parameter in trainable):
        warnings.warn("Hooks from Parameter.register_hook aren't called: there is no un-noised gradient.", stacklevel=5)


def data_lies_outside_records(module: nn.Module, sampler: Sampler) -> bool:
    """Whether the records look like row numbers into data that is held elsewhere. Into a graph, that is refused."""
    with generators_kept():
        some = [sampler.loader.dataset[index] for index in _spread(sampler)]
    fields = [_fields(record) for record in some]
    if any(map(nested.is_graph, fields[0])) or any(one.ndim > 1 for one in nested.tensors(fields[0])):
        return False
    columns = [[*map(_whole_number, column)] for column in zip(*fields, strict=False)]
    has_ids = len(some) >= 16 and any(None not in column and len(set(column)) == len(some) for column in columns)
    only_numbers = all(isinstance(one, int | float) or getattr(one, "shape", None) in ((), (1,)) for one in fields[0])
    passes_messages = any(hasattr(layer, "propagate") for layer in module.modules())
    if (passes_messages and only_numbers) or (has_ids and _holds_adjacency(module, len(sampler.records))):
        raise PrivacyError(
            "The records are node numbers, and the model passes messages over one big graph. A node then reaches its "
            f"neighbours' gradients, so clipping gives no node-level privacy. {ONE_GRAPH}"
        )
    if has_ids and (only_numbers or passes_messages):
        warnings.warn(
            "The records look like row numbers. ε covers only what the loader yields: data that the model or the loss "
            "looks up by those numbers counts as public. Have the data set return the data itself.",
            stacklevel=5,
        )
    return has_ids and (only_numbers or passes_messages)


def _fields(record: Any) -> list[Any]:
    if isinstance(record, list | tuple | dict):
        return [one for part in (record.values() if isinstance(record, dict) else record) for one in _fields(part)]
    return [record]


def _whole_number(value: Any) -> int | None:
    number = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
    return number if type(number) is int else None


def _holds_adjacency(module: nn.Module, nodes: int) -> bool:
    held = [*module.buffers(), *(one for layer in module.modules() for one in vars(layer).values())]
    matrices = [one for one in held if isinstance(one, Tensor) and one.ndim == 2]
    return any(map(nested.is_graph, held)) or any(
        len(one) == one.shape[1] >= nodes or (len(one) == 2 and one.dtype == torch.int64 and one.shape[1] > 2)
        for one in matrices
    )


def agree(sampler: Sampler, entry: Entry, plan: Plan, trainable: list[Tensor]) -> tuple[str, Plan]:
    """Refuse ranks that were set up differently. Returns the first rank's entry id and plan."""
    users = sampler.users and hash(tuple(hash(tuple(records.tolist())) for records in sampler.users))
    settings = (entry.sampling, entry.clipping, entry.denoiser, entry.noise, entry.basis, sampler.batches_per_epoch)
    sampler.ranks.require_same({
        "the data set (give every rank all of it, split and ordered with one seed; the engine shards it)":
            (_fingerprint(sampler), users),
        "the batch size or the privacy settings": (*settings, plan.steps, plan.target),
        "the trainable parameters": [(tuple(one.shape), str(one.dtype), sharding.is_sharded(one)) for one in trainable],
    })  # fmt: skip
    first = sampler.ranks.gather((entry.id, plan))[0]
    return first[0], first[1] if plan.steps else plan  # calibration can differ in its last digits between machines


def _fingerprint(sampler: Sampler) -> str:
    """Equal on two ranks whose loaders cover the same records in the same order, going by some of their contents."""
    loader = sampler.loader
    orders = [sampler.records, *origins(loader.dataset, sampler.records).values()]
    with generators_kept():
        for seed in (random.seed, np.random.seed, torch.manual_seed):  # so that random augmentations agree
            seed(0)
        some = [loader.collate_fn(read_records(loader.dataset, [index])) for index in _spread(sampler)]
    return digest([*map(torch.from_numpy, orders), *nested.tensors(some)])


def _spread(sampler: Sampler) -> list[int]:
    return sampler.records[:: len(sampler.records) // _COMPARED + 1].tolist()
