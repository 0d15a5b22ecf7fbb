"""The defenses that release a trained classifier: none, DP-SGD and DiSK. All share one loop."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from privacy import DiSK, PrivacyEngine, PrivacyError
from privacy.accounting.ledger import Sampling
from privacy.errors import require_count
from privarena.data.records import apply_model
from privarena.errors import UsageError
from privarena.parts import Outcome, Task

_WEIGHTS = "model.safetensors"


@dataclass(frozen=True, kw_only=True)
class Training:
    """Ordinary training, with no defense. `optimizer` is called with the model's parameters."""

    makes: ClassVar[str] = "model"
    epochs: int
    batch_size: int
    optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer]

    def check(self, task: Task) -> None:
        require_count("epochs", self.epochs)
        Sampling("shuffle", len(task.data.train), self.batch_size)
        model = task.new_model()
        if not callable(self.optimizer):
            raise UsageError("Choose an optimizer by its class, as in defense.optimizer._target_=torch.optim.SGD.")
        self.optimizer(model.parameters())
        sample = task.data.test.take(range(2))
        if (shape := list(sample.logits(model, task.device).shape)) != [2, task.data.classes]:
            raise ValueError(f"the model gave shape {shape} for 2 records of {task.data.classes} classes.")

    def release(self, task: Task, folder: Path) -> Outcome:
        model = task.new_model()
        loader = task.data.train.loader(self.batch_size, shuffle=True)
        self._fit(model, self.optimizer(model.parameters()), loader, task, task.title)
        return Outcome(None, _finish(model, task, folder))

    def load(self, task: Task, folder: Path) -> nn.Module:
        load_model(model := task.new_model(), folder / _WEIGHTS)
        return model.eval()

    def _fit(self, model: nn.Module, optimizer: torch.optim.Optimizer, loader: Any, task: Task, title: str) -> None:
        def backward(batch: Any) -> None:
            optimizer.zero_grad()
            _loss(model, batch, task.device).backward()

        model.train()
        batches = (batch for _ in range(self.epochs) for batch in loader)
        for batch in track(batches, escape(f"{title:<32}"), self.epochs * len(loader), console=Console(stderr=True)):
            optimizer.step(partial(backward, batch))  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True, repr=False)
class PrivateTraining(Training):
    """DP-SGD over `optimizer`, with DiSK where `kappa` is below 1."""

    epsilon: float
    delta: float
    max_grad_norm: float
    clipping: str = "flat"
    kappa: float = 1.0
    gamma: float | None = None
    secure_mode: bool = False
    insecure_noise_seed: int | None = None

    def check(self, task: Task) -> None:
        super().check(task)
        self._prepare(task)

    def release(self, task: Task, folder: Path) -> Outcome:
        engine, model, optimizer, loader, slow = self._prepare(task)
        self._fit(model, optimizer, loader, task, f"{task.title} ε={self.epsilon:g}")
        report = engine.report(self.delta)
        if report.epsilon is None:
            raise PrivacyError(str(report).splitlines()[0])
        utility = _finish(model, task, folder)
        for name in ("privacy.html", "privacy.json"):
            report.save(folder / name)
        statement = report.to_dict()
        privacy = {
            "epsilon": engine.get_epsilon(self.delta),
            "delta": self.delta,
            "noise_multiplier": optimizer.noise_multiplier,
            "sample_rate": loader.sample_rate,
            "steps": self.epochs * len(loader),
            "slow_layers": slow,
        }
        return Outcome(privacy | {key: statement[key] for key in ("accountant", "risk", "warnings")}, utility)

    def _prepare(self, task: Task) -> tuple[PrivacyEngine, nn.Module, Any, Any, list[str]]:
        engine, model = PrivacyEngine(secure_mode=self.secure_mode), task.new_model()
        loader = task.data.train.loader(self.batch_size)
        findings = engine.validate(model, loader, partial(_loss, device=task.device))
        if problems := [finding.message for finding in findings if finding.kind == "problem"]:
            raise UsageError("\n".join(problems))
        denoiser = DiSK(self.kappa, self.gamma)
        model, optimizer, loader = engine.make_private_with_epsilon(
            module=model,
            optimizer=self.optimizer(model.parameters()),
            data_loader=loader,
            target_epsilon=self.epsilon,
            target_delta=self.delta,
            epochs=self.epochs,
            max_grad_norm=self.max_grad_norm,
            clipping=self.clipping,
            denoiser=denoiser if denoiser.kappa < 1 else None,
            insecure_noise_seed=self.insecure_noise_seed,
        )
        return engine, model, optimizer, loader, [finding.message for finding in findings if finding.kind == "slow"]


def _loss(model: nn.Module, batch: Any, device: torch.device) -> Tensor:
    return F.cross_entropy(*apply_model(model, batch, device))


def _finish(model: nn.Module, task: Task, folder: Path) -> dict[str, float]:
    """Save the weights, and return their utility."""
    if not task.data.test.logits(model, task.device).isfinite().all():
        raise UsageError("Training diverged: the model's outputs aren't finite. Lower lr.")
    save_model(model, str(folder / _WEIGHTS))
    parts = {"accuracy": task.data.test, "validation_accuracy": task.data.held_out}
    return {
        name: float((records.logits(model, task.device).argmax(1) == records.labels).double().mean())
        for name, records in parts.items()
        if len(records)
    }
