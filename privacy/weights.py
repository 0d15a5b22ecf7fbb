"""Saving and loading a model's weights, where they are sharded or quantized and `load_state_dict` alone won't do."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from privacy import checkpoint, quantized
from privacy.core import nested, sharding
from privacy.core.ranks import Ranks


def gathered(contents: Any) -> Any:
    """`contents` with each sharded tensor made whole, on the first rank's CPU. All ranks must call this together.

    So a checkpoint fits any number of ranks. The other ranks keep their shards, and have nothing to write.
    """
    is_first, done = Ranks.current().rank == 0, dict[Any, Tensor]()

    def whole(tensor: Tensor) -> Tensor:
        if not sharding.is_sharded(tensor):
            return tensor
        values = sharding.whole(tensor)
        tied = sharding.local(tensor).data_ptr(), tensor.shape  # the first rank's shard is never empty
        return done.setdefault(tied, values.cpu()) if is_first else tensor

    return nested.replace(contents, whole)


def save(path: checkpoint.File, module: nn.Module, contents: dict[str, Any], options: dict[str, Any]) -> None:
    """With a sharded `module`, every rank calls this, and it returns once the first has written the file."""
    if not sharding.has_shards(module):
        checkpoint.write(path, contents, options)
        return
    contents, ranks = gathered(contents), Ranks.current()
    try:
        if ranks.rank == 0:
            checkpoint.write(path, contents, options)
    finally:
        ranks.gather(None)


def load(module: nn.Module, state: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    with loading(module):
        module.load_state_dict(state, **options)


@contextmanager
def loading(module: nn.Module) -> Iterator[None]:
    """In here, `module.load_state_dict` takes whole tensors for sharded ones, and the scales of 4-bit weights."""
    sharding.reshard(module)
    with ExitStack() as hooks:
        for layer in module.modules():
            hooks.enter_context(layer.register_load_state_dict_pre_hook(_fit_to_layer))
        yield


def _fit_to_layer(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """`state` is torch's own copy."""
    for name, parameter in layer.named_parameters(recurse=False):
        if (key := prefix + name) in state:
            state[key] = sharding.placed_like(parameter, state[key])
            quantized.take_scales(layer, parameter, state, key)
