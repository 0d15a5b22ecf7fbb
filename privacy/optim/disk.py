"""DiSK: a simplified Kalman filter on private gradients."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from privacy.core import sharding
from privacy.core.per_record import Point
from privacy.errors import PrivacyError, require_positive

_MOST_MOMENTUM = 0.9  # that the look-ahead follows: the last step says little of what is further off


@dataclass(frozen=True)
class DiSK:
    """The denoiser of Zhang et al., ICLR 2025 (arXiv 2410.03883).

    With d = x_t − x_{t−1} and c = (1 − κ)/(κγ), each example's gradient is c·∇f(x_t + γd) + (1 − c)·∇f(x_t). That is
    clipped, summed and noised as in DP-SGD, giving ĝ, and the base optimizer steps on g_t = (1 − κ)·g_{t−1} + κ·ĝ.
    Mixing comes before the clip and filtering after the noise, so ε is that of DP-SGD for every κ and γ.

    Args:
        kappa: the gain κ, in (0, 1]. 1 is plain DP-SGD.
        gamma: the look-ahead γ. The default, (1 − κ)/κ, makes c = 1: one gradient, and no change to the loop. Any
            other value takes two, so the loop must call `optimizer.step(closure)`.
        keep_step_length: the form for a loop that is already tuned. Under Adam, the paper's filter shrinks the second
            moment and so lengthens every step, and on top of any momentum it adds lag. Here the optimizer's own
            momentum β is the filter, and the gradient is taken γ = (1 − κ)·β/(1 − β) steps ahead: a share 1 − κ of the
            way that the momentum is about to go. Plain SGD gets the paper's rule, which keeps its step length.
    """

    kappa: float = 0.7
    gamma: float | None = None
    keep_step_length: bool = False

    def __post_init__(self) -> None:
        if require_positive("kappa", self.kappa) > 1:
            raise PrivacyError(f"kappa must lie in (0, 1]; got {self.kappa!r}.")
        if self.gamma is not None:
            require_positive("gamma", self.gamma)
        if not isinstance(self.keep_step_length, bool):
            raise PrivacyError(f"keep_step_length must be True or False; got {self.keep_step_length!r}.")
        if self.keep_step_length and self.gamma is not None:
            raise PrivacyError("keep_step_length sets the look-ahead from the optimizer's momentum. Leave gamma out.")

    def __repr__(self) -> str:
        last = "keep_step_length=True" if self.keep_step_length else f"gamma={self.gamma!r}"
        return f"DiSK(kappa={self.kappa!r}, {last})"


class Filter:
    """DiSK's state: g and x_{t−1} for each parameter. Both are functions of released updates, so neither is secret.

    One buffer serves in turn as the step's noisy sum, as x_{t−1}, and as the look-ahead point.
    """

    def __init__(self, settings: DiSK, optimizer: Optimizer | None = None) -> None:
        self.settings, self._kappa = settings, float(settings.kappa)
        self._gamma = (1 - self._kappa) / self._kappa if settings.gamma is None else float(settings.gamma)
        self.mix = 1.0 if settings.gamma is None else (1 - self._kappa) / (self._kappa * self._gamma)  # c
        if settings.keep_step_length and optimizer is not None:
            momentum = min(map(_momentum, optimizer.param_groups))
            if momentum or not isinstance(optimizer, torch.optim.SGD):
                self._gamma, self._kappa = (1 - self._kappa) * max(momentum / (1 - momentum), 1.0), 1.0
        self._estimates: dict[Tensor, Tensor] = {}
        self._previous: dict[Tensor, Tensor] = {}
        self._points: dict[Tensor, tuple[Tensor, int]] = {}  # with the parameter's version when it was computed

    @property
    def has_moved(self) -> bool:
        return bool(self._previous or self._points)

    @property
    def takes_two_points(self) -> bool:
        return abs(self.mix - 1) > 1e-12

    def points(self, parameters: list[Tensor]) -> list[Point]:
        """Where the coming step takes each gradient."""
        ahead = {parameter: self.look_ahead(parameter) for parameter in parameters}
        if not (self.takes_two_points and self.has_moved):
            return [Point(ahead)]
        return [Point(ahead, self.mix), Point({parameter: parameter for parameter in parameters}, 1 - self.mix)]

    @torch.no_grad()
    def look_ahead(self, parameter: Tensor) -> Tensor:
        """x + γd. The parameter itself is left alone."""
        if (old := self._previous.pop(parameter, None)) is not None:
            old = old.to(parameter.device)
            self._points[parameter] = (old.lerp_(parameter.to(old.dtype), 1 + self._gamma), parameter._version)
        if (point := self._point(parameter)) is None:
            return parameter
        return point.to(parameter.dtype) if parameter.is_contiguous() else torch.empty_like(parameter).copy_(point)

    def _point(self, parameter: Tensor) -> Tensor | None:
        """The look-ahead point, unless the weights were replaced since it was computed."""
        point, version = self._points.get(parameter, (None, -1))
        return point if version == parameter._version else None

    def forget_points(self) -> None:
        """The step's forward passes are over, so their memory can go before that of the noisy sums is taken."""
        self._previous, self._points = {}, {}

    def update(self, parameter: Tensor, noisy: Tensor) -> Tensor:
        """Fold in ĝ and return g, which the caller must not change. Takes over `noisy`'s memory."""
        estimate = self._estimates.get(parameter)
        estimate = noisy.clone() if estimate is None else estimate.to(noisy).lerp_(noisy, self._kappa)
        self._estimates[parameter], self._previous[parameter] = estimate, noisy.copy_(parameter)
        return estimate

    def moved(self, parameters: list[Tensor]) -> None:
        """The base optimizer steps on `parameters`, which have just been through `update`. The others stand still."""
        self._previous, self._points = {parameter: self._previous[parameter] for parameter in parameters}, {}

    @torch.no_grad()
    def state(self, parameter: Tensor) -> dict[str, Tensor]:
        if parameter not in self._estimates:
            return {}
        state = {"estimate": self._estimates[parameter].clone()}
        if parameter in self._previous:
            state["previous"] = self._previous[parameter].clone()
        elif (point := self._point(parameter)) is not None:
            state["previous"] = parameter - (point - parameter) / self._gamma
        return state

    def load(self, states: dict[Tensor, dict[str, Tensor]]) -> None:
        self._points = {}
        self._estimates, self._previous = (
            {
                key: sharding.placed_like(key, state[part]).to(key.device, copy=True)
                for key, state in states.items()
                if part in state
            }
            for part in ("estimate", "previous")
        )


def _momentum(group: dict[str, Any]) -> float:
    return min(float(group["betas"][0] if "betas" in group else group.get("momentum") or 0), _MOST_MOMENTUM)
