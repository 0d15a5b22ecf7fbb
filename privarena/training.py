"""The defenses that release a trained classifier: none, DP-SGD and DiSK. All share one loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset

from privacy import DiSK, LedgerFile, PrivacyEngine
from privacy.accounting import accountant
from privacy.accounting.ledger import Basis, Sampling
from privacy.accounting.ledger_store import Store
from privacy.errors import require_choice, require_count, require_positive
from privacy.files import read_json, require_space
from privarena.data.records import apply_model
from privarena.errors import UsageError
from privarena.guarantees import Guaranteed, proved
from privarena.parts import LANGUAGE_MODEL, Objective, Outcome, Samples, Sharing, Task

_WEIGHTS = "model.safetensors"


@dataclass(frozen=True, kw_only=True)
class Training:
    """Ordinary training, with no defense. `optimizer` is called with the model's parameters.

    With `average`, the release is a moving average of the weights over about that last share of the steps.
    """

    makes: ClassVar[tuple[str, ...]] = ("model", "gradient", "samples", LANGUAGE_MODEL)
    epochs: int
    batch_size: int
    optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer]
    average: float = 0.0

    def check(self, task: Task) -> None:
        if require_positive("defense.average", self.average, or_zero=True) > 0.5:
            raise UsageError(f"defense.average is a share of the steps, 0.5 at most; got {self.average}.")
        require_count("epochs", self.epochs)
        Sampling("shuffle", len(task.data.train), self.batch_size)
        model = task.new_model()
        if not callable(self.optimizer):
            raise UsageError("Choose an optimizer by its class, as in defense.optimizer._target_=torch.optim.SGD.")
        self.optimizer(model.parameters())
        _objective(task).check(model, task)

    def release(self, task: Task, folder: Path) -> Outcome:
        model = task.new_model()
        loader = task.data.train.loader(self.batch_size, shuffle=True)
        steps = self._steps(model, self._optimizer(model), loader, task)
        self._fit(model, steps, self.epochs * len(loader), task, task.title)
        return Outcome(None, _objective(task).finish(model, task, folder))

    def load(self, task: Task, folder: Path, kind: str) -> nn.Module | Sharing | Samples:
        if kind == "samples":  # with no defense, the records themselves are shared
            return Samples(task.data.train, lambda records: records)
        model = _objective(task).load(task, folder)
        return (
            model.eval() if kind != "gradient" else Sharing(model, self._sharing(folder), self._own_loop(task, folder))
        )

    def _optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return self.optimizer(model.parameters())

    def _sharing(self, folder: Path) -> Callable[..., tuple[Any, ...]] | None:
        return None

    def _own_loop(self, task: Task, folder: Path) -> Callable[..., Any] | None:
        return None

    def _steps(self, model: nn.Module, optimizer: torch.optim.Optimizer, loader: Any, task: Task) -> Iterator[Any]:
        def backward(batch: Any) -> None:
            optimizer.zero_grad()
            _objective(task).loss(model, batch, task.device).backward()

        for batch in (batch for _ in range(self.epochs) for batch in loader):
            yield optimizer.step(partial(backward, batch))  # type: ignore[arg-type]

    def _fit(self, model: nn.Module, steps: Iterable[Any], total: int, task: Task, title: str) -> None:
        model.train()
        torch.manual_seed(task.seed)  # for shuffling and dropout; private steps draw nothing from it
        averaged = moving_average(model, self.average) if self.average else None
        for _ in track(steps, escape(f"{title:<32}"), total, console=Console(stderr=True)):
            if averaged:
                averaged.update_parameters(model)
        if averaged:
            model.load_state_dict(averaged.module.state_dict())


@dataclass(frozen=True)
class _Run:
    engine: PrivacyEngine
    model: nn.Module
    optimizer: Any
    steps: Iterable[Any]
    slow: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True, repr=False)
class PrivateTraining(Guaranteed, Training):
    """DP-SGD over `optimizer`, with DiSK where `kappa` is below 1. A `noise_multiplier` replaces `epsilon`.

    `basis` "construction" trains through `private_steps`, and "testing" traces a loop over whole batches. "auto" traces
    only graphs, for which that is many times as fast.
    """

    max_grad_norm: float
    noise_multiplier: float | None = None
    clipping: str = "flat"
    kappa: float = 1.0
    gamma: float | None = None
    bands: int = 1
    basis: str = "auto"

    @property
    def makes(self) -> tuple[str, ...]:  # type: ignore[override]
        """Banded noise is cancelled across steps, so one step's gradient says nothing of what it hides."""
        return ("model", *["gradient"] * (self.bands == 1), LANGUAGE_MODEL)

    def check(self, task: Task) -> None:
        super().check(task)
        require_choice("defense.basis", self.basis, ["auto", *(basis.value for basis in Basis)])
        if task.source and task.source.unprotected:
            raise UsageError(task.source.unprotected)
        self._prepare(task, None)
        self.check_ledger()

    def release(self, task: Task, folder: Path) -> Outcome:
        run = self._prepare(task, self.file())
        model, batches = run.model, math.ceil(len(task.data.train) / self.batch_size)
        require_space(folder, 2 * sum(one.nbytes for one in model.state_dict().values()))  # kept, and published
        level = f"ε={self.epsilon:g}" if self.noise_multiplier is None else f"σ={self.noise_multiplier:g}"
        self._fit(model, run.steps, self.epochs * batches, task, f"{task.title} {level}")
        if run.optimizer.noise_multiplier < accountant.LEAST_NOISE:
            return Outcome(None, _objective(task).finish(model, task, folder))
        report = run.engine.report(self.delta, alone=True)
        privacy, utility = proved(report), _objective(task).finish(model, task, folder)
        for name in ("privacy.html", "privacy.json"):
            report.save(folder / name)
        slow = [*run.slow, *filter(None, [getattr(run.steps, "why_slow", None)])]
        plan = {"sample_rate": self.batch_size / len(task.data.train), "steps": self.epochs * batches}
        return Outcome(privacy | plan | {"slow_layers": slow}, utility)

    def _sharing(self, folder: Path) -> Callable[..., tuple[Any, ...]]:
        return partial(PrivacyEngine(secure_mode=self.secure_mode).make_private, **self._for_audits(folder))

    def _own_loop(self, task: Task, folder: Path) -> Callable[..., Any] | None:
        engine = PrivacyEngine(secure_mode=self.secure_mode)
        return None if self._traces(task) else partial(engine.private_steps, **self._for_audits(folder))

    def _for_audits(self, folder: Path) -> dict[str, Any]:
        """The settings that trained the release, for an engine of their own: an audit's steps see no private data."""
        if (noise := self.noise_multiplier) is None:
            noise = read_json(folder / "privacy.json")["ledger"]["entries"][0]["segments"][0]["noise_multiplier"]
        return self._options("audit") | {"noise_multiplier": noise}

    def _traces(self, task: Task) -> bool:
        has_graphs = not isinstance(task.data.train.features, Tensor)
        return self.basis == Basis.TESTING or (self.basis == "auto" and has_graphs)

    def _options(self, purpose: str) -> dict[str, Any]:
        denoiser, seed = DiSK(self.kappa, self.gamma), self.noise_seed(purpose)
        shared = {"max_grad_norm": self.max_grad_norm, "clipping": self.clipping, "insecure_noise_seed": seed}
        return shared | {"denoiser": denoiser if denoiser.kappa < 1 else None}

    def _prepare(self, task: Task, file: LedgerFile | None) -> _Run:
        engine, model, records = (
            PrivacyEngine(secure_mode=self.secure_mode, ledger=file),
            task.new_model(),
            task.data.train,
        )
        loader = records.loader(self.batch_size)
        if self._traces(task):
            return self._traced(engine, model, loader, task, file)
        if isinstance(records.features, Tensor):  # which the engine reads fastest
            loader = DataLoader(TensorDataset(records.features, records.labels), self.batch_size)
        level: dict[str, Any] = {"noise_multiplier": self.noise_multiplier}
        if self.noise_multiplier is None:
            level = {"target_epsilon": self.epsilon, "target_delta": self.delta}
        steps = engine.private_steps(
            module=model,
            data_loader=loader,
            loss=partial(_objective(task).loss, device=task.device),
            optimizer=self._optimizer(model),
            epochs=self.epochs,
            bands=self.bands,
            progress=False,
            **level,
            **self._options(task.release),
        )
        return _Run(engine, model, steps.optimizer, steps)

    def _traced(
        self, engine: PrivacyEngine, model: nn.Module, loader: Any, task: Task, file: LedgerFile | None
    ) -> _Run:
        findings = engine.validate(model, loader, partial(_objective(task).loss, device=task.device))
        if problems := [finding.message for finding in findings if finding.kind == "problem"]:
            raise UsageError("\n".join(problems))
        make: Callable[..., tuple[Any, ...]]
        if self.noise_multiplier is not None:
            make = partial(engine.make_private, noise_multiplier=self.noise_multiplier)
            if file is not None:  # the engine isn't told the length, and would stop halfway
                scheme = "banded" if self.bands > 1 else "poisson"
                sampling = Sampling(scheme, len(task.data.train), self.batch_size, self.bands)
                planned = sampling.event(self.noise_multiplier, math.ceil(self.epochs * len(loader) / self.bands))
                with (store := Store(file.path)).editing() as contents:
                    if not store.fits(contents, "", [planned]):
                        raise store.refusal(contents, "This run")
        else:
            target: Any = {"target_epsilon": self.epsilon, "target_delta": self.delta, "epochs": self.epochs}
            make = partial(engine.make_private_with_epsilon, **target)
        model, optimizer, loader = make(
            module=model,
            optimizer=self._optimizer(model),
            data_loader=loader,
            bands=self.bands,
            **self._options(task.release),
        )
        slow = [finding.message for finding in findings if finding.kind == "slow"]
        return _Run(engine, model, optimizer, self._steps(model, optimizer, loader, task), slow)


def moving_average(model: nn.Module, share: float) -> AveragedModel:
    """Its centre of mass lags `share` of the steps so far behind the weights. It is post-processing, and free."""
    gain = 1 / share - 1
    return AveragedModel(model, avg_fn=lambda mean, new, count: mean.lerp(new, gain / (int(count) + gain)))


def loss(model: nn.Module, batch: Any, device: torch.device) -> Tensor:
    return F.cross_entropy(*apply_model(model, batch, device))


def finish(model: nn.Module, task: Task, folder: Path) -> dict[str, Any]:
    """Save the weights, and return their utility."""
    test, held_out = task.data.test, task.data.held_out
    if not (logits := test.logits(model, task.device)).isfinite().all():
        raise UsageError("Training diverged: the model's outputs aren't finite. Lower lr.")
    save_model(model, str(folder / _WEIGHTS))
    right = (logits.argmax(1) == test.labels).double()
    utility: dict[str, Any] = {"accuracy": float(right.mean())}
    utility["majority_accuracy"] = int(test.labels.bincount().max()) / len(test)
    if len(held_out):
        guesses = held_out.logits(model, task.device).argmax(1)
        utility["validation_accuracy"] = float((guesses == held_out.labels).double().mean())
    for kind, values in (("class", test.labels), ("group", test.groups)):
        if values is not None:
            names = (task.source.names.get(kind) if task.source else None) or range(int(values.max()) + 1)
            utility[f"accuracy_by_{kind}"] = {
                str(names[one]): float(right[values == one].mean()) for one in values.unique().tolist()
            }
    return utility


class _Classification:
    loss, finish = staticmethod(loss), staticmethod(finish)

    def check(self, model: nn.Module, task: Task) -> None:
        sample = task.data.test.take(range(2))
        try:
            shape = list(sample.logits(model, task.device).shape)
        except RuntimeError as error:
            raise ValueError(f"the model fails on records of shape {list(sample.shape)}: {error}") from error
        if shape != [2, task.data.classes]:
            raise ValueError(f"the model gave shape {shape} for 2 records of {task.data.classes} classes.")

    def load(self, task: Task, folder: Path) -> nn.Module:
        load_model(model := task.new_model(), folder / _WEIGHTS)
        return model


def _objective(task: Task) -> Objective:
    return task.objective or _Classification()
