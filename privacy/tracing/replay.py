"""Running a forward pass again under the conditions of the first."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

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
