"""How FSDP2's `fully_shard` lays a parameter out: as a `DTensor`, of which each of n ranks holds ⌈rows / n⌉ rows."""

import sys
from typing import Any

from torch import Tensor, distributed, nn


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # which is slow to import, and loaded if there is any
    return module is not None and isinstance(tensor, module.DTensor)


def is_fsdp_unit(layer: nn.Module) -> bool:
    """Whether `fully_shard` was called on it."""
    module = sys.modules.get("torch.distributed.fsdp")
    return module is not None and isinstance(layer, module.FSDPModule)


def has_shards(module: nn.Module) -> bool:
    return "torch.distributed.fsdp" in sys.modules and any(map(is_fsdp_unit, module.modules()))


def local(tensor: Tensor) -> Tensor:
    """The part of `tensor` that is in this process's memory."""
    return getattr(tensor, "_local_tensor", tensor)


def whole(tensor: Any) -> Tensor:
    """All ranks must ask for a sharded one together."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def rows_per_rank(tensor: Tensor) -> int:
    return -(-len(tensor) // distributed.get_world_size())


def sharded_like(parameter: Any, own: Tensor) -> Tensor:
    """The tensor, laid out as `parameter` is, of which this rank holds `own`."""
    layout = parameter.device_mesh, parameter.placements
    from_local = sys.modules["torch.distributed.tensor"].DTensor.from_local
    return from_local(own, *layout, run_check=False, shape=parameter.shape, stride=parameter.stride())


def placed_like(parameter: Tensor, values: Any) -> Any:
    """This rank's shard of `values`, if they are whole and stand for a sharded parameter's. Otherwise `values`."""
    if not is_sharded(parameter) or is_sharded(values) or getattr(values, "shape", None) != parameter.shape:
        return values
    own = values[distributed.get_rank() * rows_per_rank(parameter) :][: rows_per_rank(parameter)]
    return sharded_like(parameter, own.to(parameter.device, copy=True))


def reshard(module: Any) -> None:
    """A forward pass with no backward pass, as in evaluation, leaves whole copies in place of some parameters."""
    for layer in module.modules() if has_shards(module) else ():
        if is_fsdp_unit(layer):
            layer.reshard()


def layout_problem(layer: nn.Module) -> str | None:
    """Any other layout would have two ranks hold one value, and each would add noise of its own to it."""
    parameters: list[Any] = [*layer.parameters(recurse=False)]
    for parameter in filter(is_sharded, parameters):
        mesh, placement = parameter.device_mesh, parameter.placements[0]
        is_over_all = mesh.ndim == 1 and mesh.mesh.tolist() == [*range(distributed.get_world_size())]
        if not is_over_all or type(placement).__name__ != "Shard" or placement.dim != 0:
            return (
                "isn't sharded by rows over all ranks, as with hybrid sharding or tensor parallelism. Use fully_shard "
                "with its default mesh and placement."
            )
        if local(parameter).device.type not in (mesh.device_type, "meta"):
            return "keeps its shards on another device than it computes on. Leave out fully_shard's offload_policy."
    return None
