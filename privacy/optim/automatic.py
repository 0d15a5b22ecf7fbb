"""An optimizer whose settings follow from the plan and the initial weights, so that nothing is tuned on private data.

Where noise dominates Adam's second moment, each weight takes a random walk, and accuracy depends on that walk's length
far more than on ε, the batch size or the number of steps. So the rates are set to give it a length that suits the
layer. The constants were chosen on the design tasks of scripts/tuning_benchmark.py.
"""

import math

import torch
from torch import Tensor, nn

from privacy.core.sharding import whole
from privacy.optim import band_design

_WALK = 0.2  # its length, for a fresh weight matrix of the usual scale
_USUAL_SCALE = 0.05  # the root mean square of such a matrix
_SCALE_POWER = 0.8  # the walk grows by this power of a fresh layer's scale
_BANDS_POWER = 0.7  # bands shorten the walk by some factor, and the rate rises by this power of it
_PRETRAINED, _PRETRAINED_WIDTH = 0.25, 128  # the factor on a pretrained layer's walk, which falls beyond that width
_MOMENTUM = 0.8
_AVERAGED = 0.1  # the share of the steps by which the average lags
_LEAST_SIDE, _MOST_SIDE = 32, 256  # of the corner of a matrix that is tested for having been trained
_UNEVEN = 2.5


class AutomaticAdam(torch.optim.Adam):
    """Adam with a rate for each layer, which keeps a moving average of the weights."""

    def __init__(self, module: nn.Module, steps: int, bands: int) -> None:
        rate = _WALK / math.sqrt(steps) * band_design.shortening(bands, steps) ** _BANDS_POWER
        layers = _layers(module)
        factors = zip(layers, _factors(module, layers), strict=True)
        groups = [{"params": layer, "lr": float(f"{rate * factor:.3g}")} for layer, factor in factors]
        super().__init__(groups, rate, betas=(_MOMENTUM, 0.999))
        self.is_last_step = False
        self.register_step_post_hook(lambda *_: self._update_average())

    @torch.no_grad()
    def load_average(self) -> None:
        """Put the averaged weights into the model. The last step does this; call it if you stop early."""
        for parameter, state in self.state.items():
            parameter.copy_(state.get("average", parameter))

    @torch.no_grad()
    def _update_average(self) -> None:
        gain = 1 / _AVERAGED - 1
        for parameter, state in self.state.items():
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            average = state["average"].to(dtype) if "average" in state else parameter.to(dtype, copy=True)
            state["average"] = average.lerp_(parameter.to(dtype), gain / (int(state["step"]) - 1 + gain))
        if self.is_last_step:
            self.load_average()

    @property
    def description(self) -> str:
        least, most = (pick(group["lr"] for group in self.param_groups) for pick in (min, max))
        rates = f"a rate of {least:g}" if least == most else f"rates of {least:g} to {most:g}"
        return f"Adam with β₁ = {_MOMENTUM}, {rates}, and weight averaging"


def _layers(module: nn.Module) -> list[list[Tensor]]:
    """Each trainable matrix, with the vectors that follow it in its module. The values play no part, so a stored state
    fits whichever weights are loaded."""
    layers: list[list[Tensor]] = []
    last_owner = None
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            owner = name.rpartition(".")[0]
            if owner != last_owner or parameter.ndim > 1:
                layers.append([])
            layers[-1].append(parameter)
            last_owner = owner
    return layers


@torch.no_grad()
def _factors(module: nn.Module, layers: list[list[Tensor]]) -> list[float]:
    """On each layer's rate. In a pretrained model, a new head and adapters still count as fresh, and so does a
    matrix that is too small to test, unless it is larger than any usual initialisation."""
    weights = [layer[0] for layer in layers]
    trained = [_is_trained(whole(weight)) for weight in weights]
    widths = [min(len(one), one.shape[1:].numel()) for one, found in zip(weights, trained, strict=True) if found]
    is_pretrained = len(widths) > trained.count(False)

    linear = {one.weight for one in module.modules() if isinstance(one, nn.Linear)}

    def factor(weight: Tensor, is_trained: bool | None) -> float:
        scale = float(whole(weight).float().square().mean().sqrt()) if weight.ndim > 1 else 0.0
        most = 1.2 * math.sqrt(2 / max(1, weight.shape[1])) if weight in linear else math.inf  # He's, and a margin
        if is_pretrained and (is_trained or scale > most or (is_trained is None and weight.ndim != 2)):
            return _PRETRAINED * min(1, _PRETRAINED_WIDTH / sorted(widths)[len(widths) // 2])
        return (min(scale, most) / _USUAL_SCALE) ** _SCALE_POWER if 1e-4 < scale < math.inf else 1.0

    return [factor(*one) for one in zip(weights, trained, strict=True)]


def _is_trained(weight: Tensor) -> bool | None:
    """Whether the mean squares of its rows or columns vary more than those of independent Gaussian values, whose
    relative variance is 2/n. None if it is too small to tell, or zero."""
    corner = weight.flatten(1)[:_MOST_SIDE, :_MOST_SIDE].float().square() if weight.ndim > 1 else None
    if corner is None or min(corner.shape) < _LEAST_SIDE or not corner.any():
        return None
    means = [corner.mean(dim) / corner.mean() for dim in (0, 1)]
    return any(float(one[one > 0].var()) * n / 2 > _UNEVEN for one, n in zip(means, corner.shape, strict=True))
