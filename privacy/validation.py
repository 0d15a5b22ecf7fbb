"""`engine.validate`: each example's unclipped gradient, alone and beside different neighbours."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader

from privacy.clipping import nested
from privacy.clipping.checks import layer_problems
from privacy.clipping.factors import precise
from privacy.clipping.recorder import Recorder, Recording, recorder_of
from privacy.clipping.replay import RandomState
from privacy.errors import PrivacyError
from privacy.sampling.draws import Draws, Place
from privacy.sampling.loader import PrivateLoader
from privacy.sampling.records import read_loader

_EXAMPLES = 12
_COUPLED = (
    "The loss couples examples: an example's gradient beside others differs from its gradient alone. Look for a mean "
    "over the batch's tokens, nodes or weights, padding that counts, a sum declared as a mean (or the reverse), "
    "mixup, or terms that compare examples. The loss must be the {} of one term for each example."
)
_RANDOM = (
    "The loss is random even in eval mode, so examples can't be compared alone and together. If it is mixup or "
    "in-batch sampling, it couples examples; otherwise validate it with the randomness turned off."
)


@dataclass(frozen=True)
class Finding:
    """`kind` is "problem" for what voids the guarantee, and "slow" for what is exact but off the fast path."""

    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@dataclass
class Validation:
    findings: list[Finding] = field(default_factory=list)
    losses: dict[str, bool] = field(default_factory=dict)  # form of a loss -> whether it keeps examples apart

    def note(self, kind: str, message: object) -> None:
        if (finding := Finding(kind, str(message))) not in self.findings:
            self.findings.append(finding)


def validate(
    module: nn.Module, loader: DataLoader[Any], loss: Callable[..., Tensor], batch_dim: int, reduction: str
) -> Validation:
    result = Validation()
    for problem in layer_problems(module):
        result.note("problem", problem)
    loader = loader.original if isinstance(loader, PrivateLoader) else loader
    try:
        indices = read_loader(loader)[0]
    except PrivacyError as error:
        result.note("problem", error)
        if not hasattr(getattr(loader, "dataset", None), "__len__"):
            return result
        indices = np.arange(len(loader.dataset))  # type: ignore[arg-type]
    with _borrowed(module, batch_dim, reduction) as recorder:
        chosen = np.random.default_rng(0).permutation(indices)[:_EXAMPLES]
        trial = _Trial(recorder, [loader.dataset[int(index)] for index in chosen], loader.collate_fn, loss)
        for layer in module.modules():  # already reported; set aside, so that the rest can be checked
            layer.training = layer.training and not isinstance(layer, _BatchNorm)
        if trial.records and not any(layer_problems(module)):
            _try(trial, result)
    return result


def _try(trial: "_Trial", result: Validation) -> None:
    recorder, everyone = trial.recorder, list(range(len(trial.records)))
    try:
        recording = trial.record(everyone)
        for parameter, name in recorder.trainable().items():
            if parameter in recording.slow:
                result.note(
                    "slow", f"{name} is used in a way that has no rule, so its per-example gradients are formed."
                )
        for name in recorder.planner.irregular:
            result.note("slow", f"The rows at {name} follow no fixed pattern, so every step probes for their owners.")
        if trial.is_random(everyone):
            recorder.module.eval()
        if trial.is_random(everyone):
            result.note("problem", _RANDOM)
            return
        groups = [group for group in (everyone, everyone[::3], everyone[1::2], everyone[-2:]) if len(group) > 1]
        sound = all(trial.agrees(group) for group in groups)
    except PrivacyError as error:
        result.note("problem", error)
        return
    result.losses = dict.fromkeys(recording.loss_forms, sound)
    if not sound:
        result.note("problem", _COUPLED.format(recorder.reduction))


@dataclass
class _Trial:
    recorder: Recorder
    records: list[Any]
    collate: Callable[[list[Any]], Any]
    loss: Callable[..., Tensor]

    def record(self, members: list[int]) -> Recording:
        """The engine's per-example gradients for a batch of these records."""
        self.recorder.clear()
        batch = self.collate([self.records[member] for member in members])
        draw = self.recorder.draws.issue(batch, len(members), Place(0, 0))
        try:
            self._loss(batch).backward()
        finally:
            draw.spent = True
        if self.recorder.refusal or self.recorder.recording is None:
            raise PrivacyError(self.recorder.refusal or "The loss doesn't come from the model's forward pass.")
        return self.recorder.recording

    def is_random(self, members: list[int]) -> bool:
        with torch.no_grad():
            values = torch.stack([self._loss(self.collate([self.records[i] for i in members])) for _ in range(3)])
        return not values.allclose(values[:1], rtol=1e-6, atol=0, equal_nan=True)

    def agrees(self, members: list[int]) -> bool:
        """Compare with ordinary autograd on each example alone: every norm, and a random sum of the gradients."""
        batch = self.record(members).gradients
        parameters = list(batch.parameters)
        squares = sum(held.squared_norms().cpu() for held in batch.parameters.values())
        found = batch.gain * torch.as_tensor(squares).sqrt()
        usable = found.isfinite()
        weights = (0.5 + torch.rand(len(members), dtype=torch.float64)).where(usable, 0)
        gaps = [precise(torch.zeros(one.shape, dtype=one.dtype, device=one.device)) for one in parameters]
        for parameter, gap in zip(parameters, gaps, strict=True):
            batch.parameters[parameter].add_to(gap, (batch.gain * weights).to(gap.device), bool(usable.all()))
        expected = torch.zeros_like(found)
        for position, member in enumerate(members):
            alone = torch.autograd.grad(self._loss(self.collate([self.records[member]])), parameters, allow_unused=True)
            pairs = [(gap, part.to_dense()) for gap, part in zip(gaps, alone, strict=True) if part is not None]
            expected[position] = _norm([part for _, part in pairs])
            if usable[position]:
                for gap, part in pairs:
                    gap.sub_(part, alpha=float(weights[position]))
        if not usable.equal(expected.isfinite()):
            return False
        tolerance = 1e-3 if all(parameter.element_size() >= 4 for parameter in parameters) else 5e-2
        size = float(expected[usable].norm()) + 1e-30
        close = (found - expected).abs() <= tolerance * (expected + 0.01 * size)
        return bool(close[usable].all()) and _norm(gaps) <= tolerance * size

    def _loss(self, batch: Any) -> Tensor:
        module = self.recorder.module
        device = next(module.parameters()).device
        batch = nested.replace(batch, lambda tensor: tensor.to(device))
        if isinstance(self.loss, nn.Module) or getattr(self.loss, "__module__", "") == "torch.nn.functional":
            if nested.is_graph(batch):
                return self.loss(module(batch.x, batch.edge_index, batch.batch), batch.y)
            if not isinstance(batch, list | tuple):
                raise TypeError("A criterion needs batches of (inputs, target). Pass a function loss(model, batch).")
            return self.loss(module(*batch[:-1]), batch[-1])
        required = [one for one in inspect.signature(self.loss).parameters.values() if one.default is one.empty]
        return self.loss(batch) if len(required) == 1 else self.loss(module, batch)


def _norm(parts: list[Tensor]) -> float:
    return float(sum(float(torch.linalg.vector_norm(part, dtype=torch.float64)) ** 2 for part in parts) ** 0.5)


@contextmanager
def _borrowed(module: nn.Module, batch_dim: int, reduction: str) -> Iterator[Recorder]:
    """Record `module` for a while, then leave it, its gradients and the global generators as they were."""
    owner, random = recorder_of(module), RandomState()
    modes = {layer: layer.training for layer in module.modules()}
    ready = [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]
    gradients = {parameter: parameter.grad for parameter in ready}
    buffers = {buffer: buffer.clone() for buffer in module.buffers() if not nn.parameter.is_lazy(buffer)}
    recorder = Recorder(module, lambda: list(ready), Draws(), batch_dim, reduction)
    recorder.attach()
    try:
        with torch.enable_grad():
            yield recorder
    finally:
        recorder.detach()
        if owner:
            owner.attach()
        random.restore()
        for layer, training in modes.items():
            layer.training = training
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for buffer, values in buffers.items():
            buffer.data = values
