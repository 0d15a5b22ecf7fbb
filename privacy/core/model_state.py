"""What a model holds. All of it is released, and only the optimizer's step may change it."""

import functools
import itertools
import sys
from collections import Counter, deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from privacy.core import sharding
from privacy.core.devices import NO_MPS, Readback
from privacy.core.nested import PLAIN
from privacy.errors import PrivacyError

RUNNING_STATS = "keeps running statistics of the data, which carry no noise."
MAX_NORM = "has max_norm, which rewrites the rows that the data looks up, with no noise. Remove it."
BATCH_NORM_REMEDY = (
    "Replace it with GroupNorm after a convolution and LayerNorm after a linear layer. If its statistics come from "
    "public data, call privacy.freeze_batch_norm(model)."
)
_COPIED = 1 << 16  # values, up to which a tensor is copied rather than summed
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by width; any other is read as int64
_CONTAINERS = (dict, list, set, deque)
_MOST_ITEMS = 10_000  # in a container that is put back


class StateWrittenError(PrivacyError):
    """A parameter or buffer was written. Unless it was `undone`, the model may now hold private data."""

    def __init__(self, names: str, *, undone: bool = True) -> None:
        self.undone = undone
        after = "" if undone else " It may now hold private information: build the model afresh."
        super().__init__(
            f"The forward pass or the loss changed {names}, which stays in the model and gets no noise. Freeze "
            f"it, or update it between steps from public values only.{after}"
        )


def layer_problem(layer: nn.Module) -> str | None:
    """Why this layer can't be in an unchanged loop, going by what it holds."""
    if sharding.is_fsdp_unit(layer):
        return "is sharded by FSDP, which would average unclipped gradients in this loop. Train it with private_steps."
    return _problem_in_any_loop(layer)


def _problem_in_any_loop(layer: nn.Module) -> str | None:
    if isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats:
        return f"{RUNNING_STATS} {BATCH_NORM_REMEDY}"
    if isinstance(layer, _InstanceNorm) and layer.training and layer.track_running_stats:
        return f"{RUNNING_STATS} Set track_running_stats=False."
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
        return MAX_NORM
    if isinstance(layer, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return (
            "would share unclipped gradients between devices. Pass the module inside it: under torchrun, the engine "
            "itself keeps the ranks in step."
        )
    if any(kind.__name__ == "FullyShardedDataParallel" for kind in type(layer).__mro__):
        return "is sharded by the first FSDP, which flattens its weights. Use fully_shard, and private_steps."
    if isinstance(layer, torch.jit.ScriptModule):
        return "is compiled to TorchScript, which hides its operations from clipping. Pass the uncompiled module."
    if vars(layer).get("cached") is True and hasattr(layer, "propagate"):
        return "has cached=True, so it would reuse the first batch's edges for every other. Set cached=False."
    if not (layer._parameters or layer._buffers):
        return None
    if any(one is not None and one.is_mps for one in layer._parameters.values()):
        return NO_MPS
    if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
        return "has no weights yet. Give its input size, or run it once on made-up input before building the optimizer."
    if any(one is not None and one.is_meta for one in (*layer._parameters.values(), *layer._buffers.values())):
        if getattr(vars(layer).get("_hf_hook"), "offload", False):
            return (
                "is offloaded, so its weights exist only during its forward pass, and a write to them would go unseen. "
                "Load it with no 'disk' or spare 'cpu' in device_map, or call accelerate.hooks.remove_hook_from_module("
                "model, recurse=True). A 4-bit base or fully_shard saves memory instead."
            )
        return "has weights on the meta device, which hold no values. Load them, and keep them out of any offloading."
    return sharding.layout_problem(layer)


def layer_problems(module: nn.Module, problem: Any = _problem_in_any_loop) -> Iterator[str]:
    for name, layer in module.named_modules():
        if cause := problem(layer):
            yield f"{f'Layer {name!r}' if name else 'The model'} ({type(layer).__name__}) {cause}"


class Values:
    """The values of a module's parameters and buffers as of now: a copy of each small one, and a sum of each other.

    This sees a write by any route, as through `.data`, NumPy or compiled code.
    """

    def __init__(self, module: nn.Module, *, buffers_only: bool = False) -> None:
        self.again = functools.partial(Values, module, buffers_only=buffers_only)
        self.tensors = dict([*module.named_buffers(), *([] if buffers_only else module.named_parameters())])
        self._places: dict[str, tuple[Any, ...]] = {}  # the tensor's identity and type, and where its witness is
        alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        lengths = Counter[tuple[torch.device, torch.dtype]]()
        for name, tensor in self.tensors.items():
            witness = _witness(tensor)
            alike.setdefault(kind := (witness.device, witness.dtype), []).append(witness)
            self._places[name] = id(tensor), tensor.dtype, witness.numel(), kind, lengths[kind]
            lengths[kind] += witness.numel()
        self._witnesses = {kind: torch.cat(parts) for kind, parts in alike.items()}

    def differ_from(self, other: "Values") -> Tensor | bool:
        """This reads nothing back from a device."""
        if self._places != other._places:
            return True
        found = [(own != other._witnesses[kind]).any() for kind, own in self._witnesses.items()]
        if any(one for one in found if one.is_cpu):
            return True
        found = [one for one in found if not one.is_cpu]
        return functools.reduce(lambda first, one: first | one.to(first.device), found) if found else False

    def require_unchanged(self, readback: Readback | None = None) -> None:
        """With a `readback`, the error may wait for that."""
        now = self.again()
        if readback:
            readback.when(self.differ_from(now), functools.partial(self._refuse, now))
        elif self.differ_from(now):
            self._refuse(now)

    def _refuse(self, now: "Values") -> None:
        if changed := self._changed(now):
            undone = [self._undo(name) for name in changed]
            raise StateWrittenError(", ".join(changed), undone=all(undone) and not self._changed(self.again()))

    def _changed(self, now: "Values") -> list[str]:
        def is_same(name: str) -> bool:
            is_alike = name in self._places and self._places[name][:4] == now._places.get(name, ())[:4]
            return is_alike and self._witness_of(name).equal(now._witness_of(name))

        return [name for name in self.tensors | now.tensors if not is_same(name)]

    def _witness_of(self, name: str) -> Tensor:
        _, _, length, kind, start = self._places[name]
        return self._witnesses[kind][start : start + length]

    def _undo(self, name: str) -> bool:
        if name not in self.tensors:
            return False
        tensor, before = sharding.local(self.tensors[name]), self._witness_of(name)
        if tensor.layout != torch.strided or tensor.numel() > _COPIED or before.nbytes != tensor.nbytes:
            return False
        tensor.detach().copy_(before.clone().view(tensor.dtype).view(tensor.shape))
        return True


def _witness(tensor: Tensor) -> Tensor:
    """Its bits as integers, which are equal even where the values are NaN."""
    tensor = sharding.local(tensor)
    values = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_sparse_coo().coalesce().values()
    values = values.contiguous().as_strided((values.numel(),), (1,))
    if len(values) <= _COPIED:
        return values.view(_INTEGERS.get(values.element_size(), torch.int64))
    if (raw := values.view(torch.uint8)).storage_offset() % 8:
        raw = raw.clone()
    whole = len(raw) // 4096 * 4096  # in rows, so that moving values about changes it too
    sums = raw[:whole].view(torch.int64).view(-1, 512).sum(1)
    return sums if whole == len(raw) else torch.cat([sums, raw[whole:]])


class Attributes:
    """All that some modules hold now, through lists, dicts, sets and objects of the user's own classes. `restore` puts
    that back, so a hidden state or a cache that one record leaves behind never meets the next."""

    def __init__(self, *modules: nn.Module) -> None:
        self.tensors: list[tuple[str, Tensor]] = []  # each with a name for messages
        self._empty: list[Any] = []
        self._filled: list[tuple[Any, list[Any]]] = []
        waiting: list[tuple[Any, Any]] = [("", one) for one in modules]
        seen: set[int] = set()
        while waiting:
            name, value = waiting.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                self.tensors.append((str(name), value))
            elif isinstance(value, (*_CONTAINERS, tuple)) and len(value) <= _MOST_ITEMS:
                self._filled += [] if isinstance(value, tuple) else [(value, _items(value))]
                for key, one in value.items() if isinstance(value, dict) else zip(itertools.repeat(name), value):
                    if isinstance(one, _CONTAINERS) and not one:  # a module has a dozen of these, for hooks
                        self._empty.append(one)
                    elif type(one) not in PLAIN:
                        waiting.append((key, one))
            elif hasattr(value, "__dict__") and (isinstance(value, nn.Module) or _is_users_own(value.__class__)):
                waiting.append((name, vars(value)))

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, items in self._filled:
            if [*map(id, _items(container))] != [*map(id, items)]:
                container.clear()
                if isinstance(container, dict):
                    container.update(dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True)))
                else:
                    (container.update if isinstance(container, set) else container.extend)(items)


@functools.cache
def _is_users_own(kind: Any) -> bool:
    """A library's objects, such as a logger or a trainer, may change for reasons of their own."""
    source = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_library = kind.__module__.partition(".")[0] in (*sys.stdlib_module_names, "privacy") or "-packages" in source
    return kind is SimpleNamespace or not (is_library or issubclass(kind, type))


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]
