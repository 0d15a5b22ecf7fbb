"""Wiring one sampler, clipper, noise source and ledger into a user's training loop."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, Unpack
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from privacy import checkpoint, validation
from privacy.accounting import accountant, planning
from privacy.accounting.audits import Audit
from privacy.accounting.bookkeeper import Bookkeeper, Plan
from privacy.accounting.events import Analysis
from privacy.accounting.ledger import Entry, Ledger
from privacy.accounting.ledger_file import LedgerFile
from privacy.accounting.observations import Observations, Observed
from privacy.accounting.report import Report
from privacy.clipping import nested
from privacy.clipping.checks import layer_problems
from privacy.clipping.clip import Clipping
from privacy.clipping.recorder import Recorder, recorder_of, require_inside
from privacy.errors import PrivacyError, require_choice, require_count, require_positive, require_probability
from privacy.optim import state
from privacy.optim.disk import DiSK, Filter
from privacy.optim.optimizer import Mechanism, PrivateOptimizer
from privacy.randomness import Randomness
from privacy.sampling.loader import PrivateLoader

_MODES = ["hooks", "functorch", "ew", "ghost"]


class Options(TypedDict, total=False):
    """The optional arguments of both `make_private` methods. `_Options` gives their defaults."""

    denoiser: DiSK | None
    clipping: str
    loss_reduction: str
    poisson_sampling: bool
    batch_first: bool
    insecure_noise_seed: int | None
    noise_generator: torch.Generator | None
    criterion: Callable[..., Tensor] | None
    grad_sample_mode: str
    wrap_model: bool
    rand_on_empty: bool


@dataclass(frozen=True, repr=False)
class _Options:
    denoiser: DiSK | None = None
    clipping: str = "flat"
    loss_reduction: str = "mean"
    poisson_sampling: bool = True
    batch_first: bool = True
    insecure_noise_seed: int | None = None
    noise_generator: torch.Generator | None = None
    # Accepted for scripts written for Opacus. There is one way of clipping here, and the model is never wrapped.
    criterion: Callable[..., Tensor] | None = None
    grad_sample_mode: str = "hooks"
    wrap_model: bool = True
    rand_on_empty: bool = False

    @classmethod
    def parse(cls, given: Options) -> "_Options":
        if unknown := sorted(set(given) - set(Options.__annotations__)):
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"Unexpected keyword argument {', '.join(unknown)}. The optional ones are {known}.")
        options = cls(**given)
        require_choice("loss_reduction", options.loss_reduction, ["mean", "sum"])
        require_choice("grad_sample_mode", options.grad_sample_mode, _MODES)
        if not isinstance(options.denoiser, DiSK | None):
            raise PrivacyError(f"denoiser must be DiSK(...) or None; got {options.denoiser!r}.")
        return options

    def seed(self) -> int | None:
        if self.noise_generator is None:
            given = self.insecure_noise_seed
            return None if given is None else require_count("insecure_noise_seed", given, least=0)
        if self.insecure_noise_seed is not None:
            raise PrivacyError("Give noise_generator or insecure_noise_seed, not both.")
        drawn = torch.randint(256, (16,), generator=self.noise_generator, device=self.noise_generator.device)
        return int.from_bytes(drawn.tolist())


class PrivacyEngine:
    """Makes a training loop differentially private, and keeps the ledger of all that it trains on one data set.

    Args:
        accountant: "pld" reports the smaller of the PLD and RDP bounds; "prv", Opacus's name for the same method,
            does too. "rdp" reports the RDP bound alone.
        secure_mode: draw noise and samples from the operating system's cryptographic generator. It is slower.
        ledger: a `LedgerFile` or its path. Each step is written there before it is released, and `get_epsilon` and
            `report` then cover all that the file holds.
    """

    def __init__(
        self,
        *,
        accountant: str = "pld",
        secure_mode: bool = False,
        ledger: LedgerFile | str | os.PathLike[str] | None = None,
    ) -> None:
        if accountant == "gdp":
            raise PrivacyError("The 'gdp' accountant is an approximation that can understate ε. Use 'pld' or 'rdp'.")
        require_choice("accountant", accountant, ["pld", "prv", "rdp"])
        if not isinstance(secure_mode, bool):
            raise PrivacyError(f"secure_mode must be True or False; got {secure_mode!r}.")
        self._analysis, self._secure = Analysis("rdp" if accountant == "rdp" else "pld"), secure_mode
        self._file = ledger if isinstance(ledger, LedgerFile | None) else LedgerFile(ledger)
        self._ledger = Ledger()
        self._observations: WeakKeyDictionary[nn.Module, Observations] = WeakKeyDictionary()
        self._own: set[str] = set()  # the entries that weren't loaded

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        **options: Unpack[Options],
    ) -> tuple[Any, ...]:
        """Return (module, optimizer, loader) for private training. docs/engine.md lists the options.

        Each step releases a sum of per-example gradients, each clipped to L2 norm `max_grad_norm`, plus Gaussian
        noise of `noise_multiplier` times that. Neighbouring data sets differ by adding or removing one record of
        the loader, or by zeroing one if `poisson_sampling` is False. The number of records is taken to be public.
        """
        sigma = require_positive("noise_multiplier", noise_multiplier, or_zero=True)
        return self._wire(
            module, optimizer, data_loader, max_grad_norm, _Options.parse(options), lambda *_: Plan(sigma)
        )

    def make_private_with_epsilon(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        epochs: int,
        max_grad_norm: float | Sequence[float],
        enforce_budget: bool = True,
        **options: Unpack[Options],
    ) -> tuple[Any, ...]:
        """As `make_private`, with the least noise that keeps this engine within the target after `epochs` epochs.

        A step that would pass the target raises `BudgetExceededError`, unless `enforce_budget` is False.
        """
        target, delta = (
            require_positive("target_epsilon", target_epsilon),
            require_probability("target_delta", target_delta),
        )
        require_count("epochs", epochs)
        chosen = _Options.parse(options)

        def plan(entry: Entry, batches: int) -> Plan:
            uses, spent = epochs * (batches if chosen.poisson_sampling else 1), self._ledger.events()
            limit = planning.Target("epsilon", target, delta, self._analysis)
            sigma = planning.least_noise([entry.sampling.event(1.0, uses)], limit, spent)
            return Plan(sigma, uses + sum(one.times for one in spent), limit if enforce_budget else None)

        return self._wire(module, optimizer, data_loader, max_grad_norm, chosen, plan)

    def get_epsilon(self, delta: float) -> float:
        """An upper bound on ε for every step so far. It is infinite if an assumption is known to be broken."""
        return accountant.spent(self._whole(), delta, self._analysis)

    def report(
        self,
        delta: float,
        *,
        neighbours: str | None = None,
        group_size: int = 1,
        audits: Sequence[Audit] = (),
        utility: Mapping[str, float] | None = None,
        alone: bool = False,
    ) -> Report:
        """The privacy statement for every step so far. Print it, or `save` it as .html, .md or .json.

        Args:
            neighbours: "replace_one" states the guarantee for replacing a record.
            group_size: states it for that many records at once.
            audits: results from `attacks.audit`, to stand beside the claim. One that refutes it leaves no ε.
            utility: figures to list, such as the accuracy in each subgroup.
            alone: leave out what else the ledger file holds.
        """
        whole = self._whole()
        analysis = Analysis.of(self._analysis.method, neighbours, group_size)
        return Report(self._ledger if alone else whole, delta, analysis, audits, utility)

    def _whole(self) -> Ledger:
        return self._ledger if self._file is None else self._file._store.exchange(self._ledger)

    def validate(
        self,
        model: nn.Module,
        loader: DataLoader[Any],
        loss: Callable[..., Tensor],
        *,
        loss_reduction: str | None = None,
        batch_first: bool | None = None,
    ) -> list[validation.Finding]:
        """Every problem and every slow layer, before or after `make_private`. An empty list means neither.

        `loss` is a function `loss(model, batch)` or `loss(batch)`, or a criterion such as `F.cross_entropy` for
        batches of (inputs, target). The keywords default to what `make_private` was given. Nothing is charged and
        no weight changes. A loss that is found to couple examples is refused in training from then on.
        """
        owner = recorder_of(model)
        reduction = loss_reduction or (owner.reduction if owner else "mean")
        require_choice("loss_reduction", reduction, ["mean", "sum"])
        batch_dim = (owner.batch_dim if owner else 0) if batch_first is None else int(not batch_first)
        result = validation.validate(model, loader, loss, batch_dim, reduction)
        self._observations.setdefault(model, Observations()).judge(result.losses, result.padding_checked)
        if "broken" in result.losses.values():  # a loaded run's loss isn't known, and may be this one
            for entry in self._ledger.used:
                if isinstance(entry, Entry) and entry.id not in self._own and entry.checks.get("loss") != "checked":
                    entry.checks["loss"] = "broken"
        self._whole()  # writes the marks to the ledger file
        return result.findings

    def save_checkpoint(
        self,
        *,
        path: checkpoint.File,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        checkpoint_dict: dict[str, Any] | None = None,
        module_state_dict_kwargs: dict[str, Any] | None = None,
        torch_save_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """Write the weights, the ledger and the state of whatever else is given, atomically."""
        contents = {**(checkpoint_dict or {}), "ledger": self._ledger.to_dict()}
        contents["module_state_dict"] = module.state_dict(**(module_state_dict_kwargs or {}))
        for key, part in _parts(optimizer, noise_scheduler, grad_clip_scheduler).items():
            contents[key] = part.state_dict()
        checkpoint.write(path, contents, torch_save_kwargs or {})

    def load_checkpoint(
        self,
        *,
        path: checkpoint.File,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        module_load_dict_kwargs: dict[str, Any] | None = None,
        torch_load_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Restore a checkpoint and return its contents. Its steps join the ledger, which never shrinks."""
        contents = checkpoint.read(path, torch_load_kwargs or {})
        self._ledger.merge(Ledger.from_dict(contents.get("ledger")))
        module.load_state_dict(contents["module_state_dict"], **(module_load_dict_kwargs or {}))
        for key, part in _parts(optimizer, noise_scheduler, grad_clip_scheduler).items():
            if key in contents:
                part.load_state_dict(contents[key])
            else:
                warnings.warn(f"The checkpoint has no {key}.", stacklevel=2)
        return contents

    def _wire(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        max_grad_norm: float | Sequence[float],
        options: _Options,
        make_plan: Callable[[Entry, int], Plan],
    ) -> tuple[Any, ...]:
        """Every refusal comes before the first change to the user's objects."""
        original = optimizer.original_optimizer if isinstance(optimizer, PrivateOptimizer) else optimizer
        trainable = _require_supported(module, original)
        clipping, bound = Clipping.parse(options.clipping, max_grad_norm, trainable)
        randomness = Randomness(lambda: self._ledger.steps, self._secure, options.seed())
        if randomness.secure and randomness.seed is not None:
            raise PrivacyError("secure_mode can't be combined with noise_generator or insecure_noise_seed.")
        loader = PrivateLoader(data_loader, randomness, poisson=options.poisson_sampling)
        disk = options.denoiser
        unit = "graph" if nested.is_graph(loader.dataset[int(loader.records[0])]) else "example"
        entry = Entry(loader.sampling, clipping.mode, repr(disk) if disk else None, randomness.kind, unit)
        self._ledger.require_compatible(entry.neighbours)
        plan, observations = make_plan(entry, len(loader)), self._observations.get(module, Observations())
        bookkeeper = Bookkeeper(self._ledger, entry, plan, observations, self._file)
        bookkeeper.require_room()
        denoiser = Filter(disk) if disk and disk.kappa < 1 else None
        state.adopt(original, self._ledger, denoiser)
        self._ledger.add(entry)

        _warn_of_surprises(module, trainable, is_ours=module in self._observations)
        self._own.add(entry.id)
        self._observations[module] = observations
        observations.entries.append((entry, Observed()))
        parameters = partial(state.parameters_of, original)
        recorder = Recorder(module, parameters, loader.draws, int(not options.batch_first), options.loss_reduction)
        recorder.attach()
        original.zero_grad(set_to_none=True)
        recorder.planner.on_late_mixing = bookkeeper.void_model
        mechanism = Mechanism(loader, recorder, clipping, randomness, self._ledger, bookkeeper.charge)
        private = PrivateOptimizer(original, mechanism, plan.noise_multiplier, bound, denoiser)
        if options.grad_sample_mode == "ghost" and options.criterion is not None:
            return module, private, options.criterion, loader
        return module, private, loader


def _warn_of_surprises(module: nn.Module, trainable: list[Tensor], *, is_ours: bool) -> None:
    if (previous := recorder_of(module)) and previous.calls[True] and not is_ours:
        warnings.warn(
            "Another PrivacyEngine has trained this model, and this one's ε doesn't count that.", stacklevel=4
        )
    if any(parameter._backward_hooks for parameter in trainable):
        warnings.warn("Hooks from Parameter.register_hook aren't called: there is no un-noised gradient.", stacklevel=4)


def _require_supported(module: nn.Module, optimizer: Optimizer) -> list[Tensor]:
    """Returns the parameters in training."""
    if problems := list(layer_problems(module)):
        raise PrivacyError("\n".join(problems))
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise PrivacyError(
            f"{type(optimizer).__name__} needs the loss itself or sparse gradients, and a private step gives only a "
            "dense noisy gradient. Use another optimizer."
        )
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    ):
        raise PrivacyError("Training on several processes isn't supported: each would account for its own steps alone.")
    trainable = [parameter for parameter in state.parameters_of(optimizer) if parameter.requires_grad]
    if not trainable:
        raise PrivacyError("The optimizer has no trainable parameter.")
    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
    for parameter in trainable:
        require_inside(parameter, names)
        if parameter.is_complex():
            raise PrivacyError(
                f"{names[parameter]} is complex, which isn't supported. Store it as two real parameters."
            )
    return trainable


def _parts(optimizer: Any, noise_scheduler: Any, grad_clip_scheduler: Any) -> dict[str, Any]:
    given = {"optimizer": optimizer, "noise_scheduler": noise_scheduler, "grad_clip_scheduler": grad_clip_scheduler}
    return {f"{name}_state_dict": part for name, part in given.items() if part is not None}
