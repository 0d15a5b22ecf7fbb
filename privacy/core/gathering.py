"""Showing the loss a model that FSDP2 has sharded as an ordinary one, with one group's weights in memory at a time.

FSDP's own hooks need all ranks to run the same layers in the same order, and they average unclipped gradients. In a
private step, each rank draws its own number of records, and a record may take any branch. So the hooks are set aside
for the step, and weights are gathered on demand. Before each all-gather, every rank says which group it waits for, and
a rank that has finished goes on serving the others. Only weights travel. A record's whole gradient is on the rank that
drew it, and is clipped there as in one process.

A group is the parameters of one call of `fully_shard`.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from privacy.core import nested, sharding
from privacy.core.model_state import StateWrittenError
from privacy.core.ranks import OUT_OF_STEP, Ranks
from privacy.errors import PrivacyError

_FINISHED = -1
_ALIGNMENT = 16  # bytes, at which each shard starts in a group's message


class Gathered(Tensor):
    """A whole weight that takes no memory. Each operation gets a fresh copy of its values, and none may write it.

    A view or a cast of it is another of these. Autograd saves those, so the backward pass gathers them again.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    outline: Tensor  # on the meta device
    load: Callable[[], Tensor]
    label: str
    _local_tensor: Tensor  # named as in a DTensor, for `sharding.local`

    def __new__(cls, outline: Tensor, load: Callable[[], Tensor], label: str, shard: Tensor) -> "Gathered":
        layout: dict[str, Any] = {"strides": outline.stride(), "storage_offset": outline.storage_offset()}
        made = Tensor._make_wrapper_subclass(cls, outline.shape, dtype=outline.dtype, device=shard.device, **layout)
        vars(made).update(outline=outline, load=load, label=label, _local_tensor=shard)
        return made

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Gathered({self.label}, shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs
        for argument in (one for one in func._schema.arguments if one.alias_info and one.alias_info.is_write):
            for target in nested.operands([given.get(argument.name)]):
                if isinstance(target, cls):
                    raise StateWrittenError(target.label)
        if len(nested.operands(given.values())) == 1 and isinstance(args[0], cls):
            if func.__name__.startswith("new_"):  # which reads the type and the device alone
                return func(args[0]._local_tensor.new_empty(0, dtype=args[0].dtype), *args[1:], **kwargs)
            is_cast = func is torch.ops.aten._to_copy.default and kwargs.get("device") in (None, args[0].device)
            if is_cast or (func.is_view and not torch.is_inference_mode_enabled()):
                options = {name: value for name, value in kwargs.items() if name != "device"}
                return args[0]._derived(lambda tensor: func(tensor, *args[1:], **options))
        args, kwargs = nested.replace((args, kwargs), loaded)
        return func(*args, **kwargs)

    def _derived(self, change: Callable[[Tensor], Any]) -> Any:
        outlines, load, rest = change(self.outline), self.load, (self.label, self._local_tensor)
        if isinstance(outlines, Tensor):
            return Gathered(outlines, lambda: change(load()), *rest)
        return [Gathered(one, partial(lambda at: change(load())[at], at), *rest) for at, one in enumerate(outlines)]


def loaded(tensor: Tensor) -> Tensor:
    return tensor.load() if isinstance(tensor, Gathered) else tensor


class Shards:
    """Inside this context, `module` has a `Gathered` in place of each sharded parameter. With none, it does nothing.

    All ranks must enter it together, make the same calls of `stand_in`, and call `serve` before any other collective.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self._ranks, self._undo = module, Ranks.current(), ExitStack()
        self._groups: list[list[Tensor]] = []  # the sharded tensors that are gathered together
        self._places: dict[Tensor, tuple[int, str]] = {}  # each sharded parameter's group and name
        self._stand_ins: dict[Tensor, Tensor] = {}
        self.parameters: dict[Tensor, Tensor] = {}  # the sharded parameter behind each stand-in in the module
        self._held: tuple[int, dict[Tensor, Tensor]] = (_FINISHED, {})
        self._is_open = False

    def __enter__(self) -> Self:
        if sharding.has_shards(self._module):
            sharding.reshard(self._module)
            self._groups.append([])
            self._replace_in(self._module, "", 0)
            self._is_open = bool(self._places)
        return self

    def __exit__(self, *_: Any) -> None:
        self._is_open, self._held, self._groups, self._stand_ins = False, (_FINISHED, {}), [], {}
        self._undo.close()

    def stand_in(self, parameter: Tensor, values: Tensor | None = None) -> Tensor:
        """What the loss sees of `parameter`, or of other `values` for it, which are sharded as it is."""
        values = parameter if values is None else values
        if parameter not in self._places:
            return values
        if values not in self._stand_ins:
            group, label = self._places[parameter]
            self._groups[group].append(values)
            outline = torch.empty(values.shape, dtype=values.dtype, device="meta")
            load = partial(self._load, group, values)
            self._stand_ins[values] = Gathered(outline, load, label, sharding.local(values).detach())
        return self._stand_ins[values]

    def serve(self) -> None:
        """This rank needs no more weights. Returns when no other does."""
        was_open, self._is_open, self._held = self._is_open, False, (_FINISHED, {})
        while was_open and self._exchange(_FINISHED) != _FINISHED:
            pass

    def _replace_in(self, layer: nn.Module, prefix: str, group: int) -> None:
        if sharding.is_fsdp_unit(layer):
            group, self._groups = len(self._groups), [*self._groups, []]
            for kind in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = getattr(layer, kind)
                others = ((key, one) for key, one in hooks.items() if not _is_fsdps(one))
                self._swap(vars(layer), kind, OrderedDict(others))
            for name, method in [*vars(layer).items()]:
                if _is_registered(method):
                    self._swap(vars(layer), name, method.__wrapped__)
        for name, parameter in [*layer._parameters.items()]:
            if parameter is not None and sharding.is_sharded(parameter):
                if parameter not in self._places:  # it may be tied to another
                    self._places[parameter] = group, prefix + name
                    stand_in = nn.Parameter(self.stand_in(parameter), parameter.requires_grad)
                    self._stand_ins[parameter], self.parameters[stand_in] = stand_in, parameter
                self._swap(layer._parameters, name, self._stand_ins[parameter])
        for name, child in layer.named_children():
            self._replace_in(child, f"{prefix}{name}.", group)

    def _swap(self, holder: dict[str, Any], name: str, value: Any) -> None:
        self._undo.callback(holder.__setitem__, name, holder[name])
        holder[name] = value

    def _load(self, group: int, values: Tensor) -> Tensor:
        if not self._is_open:
            raise PrivacyError(f"A sharded weight of shape {tuple(values.shape)} was kept, and read after its step.")
        while self._held[0] != group:
            self._held = _FINISHED, {}
            self._exchange(group)
        rows = self._held[1][values].clone(memory_format=torch.contiguous_format)
        return rows.view(values.dtype).view(-1, *values.shape[1:])[: len(values)]

    def _exchange(self, wanted: int) -> int:
        """One round. The first rank that waits is served, with any that wait for the same group, which is returned.
        A rank that waits for another is picked up as that one's turn comes round, so the ranks fall into step."""
        with torch._C.DisableTorchFunction():  # the guard refuses any collective that it sees
            device = next(iter(self._places)).device
            own = torch.tensor([wanted, sum(map(len, self._groups))], device=device)
            requests, counts = self._ranks.stacked(own).T.tolist()
            if len(set(counts)) > 1:
                self._is_open = False
                raise PrivacyError(OUT_OF_STEP)
            group = next((one for one in requests if one != _FINISHED), _FINISHED)
            if group != _FINISHED:
                rows = self._gather(self._groups[group], device)
                self._held = (group, rows) if group == wanted else self._held
        return group

    def _gather(self, tensors: list[Tensor], device: torch.device) -> dict[Tensor, Tensor]:
        """The bytes of each tensor, with a row from each rank."""
        sizes = [sharding.rows_per_rank(one) * one.shape[1:].numel() * one.element_size() for one in tensors]
        padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
        message = torch.zeros(sum(padded), dtype=torch.uint8, device=device)
        for tensor, piece in zip(tensors, message.split(padded), strict=True):
            own = sharding.local(tensor).detach().flatten()
            piece.view(own.dtype)[: len(own)] = own
        pieces = self._ranks.stacked(message).split(padded, 1)
        return {tensor: piece[:, :size] for tensor, piece, size in zip(tensors, pieces, sizes, strict=True)}


def _is_fsdps(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


def _is_registered(method: Any) -> bool:
    """Whether `register_fsdp_forward_method` made it. It calls the hooks itself, under the original's `__module__`."""
    origin = getattr(method, "__globals__", {}).get("__name__", "") if isinstance(method, MethodType) else ""
    return origin.startswith("torch.distributed.fsdp")
