"""Defenses that alter each batch's gradient and add no noise. They carry no guarantee."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from privacy.errors import require_count, require_positive, require_probability
from privarena.defenses.training import Training
from privarena.errors import UsageError
from privarena.tasks.classification import ModelTask


@dataclass(frozen=True, kw_only=True)
class _Altering(Training):
    makes: ClassVar[tuple[str, ...]] = ("model", "gradient")

    def alter(self, gradients: list[Tensor]) -> None:
        raise NotImplementedError

    def _optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return self._altering(super()._optimizer(model))

    def _sharing(self, folder: Path) -> Callable[..., tuple[Any, ...]]:
        return lambda module, optimizer, data_loader: (module, self._altering(optimizer), data_loader)

    def _altering(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        def before_step(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
            (closure,) = (*args[1:], *kwargs.values())

            def altered() -> Any:
                value = closure()
                self.alter([p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None])
                return value

            return (optimizer, altered), {}

        optimizer.register_step_pre_hook(before_step)
        return optimizer


@dataclass(frozen=True, kw_only=True)
class Clip(_Altering):
    """Scales the whole gradient down to `max_grad_norm`."""

    max_grad_norm: float

    def check(self, task: ModelTask) -> None:
        super().check(task)
        require_positive("max_grad_norm", self.max_grad_norm)

    def alter(self, gradients: list[Tensor]) -> None:
        scale = (self.max_grad_norm / nn.utils.get_total_norm(gradients)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(scale)

    def _altering(self, optimizer: Any) -> torch.optim.Optimizer:
        optimizer.max_grad_norm = self.max_grad_norm  # an audit sizes its canaries by it
        return super()._altering(optimizer)


@dataclass(frozen=True, kw_only=True)
class Prune(_Altering):
    """Zeroes the smallest `share` of each tensor's entries."""

    share: float

    def check(self, task: ModelTask) -> None:
        super().check(task)
        require_probability("defense.share", self.share)

    def alter(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            if count := int(self.share * gradient.numel()):
                gradient.mul_(gradient.abs() >= gradient.abs().flatten().kthvalue(count + 1).values)


@dataclass(frozen=True, kw_only=True)
class Quantize(_Altering):
    """Rounds each tensor to signed integers of `bits` bits, scaled to its largest entry."""

    bits: int

    def check(self, task: ModelTask) -> None:
        super().check(task)
        if require_count("defense.bits", self.bits, least=2) > 24:
            raise UsageError(f"defense.bits can be 24 at most, which is all that float32 holds; got {self.bits}.")

    def alter(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            if gradient.any():
                step = gradient.abs().max() / (2 ** (self.bits - 1) - 1)
                gradient.div_(step).round_().mul_(step)
