"""From a step's noisy gradient to new weights. All of this is post-processing, and costs no privacy."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from privacy.core import sharding
from privacy.core.mechanism import Means
from privacy.optim.adaptive_clipping import AdaptiveBound
from privacy.optim.automatic import AutomaticAdam
from privacy.optim.disk import Filter
from privacy.optim.state import parameters_of


@torch.no_grad()
def set_gradients(
    optimizer: Optimizer, means: Means, denoiser: Filter | None, bound: float, adaptive: AdaptiveBound | None
) -> None:
    """Afterwards, each `.grad` in `optimizer` is a noisy mean, filtered if there is a `denoiser`, or is None.

    An `AutomaticAdam` gets it in units of the step's `bound`, so that its noise keeps one size while the bound adapts.
    """
    for parameter in parameters_of(optimizer):
        parameter.grad = None
    if denoiser:
        denoiser.forget_points()
    for parameter, noisy in means:
        if adaptive and adaptive.is_searching:
            noisy.zero_()
        elif isinstance(optimizer, AutomaticAdam):
            noisy.div_(bound)
        if denoiser:  # copy-on-write, so that whatever changes .grad leaves the filter alone
            filtered = denoiser.update(parameter, noisy)
            noisy = filtered.clone() if sharding.is_sharded(filtered) else torch._lazy_clone(filtered)
        parameter.grad = noisy.to(parameter.dtype)


def trainable(optimizer: Optimizer) -> list[Tensor]:
    """As of now: layers can be unfrozen, and groups added."""
    return [*dict.fromkeys(parameter for parameter in parameters_of(optimizer) if parameter.requires_grad)]
