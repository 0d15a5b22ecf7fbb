"""Wiring one sampler, clipper, noise source and ledger into a user's training loop."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from privacy import admission, checkpoint, validation
from privacy.accounting import accountant, opacus_history, planning
from privacy.accounting.audits import Audit
from privacy.accounting.bookkeeper import Bookkeeper, Plan
from privacy.accounting.events import Analysis
from privacy.accounting.ledger import Entry, Ledger
from privacy.accounting.ledger_file import LedgerFile
from privacy.accounting.observations import Observations, Observed
from privacy.accounting.report import Report
from privacy.clipping.clip import Clipping
from privacy.clipping.recorder import Recorder, recorder_of
from privacy.errors import PrivacyError, require_choice, require_count, require_positive, require_probability
from privacy.optim import state
from privacy.optim.disk import Filter
from privacy.optim.optimizer import Mechanism, PrivateOptimizer
from privacy.options import Chosen, Options
from privacy.randomness import Randomness
from privacy.ranks import Ranks
from privacy.sampling.loader import PrivateLoader


class PrivacyEngine:
    """Makes a training loop differentially private, and keeps the ledger of all that it trains on one data set.

    Args:
        accountant: "pld" reports the smaller of the PLD and RDP bounds; "prv", Opacus's name for the same method,
            does too. "rdp" reports the RDP bound alone.
        secure_mode: draw noise and samples from a cryptographic generator, and round each noisy sum so that its last
            digits give nothing away.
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
        the loader (one user, with `user_ids`), or by zeroing one if `poisson_sampling` is False. Their number is
        taken to be public.
        """
        sigma = require_positive("noise_multiplier", noise_multiplier, or_zero=True)
        return self._wire(module, optimizer, data_loader, max_grad_norm, Chosen.parse(options), lambda *_: Plan(sigma))

    def make_private_with_epsilon(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        max_grad_norm: float | Sequence[float],
        epochs: int | None = None,
        steps: int | None = None,
        enforce_budget: bool = True,
        **options: Unpack[Options],
    ) -> tuple[Any, ...]:
        """As `make_private`, with the least noise that keeps this engine within the target after `epochs` or `steps`.

        A step that would pass the target raises `BudgetExceededError`, unless `enforce_budget` is False.
        """
        target, delta = (
            require_positive("target_epsilon", target_epsilon),
            require_probability("target_delta", target_delta),
        )
        if epochs is not None and steps is not None:
            raise PrivacyError("Give epochs or steps, not both.")
        length = require_count("epochs", epochs) if steps is None else require_count("steps", steps)
        chosen = Chosen.parse(options)

        def plan(entry: Entry, batches: int) -> Plan:
            planned, spent = length * (batches if steps is None else 1), self._ledger.events()
            uses = math.ceil(planned / entry.sampling.steps_per_use(batches))
            limit = planning.Target("epsilon", target, delta, self._analysis)
            sigma = planning.least_noise([entry.sampling.event(1.0, uses)], limit, spent)
            uses += sum(one.times for one in spent)
            return Plan(sigma, uses, planned + self._ledger.steps, limit if enforce_budget else None)

        return self._wire(module, optimizer, data_loader, max_grad_norm, chosen, plan)

    def get_epsilon(self, delta: float) -> float:
        """An upper bound on ε for every step so far. It is infinite if an assumption is known to be broken."""
        return accountant.spent(self._whole(), delta, self._analysis)

    @property
    def accountant(self) -> opacus_history.View:
        """What scripts for Opacus read: `get_epsilon(delta)` and `history`."""
        return opacus_history.View(self._whole, self.get_epsilon)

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
        if self._file is None:
            return self._ledger
        if Ranks.current().rank == 0:
            return self._file._store.exchange(self._ledger)
        (whole := self._file._store.read().ledger).merge(self._ledger)  # only the first rank writes
        return whole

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
            # Opacus's Lambda schedulers list their function, which the loading one has anyway.
            contents[key] = {name: value for name, value in part.state_dict().items() if not callable(value)}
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
        options: Chosen,
        make_plan: Callable[[Entry, int], Plan],
    ) -> tuple[Any, ...]:
        """Every refusal comes before the first change to the user's objects."""
        original = optimizer.original_optimizer if isinstance(optimizer, PrivateOptimizer) else optimizer
        trainable = admission.require_supported(module, original)
        clipping, bound = Clipping.parse(options.clipping, max_grad_norm, trainable)
        randomness = Randomness(lambda: self._ledger.steps, self._secure, options.seed())
        if randomness.secure and randomness.seed is not None:
            raise PrivacyError("secure_mode can't be combined with noise_generator or insecure_noise_seed.")
        loader = PrivateLoader(
            data_loader, randomness, poisson=options.poisson_sampling, bands=options.bands, user_ids=options.user_ids
        )
        disk, ranks = options.denoiser, loader.ranks
        entry = Entry(loader.sampling, clipping.mode, repr(disk) if disk else None, randomness.kind, loader.unit)
        self._ledger.require_compatible(entry.neighbours)
        plan, observations = make_plan(entry, len(loader)), self._observations.get(module, Observations())
        if ranks.size > 1:
            entry.id, plan = admission.agree(ranks, loader, entry, plan, trainable)
        bookkeeper = Bookkeeper(self._ledger, entry, plan, observations, self._file if ranks.rank == 0 else None)
        bookkeeper.require_room()
        denoiser = Filter(disk) if disk and disk.kappa < 1 else None
        state.adopt(original, self._ledger, denoiser)
        self._ledger.add(entry)

        admission.warn_of_surprises(module, trainable, is_ours=module in self._observations)
        if options.diagnostics:
            warnings.warn("optimizer.diagnostics is not private: ε doesn't cover it, or tuning by it.", stacklevel=3)
        ranks.copy_first([*module.parameters(), *module.buffers()])
        self._own.add(entry.id)
        self._observations[module] = observations
        observations.entries.append((entry, Observed()))
        parameters = partial(state.parameters_of, original)
        recorder = Recorder(module, parameters, loader.draws, int(not options.batch_first), options.loss_reduction)
        recorder.attach()
        original.zero_grad(set_to_none=True)

        def catch_up() -> None:
            bookkeeper.catch_up()
            if ranks.size > 1:
                self._ledger.merge(Ledger.from_dict(ranks.gather(self._ledger.to_dict())[0]))

        def steps_left() -> int:
            catch_up()
            return bookkeeper.steps_left(entry.sampling.steps_per_use(batches), -draws.turn % entry.sampling.bands)

        loader.steps_left, batches, draws = steps_left, len(loader), loader.draws
        books = (self._ledger, bookkeeper.charge, bookkeeper.note, bookkeeper.void_model, catch_up)
        mechanism = Mechanism(loader, recorder, clipping, randomness, *books, options.diagnostics)
        private = PrivateOptimizer(original, mechanism, plan.noise_multiplier, bound, denoiser)
        if options.grad_sample_mode == "ghost" and options.criterion is not None:
            return module, private, options.criterion, loader
        return module, private, loader


def _parts(optimizer: Any, noise_scheduler: Any, grad_clip_scheduler: Any) -> dict[str, Any]:
    given = {"optimizer": optimizer, "noise_scheduler": noise_scheduler, "grad_clip_scheduler": grad_clip_scheduler}
    return {f"{name}_state_dict": part for name, part in given.items() if part is not None}
