"""torch's spectral norm, whose power iteration writes to buffers in every training forward pass.

The number of passes can depend on the data. So they leave the vectors alone, and the engine iterates once a step.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm


class SpectralNorms:
    """Those in `module`, as a parametrization or as the older hook."""

    def __init__(self, module: nn.Module) -> None:
        layers = list(module.modules())
        self._lists = [
            one for one in layers if type(one) is ParametrizationList and any(type(it) is _SpectralNorm for it in one)
        ]
        self._hooks = [
            (layer, hook)
            for layer in layers
            for hook in layer._forward_pre_hooks.values()
            if type(hook) is SpectralNorm
        ]
        parametrizations = [one for one in layers if type(one) is _SpectralNorm and hasattr(one, "_u")]
        self._norms: list[_SpectralNorm | SpectralNorm] = [*parametrizations, *(hook for _, hook in self._hooks)]

    def __len__(self) -> int:
        return len(self._norms)

    @contextmanager
    def held(self) -> Iterator[None]:
        counts = [norm.n_power_iterations for norm in self._norms]
        for norm in self._norms:
            norm.n_power_iterations = 0
        try:
            yield
        finally:
            for norm, count in zip(self._norms, counts, strict=True):
                norm.n_power_iterations = count

    @torch.no_grad()
    def iterate(self) -> None:
        """As a forward pass would, so not in eval mode."""
        for parametrizations in self._lists:
            parametrizations.forward()
        for layer, hook in self._hooks:
            hook.compute_weight(layer, do_power_iteration=layer.training)
