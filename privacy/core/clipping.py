"""How far each example's gradient is scaled down."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from privacy.core.devices import Readback
from privacy.core.factors import Factor
from privacy.core.gradients import Gradients
from privacy.errors import PrivacyError, require_choice, require_positive

_STABILITY = 0.01  # γ of automatic clipping (Bu et al. 2023, arXiv 2206.07136)


class ClippingMode(StrEnum):
    FLAT = "flat"
    PER_LAYER = "per_layer"
    AUTOMATIC = "automatic"


@dataclass(frozen=True)
class Clipping:
    """`shares` holds each parameter's part of the bound for per-layer clipping; None splits it evenly."""

    mode: ClippingMode
    shares: dict[Tensor, float] | None = None

    @classmethod
    def parse(
        cls, mode: str, max_grad_norm: float | Sequence[float], parameters: list[Tensor]
    ) -> tuple["Clipping", float]:
        """The rule, and the bound on the norm of one example's whole gradient."""
        require_choice("clipping", mode, [one.value for one in ClippingMode])
        if not isinstance(max_grad_norm, list | tuple):
            return cls(ClippingMode(mode)), require_positive("max_grad_norm", max_grad_norm)
        if mode != ClippingMode.PER_LAYER:
            raise PrivacyError(f"max_grad_norm is a list, which needs clipping='per_layer', not {mode!r}.")
        if len(max_grad_norm) != len(parameters):
            raise PrivacyError(
                f"max_grad_norm lists {len(max_grad_norm)} bounds, but the optimizer has {len(parameters)} trainable "
                "parameters. Give one bound for each, in the optimizer's order, or a single number."
            )
        bounds = [require_positive("Each max_grad_norm", bound) for bound in max_grad_norm]
        total = math.hypot(*bounds)
        shares = {parameter: bound / total for parameter, bound in zip(parameters, bounds, strict=True)}
        return cls(ClippingMode.PER_LAYER, shares), total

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

    def add(self, parameter: Tensor, factor: Factor) -> None:
        self.parameters.setdefault(parameter, Gradients()).add(factor)

    def squared_norms(self) -> dict[Tensor, Tensor]:
        return {parameter: held.squared_norms() for parameter, held in self.parameters.items()}


class ClippedSum:
    """Σ_i clip(gradient_i), a parameter at a time.

    Adding, removing or zeroing one example moves the sum over all of `trainable` by at most `bound` in L2 norm. An
    example with a NaN or an infinity anywhere in its gradient, or whose norm overflows, contributes zero.
    """

    def __init__(
        self,
        batch: BatchGradients,
        clipping: Clipping,
        bound: float,
        trainable: list[Tensor],
        readback: Readback | None = None,
    ) -> None:
        self._held = {
            parameter: batch.parameters[parameter] for parameter in trainable if parameter in batch.parameters
        }
        batch.parameters.clear()
        self.norms = torch.empty(0, dtype=torch.float64)  # on the host. Not private, and nor is `clipped`.
        self.clipped = self.norms.bool()
        if not self._held:
            return
        device, readback = trainable[0].device, readback or Readback()
        gain = batch.gain.to(device, torch.float64) if isinstance(batch.gain, Tensor) else batch.gain
        is_per_layer = clipping.mode == ClippingMode.PER_LAYER
        shares = tuple(clipping.share(parameter, len(trainable)) for parameter in self._held if is_per_layer)

        def measure(squared: list[Tensor]) -> Tensor:
            squares = torch.stack([part.to(device) for part in squared]) * gain**2
            norms = squares.sum(0, keepdim=True).sqrt()
            if is_per_layer:
                scales = (bound * _column(shares, device) / squares.sqrt()).clamp(max=1)
            elif clipping.mode == ClippingMode.AUTOMATIC:
                scales = bound / (norms + _STABILITY)
            else:
                scales = (bound / norms).clamp(max=1)
            self.norms, clipped = readback.read(torch.cat([norms[0], (scales < 1).any(0)])).view(2, -1)
            self.clipped, self._clean = clipped.bool(), bool(self.norms.isfinite().all())
            return scales * gain if self._clean else (scales * gain).where(norms.isfinite(), 0)

        with full_precision(device):
            self._scales = measure(quick := [held.quick_squared_norms() for held in self._held.values()])
            if not self._clean:
                self._scales = measure([*map(Gradients.completed, self._held.values(), quick)])
        self._rows = {parameter: row * is_per_layer for row, parameter in enumerate(self._held)}
        self._weighted: dict[tuple[Any, ...], Sequence[Tensor]] = {}

    def add_to(self, parameter: Tensor, out: Tensor, weight: float) -> None:
        """Add `weight` times this parameter's part of the sum to `out`, and let go of its factors."""
        if (held := self._held.pop(parameter, None)) is not None:
            if (kind := (weight, out.dtype, out.device)) not in self._weighted:
                self._weighted[kind] = (weight * self._scales).to(out).unbind()
            with full_precision(out.device):
                held.add_to(out, self._weighted[kind][self._rows[parameter]], self._clean)


@functools.lru_cache(maxsize=8)
def _column(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device=device)[:, None]


class ClippedTotal:
    """One step's sum of clipped gradients, over its physical batches. It has no noise, and must not leave the engine.

    The latest physical batch stays in factors until `fold`, so a step that has only one needs no buffer here.
    """

    def __init__(self, clipping: Clipping, readback: Readback | None = None) -> None:
        self._clipping, self._readback = clipping, readback
        self.bound = 0.0  # the largest that was used: how far one unit can move the sum
        self.norms: list[tuple[Tensor, Tensor]] = []  # with which were clipped; not private
        self.sums: dict[Tensor, Tensor] = {}
        self._latest: tuple[ClippedSum, list[Tensor]] | None = None

    def add(self, gradients: BatchGradients, bound: float, trainable: list[Tensor]) -> None:
        self.fold()
        clipped = ClippedSum(gradients, self._clipping, bound, trainable, self._readback)
        self._latest, self.bound = (clipped, trainable), max(self.bound, bound)
        self.norms.append((clipped.norms, clipped.clipped))

    def absorb(self, other: "ClippedTotal") -> None:
        """Add all of `other`, which is spent."""
        other.fold()
        self.bound, self.norms = max(self.bound, other.bound), self.norms + other.norms
        for parameter, values in other.sums.items():
            self.sums[parameter] = values.add_(self.sums[parameter]) if parameter in self.sums else values

    def fold(self) -> None:
        if self._latest is not None:
            (clipped, trainable), self._latest = self._latest, None
            for parameter in trainable:
                if parameter not in self.sums:
                    self.sums[parameter] = buffer(parameter).zero_()
                clipped.add_to(parameter, self.sums[parameter], 1.0)

    def add_to(self, parameter: Tensor, out: Tensor, weight: float) -> None:
        """Add `weight` times this parameter's part to `out`, once."""
        if self._latest is not None:
            self._latest[0].add_to(parameter, out, weight)
        if parameter in self.sums:
            out.add_(self.sums.pop(parameter), alpha=weight)


def buffer(parameter: Tensor) -> Tensor:
    """New memory for a sum of a parameter's gradients, in float32 or better. Old memory might be a factor's."""
    return torch.empty(
        parameter.shape, dtype=torch.promote_types(parameter.dtype, torch.float32), device=parameter.device
    )


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast and no TF32: with their 10 bits or fewer, what is summed wouldn't be what was measured."""
    backends: Any = torch.backends
    flags = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
    before, legacy = [flag.fp32_precision for flag in flags], "highest"
    with suppress(RuntimeError):  # torch has an older switch too, and refuses to read it where the two disagree
        legacy = torch.get_float32_matmul_precision()
    try:
        if legacy != "highest":
            torch.set_float32_matmul_precision("highest")
        for flag in flags:
            flag.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if legacy != "highest":
            torch.set_float32_matmul_precision(legacy)
        for flag, precision in zip(flags, before, strict=True):
            flag.fp32_precision = precision
