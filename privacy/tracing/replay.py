"""Running a forward pass again under the conditions of the first."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.overrides import TorchFunctionMode

from privacy.core.per_record import Loss
from privacy.core.randomness import RandomState, generators_kept


class Conditions:
    """The random state and autocast setting at the start of a forward pass."""

    def __init__(self, device: str) -> None:
        self.random, self._device = RandomState(), device
        self.autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    def autocast_again(self) -> torch.autocast:
        return torch.autocast(self._device, self.autocast, enabled=self.autocast is not None)

    @contextmanager
    def again(self, *, autocast: bool = True) -> Iterator[None]:
        """Gradients are on, so the same operations run, but nothing is kept for a backward pass."""
        with ExitStack() as stack:
            stack.enter_context(generators_kept())
            self.random.restore()
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)))
            stack.enter_context(self.autocast_again() if autocast else torch.autocast(self._device, enabled=False))
            yield


@contextmanager
def modes_kept(module: nn.Module) -> Iterator[None]:
    """Leave each layer in training or eval mode, as it was."""
    modes = {layer: layer.training for layer in module.modules()}
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def turn_dropout_off(module: nn.Module) -> None:
    for layer in module.modules():  # attention and recurrent layers apply their own
        owns_dropout = any("dropout" in name for name in vars(layer)) or hasattr(layer, "attn_dropout")
        layer.training = layer.training and not (isinstance(layer, _DropoutNd) or owns_dropout)


@contextmanager
def without_dropout(module: nn.Module, loss: Loss) -> Iterator[Loss]:
    """Only layers with no children leave training mode, as the others' may also switch on what couples examples."""

    def steady(module: nn.Module, batch: Any) -> Tensor:
        with _NoDropout():
            return loss(module, batch)

    with modes_kept(module):
        for layer in module.modules():
            is_leaf = next(layer.children(), None) is None or isinstance(layer, nn.MultiheadAttention)
            layer.training = layer.training and (layer is module or not is_leaf)
        yield steady


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d):
            return args[0]
        if func is F.scaled_dot_product_attention and len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        return func(*args, **(kwargs | {"dropout_p": 0.0} if "dropout_p" in kwargs else kwargs))
