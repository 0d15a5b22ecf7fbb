"""`defense=dp_sgd` and `defense=disk`."""

import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from privacy import DiSK, LedgerFile, PrivacyEngine
from privacy.accounting import accountant
from privacy.accounting.ledger import Basis, Entry, Sampling
from privacy.core.randomness import Randomness
from privacy.errors import require_choice
from privacy.files import read_json, require_space
from privacy.optim import band_design
from privarena.api import LANGUAGE_MODEL, Defense, Outcome, Samples, SharedGradient
from privarena.defenses import checkpoints
from privarena.defenses.guarantees import Guaranteed, proved
from privarena.defenses.statistics import Statistics
from privarena.defenses.training import Loop, Training
from privarena.errors import UsageError
from privarena.tasks.classification import ModelTask, objective_of


@dataclass(frozen=True, kw_only=True, repr=False)
class PrivateTraining(Guaranteed, Training):
    """DP-SGD over `optimizer`, with DiSK where `kappa` is below 1. A `noise_multiplier` replaces `epsilon`.

    `basis` "auto" or "construction" trains through `private_steps`, and "testing" traces a loop over whole batches.
    With `automatic`, the engine chooses the optimizer, the bound, the bands and the averaging, and DiSK takes the form
    that keeps their step length.
    """

    makes: ClassVar[tuple[str, ...]] = ("model", "gradient", LANGUAGE_MODEL)
    _seconds_between_checkpoints: ClassVar[float] = 0  # a step that is lost stays charged
    max_grad_norm: float
    noise_multiplier: float | None = None
    clipping: str = "flat"
    kappa: float = 1.0
    gamma: float | None = None
    keep_step_length: bool | None = None
    bands: int = 1
    basis: str = "auto"
    automatic: bool | None = False

    def on(self, task: Any) -> Defense:
        """With no `batch_size`, an epoch has about 25 steps."""
        if self.batch_size is not None or not isinstance(task, ModelTask):
            return self
        return replace(self, batch_size=min(max(len(task.data.train) // 25, 64), 4096, len(task.data.train)))

    def check(self, task: ModelTask) -> None:
        super().check(task)
        require_choice("defense.basis", self.basis, ["auto", *(basis.value for basis in Basis)])
        if not isinstance(self.automatic, bool | None):
            raise UsageError(f"defense.automatic must be true, false or null; got {self.automatic!r}.")
        if self.automatic and (
            self.average or self.gamma or self.bands not in (None, 1) or self.clipping not in (None, "flat")
        ):
            raise UsageError("defense.automatic=true chooses average, gamma, bands and clipping. Leave those out.")
        if task.source and task.source.unprotected:
            raise UsageError(task.source.unprotected)
        self._loop(self._engine(None), task, {}, [])
        self.check_ledger()

    def fit(self, task: ModelTask, folder: Path) -> Outcome:
        saved, slow = checkpoints.read(task.progress), list[str]()
        engine = self._engine(None if saved.get("done") == self._length(task) else self.file())
        statistics = self._statistics(task)
        try:
            task = statistics.prepared(task, saved.get("statistics"))
        except UsageError:  # that too little was learned is a noisy answer too
            for entry in statistics.ledger.used if engine._file else ():
                engine._file._put(entry)  # type: ignore[arg-type, union-attr]
            raise
        engine._ledger.merge(statistics.ledger)  # which the target covers, and the first step takes to a ledger file
        loop = self._loop(engine, task, saved, slow)
        # For two checkpoints, each with the optimizer's and DiSK's state; the weights are later kept, and published.
        require_space(folder, 12 * sum(one.nbytes for one in loop.model.state_dict().values()))
        level = f"ε={self.epsilon:g}" if self.noise_multiplier is None else f"σ={self.noise_multiplier:g}"
        if self.automatic:
            print(f"{task.title} uses {_entries(engine)[-1].settings['Chosen settings']}.", file=sys.stderr)
        self._fit(replace(loop, statistics=statistics), task, saved, f"{task.title} {level}")
        task = statistics.calibrated(loop.model, task)
        if loop.optimizer.noise_multiplier < accountant.LEAST_NOISE:
            return Outcome(None, objective_of(task).finish(loop.model, task, folder))
        report = engine.report(self.delta, alone=True)
        privacy, utility = proved(report), objective_of(task).finish(loop.model, task, folder)
        for name in ("privacy.html", "privacy.json"):
            report.save(folder / name)
        slow += filter(None, [getattr(loop.steps, "why_slow", None)])
        plan = {
            "sample_rate": self.batch_size / len(task.data.train),
            "steps": sum(one.steps for one in _entries(engine)),
        }
        if lost := loop.done - saved.get("done", 0):
            plan["lost_steps"] = lost
        return Outcome(privacy | plan | {"slow_layers": slow}, utility)

    def load(self, task: ModelTask, folder: Path, kind: str) -> nn.Module | SharedGradient | Samples:
        if not isinstance(found := super().load(task, folder, kind), SharedGradient):
            return found
        bands: Any = self.bands or 1
        if self.noise_multiplier is None:
            bands = band_design.coefficients(_entry(folder)["sampling"].get("bands", 1), self._length(task)).tolist()
        clipping = "adaptive" if self.automatic else self.clipping
        return replace(found, across_steps={"bands": bands, "clipping": clipping})

    def _sharing(self, folder: Path) -> Callable[..., tuple[Any, ...]]:
        return partial(self._engine(None).make_private, **self._for_audits(folder))

    def _own_loop(self, task: ModelTask, folder: Path) -> Callable[..., Any] | None:
        return (
            None
            if self.basis == Basis.TESTING
            else partial(self._engine(None).private_steps, **self._for_audits(folder))
        )

    def _for_audits(self, folder: Path) -> dict[str, Any]:
        """The settings that trained the release, for an engine of their own: an audit's steps see no private data."""
        if (noise := self.noise_multiplier) is None:
            noise = _entry(folder)["segments"][0]["noise_multiplier"]
        fixed = {"max_grad_norm": 1.0} if self.automatic else {}
        one_step = {"clipping": "flat"} if self.automatic or self.clipping == "adaptive" else {}
        return self._options("audit") | fixed | one_step | {"noise_multiplier": noise}

    def _statistics(self, task: ModelTask) -> Statistics:
        """With a `noise_multiplier`, their shares are of what the training costs."""
        epsilon = self.epsilon
        if not Statistics.are_needed(task, self.class_weight):
            return Statistics(self.class_weight)
        if self.noise_multiplier is not None:
            event = Sampling("poisson", len(task.data.train), self.batch_size).event(
                self.noise_multiplier, self._length(task)
            )
            epsilon = accountant.epsilon([event], self.delta).epsilon
        randomness = Randomness(int, self.secure_mode, self.noise_seed(f"statistics {task.release}"))
        return Statistics(self.class_weight, Statistics.noise_for(epsilon, self.delta), self.delta, randomness)

    def _check_optimizer(self, model: nn.Module) -> None:
        if not self.automatic:
            super()._check_optimizer(model)

    def _engine(self, file: LedgerFile | None) -> PrivacyEngine:
        return PrivacyEngine(secure_mode=self.secure_mode, ledger=file)

    def _options(self, purpose: str) -> dict[str, Any]:
        denoiser = DiSK(
            self.kappa, self.gamma, self.automatic is True if self.keep_step_length is None else self.keep_step_length
        )
        shared = {"denoiser": denoiser if denoiser.kappa < 1 else None, "insecure_noise_seed": self.noise_seed(purpose)}
        return shared | ({} if self.automatic else {"max_grad_norm": self.max_grad_norm, "clipping": self.clipping})

    def _loop(self, engine: PrivacyEngine, task: ModelTask, saved: dict[str, Any], slow: list[str]) -> Loop:
        """What a trace finds to be slow goes into `slow`."""
        model, records, length = task.new_model(), task.data.train, self._length(task)
        loss, loader = partial(objective_of(task).loss, device=task.device), records.loader(self.batch_size)
        given: dict[str, Any] = {"module": model} | self._options(task.release)
        if not self.automatic:
            given |= {"optimizer": self._optimizer(model), "bands": self.bands}
        level: dict[str, Any] = {"noise_multiplier": self.noise_multiplier}
        if self.noise_multiplier is None:
            level = {"target_epsilon": self.epsilon, "target_delta": self.delta}
        if self.basis != Basis.TESTING:  # with the loaders that the engine reads fastest
            if records.are_graphs:
                from torch_geometric.loader import DataLoader as GraphLoader

                loader = GraphLoader([*zip(records.features, records.labels, strict=True)], self.batch_size)
            else:
                stored, expand = records.compact()
                loader = DataLoader(TensorDataset(stored, records.labels), self.batch_size)
                loss = partial(_on_expanded, loss, expand)
            if saved and not self.automatic:
                given["optimizer"].load_state_dict(saved["optimizer"])
            steps = engine.private_steps(**given, **level, data_loader=loader, loss=loss, steps=length, progress=False)
            if saved and self.automatic:
                steps.optimizer.load_state_dict(saved["optimizer"])
            return Loop(model, steps.optimizer, steps if len(steps) else (), length - len(steps))
        findings = engine.validate(model, loader, loss)
        if problems := [finding.message for finding in findings if finding.kind == "problem"]:
            raise UsageError("\n".join(problems))
        slow += [finding.message for finding in findings if finding.kind == "slow"]
        make: Any = engine.make_private_with_epsilon if self.noise_multiplier is None else engine.make_private
        has_plan = self.automatic or self.noise_multiplier is None
        _, optimizer, private = make(
            **given, **level, data_loader=loader, steps=length if has_plan else None, quiet=True
        )
        if saved:
            optimizer.load_state_dict(saved["optimizer"])
        if has_plan:
            left = private.steps_left()
        else:  # the engine isn't told the length, so a budget would stop it halfway
            if engine._file and not saved:
                planned = private.sampling.event(self.noise_multiplier, math.ceil(length / private.sampling.bands))
                engine._file._store.require_room([planned, *engine._ledger.events()])
            if saved:
                engine.get_epsilon(self.delta)  # which takes in the steps that the ledger file holds
            left = length - sum(one.steps for one in _entries(engine))
        batches = itertools.islice(itertools.chain.from_iterable(itertools.repeat(private)), left)
        return Loop(model, optimizer, self._steps(model, optimizer, batches, task), length - left)


def _entry(folder: Path) -> dict[str, Any]:
    return next(one for one in read_json(folder / "privacy.json")["ledger"]["entries"] if one["kind"] == "training")


def _entries(engine: PrivacyEngine) -> list[Entry]:
    return [one for one in engine._ledger.entries.values() if isinstance(one, Entry)]


def _on_expanded(
    loss: Callable[..., Tensor], expand: Callable[[Tensor], Tensor], model: nn.Module, batch: Any
) -> Tensor:
    return loss(model, [expand(batch[0]), batch[1]])
