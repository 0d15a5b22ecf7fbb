"""How far each example's gradient is scaled down."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from privacy.clipping.gradients import Gradients
from privacy.errors import PrivacyError, require_choice, require_positive

_STABILITY = 0.01  # γ of automatic clipping (Bu et al. 2023, arXiv 2206.07136)


@dataclass(frozen=True)
class Clipping:
    """`shares` holds each parameter's part of the bound for per-layer clipping; None splits it evenly."""

    mode: str
    shares: dict[Tensor, float] | None = None

    @classmethod
    def parse(
        cls, mode: str, max_grad_norm: float | Sequence[float], parameters: list[Tensor]
    ) -> tuple["Clipping", float]:
        """The rule, and the bound on the norm of one example's whole gradient."""
        require_choice("clipping", mode, ["flat", "per_layer", "automatic"])
        if not isinstance(max_grad_norm, list | tuple):
            return cls(mode), require_positive("max_grad_norm", max_grad_norm)
        if mode != "per_layer":
            raise PrivacyError(f"max_grad_norm is a list, which needs clipping='per_layer', not {mode!r}.")
        if len(max_grad_norm) != len(parameters):
            raise PrivacyError(
                f"max_grad_norm lists {len(max_grad_norm)} bounds, but the optimizer has {len(parameters)} trainable "
                "parameters. Give one bound for each, in the optimizer's order, or a single number."
            )
        bounds = [require_positive("Each max_grad_norm", bound) for bound in max_grad_norm]
        total = math.hypot(*bounds)
        return cls(mode, {parameter: bound / total for parameter, bound in zip(parameters, bounds, strict=True)}), total

    def share(self, parameter: Tensor, layers: int) -> float:
        if self.shares is None:
            return layers**-0.5
        if parameter not in self.shares:
            raise PrivacyError(
                "A parameter became trainable after make_private, and the max_grad_norm list has no bound for it. "
                "Give max_grad_norm as a single number, which is shared among the parameters in training."
            )
        return self.shares[parameter]


@dataclass
class BatchGradients:
    """A batch's per-example gradients. Each is its `gain` times what is held, which undoes a mean loss."""

    gain: float | Tensor
    parameters: dict[Tensor, Gradients] = field(default_factory=dict)

    def squared_norms(self) -> dict[Tensor, Tensor]:
        return {parameter: held.squared_norms() for parameter, held in self.parameters.items()}


class ClippedSum:
    """Σ_i clip(gradient_i), a parameter at a time.

    Adding, removing or zeroing one example moves the sum over all of `trainable` by at most `bound` in L2 norm. An
    example with a NaN or an infinity anywhere in its gradient, or whose norm overflows, contributes zero.
    """

    def __init__(self, batch: BatchGradients, clipping: Clipping, bound: float, trainable: list[Tensor]) -> None:
        self._held = {
            parameter: batch.parameters[parameter] for parameter in trainable if parameter in batch.parameters
        }
        self.norms = torch.empty(0, dtype=torch.float64)  # not private, and nor is which examples were `clipped`
        self.clipped = self.norms.bool()
        if not self._held:
            return
        squared = [held.squared_norms() for held in self._held.values()]
        gain = torch.as_tensor(batch.gain, dtype=torch.float64, device=squared[0].device)
        squares = torch.stack([part.to(gain.device) for part in squared]) * gain**2
        norms = squares.sum(0, keepdim=True).sqrt()
        usable = norms.isfinite()
        if clipping.mode == "automatic":
            scales = bound / (norms + _STABILITY)
        elif clipping.mode == "flat":
            scales = (bound / norms).clamp(max=1)
        else:
            shares = squares.new_tensor([clipping.share(parameter, len(trainable)) for parameter in self._held])
            scales = (bound * shares[:, None] / squares.sqrt()).clamp(max=1)
        self.norms, self.clipped = norms[0], (scales < 1).any(0)
        scales = (scales * gain).where(usable, 0).expand(len(self._held), -1)
        self._scales = dict(zip(self._held, scales, strict=True))
        self._clean = bool(usable.all())

    def add_to(self, parameter: Tensor, out: Tensor, weight: float) -> None:
        """Add `weight` times this parameter's part of the sum to `out`, and let go of its factors."""
        if (held := self._held.pop(parameter, None)) is not None:
            held.add_to(out, weight * self._scales[parameter].to(out.device), self._clean)
