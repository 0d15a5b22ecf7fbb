"""The entry points: private training, in the engine's loop or in the user's own, and its report."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from privacy import _opacus_names, checkpoint, defaults, resuming, weights
from privacy.accounting import accountant, opacus_history, running
from privacy.accounting.audits import Audit
from privacy.accounting.events import Analysis
from privacy.accounting.ledger import Basis, Entry, Ledger
from privacy.core import model_state, sharding
from privacy.core.per_record import as_loss
from privacy.core.ranks import Ranks
from privacy.errors import PrivacyError, require_choice, require_count, require_positive
from privacy.integrations import opacus, opacus_model
from privacy.integrations.opacus_accountant import AccountantView
from privacy.joined_optimizer import JoinedOptimizer
from privacy.ledger_file import LedgerFile
from privacy.noisy_means import NoisyMean
from privacy.optim import state
from privacy.optim.adaptive_clipping import AdaptiveClipping
from privacy.optim.disk import DiSK
from privacy.options import OpacusClipping, Options
from privacy.reporting.report import Report
from privacy.run import Account, Budget, Run
from privacy.steps import PrivateSteps
from privacy.tracing import checks, validation
from privacy.tracing.attachment import recorder_of, to_standard_module
from privacy.tracing.loader import PrivateLoader
from privacy.tracing.observations import Doubt, Observations
from privacy.tracing.optimizer import PrivateOptimizer

_PICKLE_FORMAT = 1
_DEBUG_BACKENDS = ("eager", "aot_eager")
_BY_CONSTRUCTION = {"basis": Basis.CONSTRUCTION.value} | dict.fromkeys(["sampling", "model", "loss"], "checked")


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
        self._analysis = Analysis("rdp" if accountant == "rdp" else "pld")
        self._file = ledger if isinstance(ledger, LedgerFile | None) else LedgerFile(ledger)
        self._ledger = Ledger()
        self._account = Account(self._ledger, self._file._store if self._file else None, self._analysis, secure_mode)
        self._observations: WeakKeyDictionary[nn.Module, Observations] = WeakKeyDictionary()
        self._own: set[str] = set()  # the entries that weren't loaded
        self._accountant = AccountantView(self)

    if not TYPE_CHECKING:  # or every misspelt attribute would pass

        def __getattr__(self, name: str) -> Any:
            raise _opacus_names.missing(_opacus_names.ENGINE, self, name)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the ledger and the settings, and nothing of any model, loader or generator."""
        return {
            "format": _PICKLE_FORMAT,
            "accountant": self.accountant.mechanism(),
            "secure_mode": self.secure_mode,
            "file": self._file and str(self._file.path),
            "ledger": self._ledger.to_dict(),
            "running": running.lend(self._ledger, self._own),
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored.get("format") != _PICKLE_FORMAT:
            raise PrivacyError(f"The engine has format {stored.get('format')!r}; this version reads {_PICKLE_FORMAT}.")
        if stored["file"] and not os.path.exists(stored["file"]):
            raise PrivacyError(f"The engine's ledger {stored['file']} is gone, and its budget with it. Put it back.")
        PrivacyEngine.__init__(
            self, accountant=stored["accountant"], secure_mode=stored["secure_mode"], ledger=stored["file"]
        )
        self._ledger.merge(Ledger.from_dict(stored["ledger"]))
        running.borrow(self._ledger, stored.get("running", ()))

    def __copy__(self) -> "PrivacyEngine":
        """A shallow copy shares the ledger."""
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    @property
    def secure_mode(self) -> bool:
        return self._account.secure

    def private_steps(
        self,
        *,
        module: nn.Module,
        data_loader: DataLoader[Any],
        loss: Callable[..., Tensor],
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        max_grad_norm: float | Sequence[float] | None = None,
        target_epsilon: float | None = None,
        target_delta: float | None = None,
        noise_multiplier: float | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        enforce_budget: bool = True,
        max_physical_batch_size: int | None = None,
        progress: bool | str | None = None,
        compile: bool | str = False,
        denoiser: DiSK | None = None,
        clipping: str | AdaptiveClipping | None = None,
        poisson_sampling: bool = True,
        bands: int | str | Sequence[float] | None = None,
        noisy_means: Mapping[str, NoisyMean] | None = None,
        user_ids: Any = None,
        diagnostics: bool = False,
        insecure_noise_seed: int | None = None,
        noise_generator: torch.Generator | None = None,
        loss_reduction: str = "mean",
        batch_first: bool = True,
        quiet: bool = False,
        **opacus_clipping: Unpack[OpacusClipping],
    ) -> PrivateSteps:
        """Train in the engine's own loop. Each turn over the result takes one private step.

        >>> for step in engine.private_steps(module=model, data_loader=loader, loss=loss,
        ...                                  target_epsilon=3, target_delta=1e-5, epochs=10):
        ...     print(step.number)

        The engine samples, reads and collates each record alone, and calls `loss` on that one. No batch reaches your
        code, so nothing in it can couple records, and ε holds by construction. docs/guarantee.md lists what is still
        assumed.

        Args:
            module: the model. It stays an ordinary module, in whichever mode you put it.
            data_loader: gives the records, the expected batch size, `collate_fn` and the workers.
            loss: `loss(model, batch)`, or a criterion such as `F.cross_entropy` for batches of (inputs, target). A
                batch holds one record, or one user's, and is on the model's device.
            optimizer: steps on the noisy gradient. Its `state_dict` holds the ledger and how far the run has come.
                Those of a list take each step together.
                Left out, the engine chooses an optimizer with a rate for each layer and weight averaging, and also
                `bands` unless it is given. The last step leaves the final weights in the model.
            max_grad_norm: the bound on the L2 norm of each record's gradient, or a list of one for each parameter.
                Left out, it adapts to the gradients' norms.
            target_epsilon: use the least noise that keeps this engine's whole training within this ε.
            target_delta: the δ at which `target_epsilon` is to hold.
            noise_multiplier: in place of a target, the noise's deviation over `max_grad_norm`.
            epochs: the length of the run. An epoch has as many steps as `data_loader` has batches.
            steps: the length, in place of `epochs`.
            enforce_budget: refuse a step that would pass the target, as one may after the noise was lowered.
            max_physical_batch_size: the most records, or users, in memory at once. It changes no result.
            progress: whether to show a progress bar, or its title. By default there is one on a terminal. False
                also keeps the chosen settings from being printed.
            compile: True, or the name of a backend, runs the loss's forward and backward passes through
                `torch.compile`. Records must have one shape, and the loss is recorded once.

        The other arguments are those of `make_private`. With one record in a batch, `loss_reduction` and
        `batch_first` make no difference.
        """
        options = Options.parse(locals())
        if (noise_multiplier is None) == (target_epsilon is None) or (noise_multiplier, target_delta).count(None) == 0:
            raise PrivacyError("Give either target_epsilon and target_delta, or noise_multiplier.")
        if epochs is None and steps is None:
            raise PrivacyError("Give the length of the run, as epochs or as steps.")
        budget = Budget(noise_multiplier, target_epsilon, target_delta, epochs, steps, enforce_budget)
        if max_physical_batch_size is not None:
            require_count("max_physical_batch_size", max_physical_batch_size)
        as_loss(loss)
        if not isinstance(compile, bool):
            require_choice(
                "compile, unless it is True or False,", compile, [*torch.compiler.list_backends(), *_DEBUG_BACKENDS]
            )
        given, (module, optimizer, data_loader) = module, _originals(module, optimizer, data_loader)
        stored = state.count_waiting_steps(optimizer, self._ledger) if isinstance(optimizer, Optimizer) else {}
        chosen = defaults.complete(module, optimizer, data_loader, max_grad_norm, options, budget, self._analysis)
        opacus.require_supported(model_state.layer_problems(module))
        if compile and any(type(layer).__name__ == "OptimizedModule" for layer in module.modules()):
            raise PrivacyError("compile=True compiles the model itself. Pass it as it was before torch.compile.")
        if compile and sharding.has_shards(module):
            raise PrivacyError(
                "A sharded model can't be compiled, as its weights are gathered on demand. Leave compile out."
            )
        run = Run.start(
            self._account, module, chosen.optimizer, data_loader, chosen.max_grad_norm, chosen.options,
            steps=chosen.steps,
            make_plan=lambda sampler: resuming.plan(budget, sampler, self._account, stored),
            layer_problems=model_state.layer_problems, checks=dict(_BY_CONSTRUCTION),
        )  # fmt: skip
        if run.data_lies_outside_records:
            run.entry.checks["model"] = Doubt.INDEXED.value
        opacus.remove_hooks(given)
        to_standard_module(module)
        self._own.add(run.entry.id)
        chosen.announce(run, quiet or progress is False)
        backend = "inductor" if compile is True else compile or None
        return PrivateSteps(run, self._account, budget, loss, max_physical_batch_size, progress, backend)

    def make_private(
        self,
        *,
        module: nn.Module,
        data_loader: DataLoader[Any],
        noise_multiplier: float,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        max_grad_norm: float | Sequence[float] | None = None,
        steps: int | None = None,
        denoiser: DiSK | None = None,
        clipping: str | AdaptiveClipping | None = None,
        poisson_sampling: bool = True,
        bands: int | str | Sequence[float] | None = None,
        noisy_means: Mapping[str, NoisyMean] | None = None,
        user_ids: Any = None,
        diagnostics: bool = False,
        insecure_noise_seed: int | None = None,
        noise_generator: torch.Generator | None = None,
        loss_reduction: str = "mean",
        batch_first: bool = True,
        criterion: Callable[..., Tensor] | None = None,
        grad_sample_mode: str = "hooks",
        wrap_model: bool = True,
        rand_on_empty: bool = False,
        quiet: bool = False,
        **opacus_clipping: Unpack[OpacusClipping],
    ) -> tuple[Any, ...]:
        """Return (module, optimizer, loader), with which an unchanged loop trains privately.

        Each step releases a sum of per-example gradients, each clipped to L2 norm `max_grad_norm`, plus Gaussian
        noise. Neighbouring data sets differ by adding or removing one record of the loader, whose number is taken to
        be public. That the loop keeps examples apart is tested, not proved: see `validate`, and `private_steps`.

        Args:
            module: the model. Its `forward` is traced from here on.
            optimizer: steps on the noisy gradient, inside the one that is returned. Left out, the engine chooses as it
                does in `private_steps`, which needs `steps`. Those of a list take each step together.
            data_loader: gives the records, the expected batch size, `collate_fn` and the workers.
            noise_multiplier: the noise's deviation over `max_grad_norm`.
            max_grad_norm: the bound, or with per-layer clipping a list of one for each trainable parameter. Left out,
                it adapts to the gradients' norms.
            steps: the planned length, for choosing settings and for `loader.remaining()`.
            denoiser: `DiSK(...)`, to filter the noisy gradients. It costs no privacy.
            clipping: "flat", the default; "per_layer"; "automatic"; or "adaptive", which is `AdaptiveClipping()`.
            poisson_sampling: if False, batches are shuffled. There is then no amplification, and neighbours differ
                by zeroing a record.
            bands: correlate the noise over this many steps (banded matrix factorization). With a target ε, the
                coefficients are optimised for the plan, and "auto" chooses the number too. A list states them.
            noisy_means: by name, each `NoisyMean` to release at every step, in `optimizer.means` or `step.means`. The
                whole plan is then charged from the first step, so that you may stop early because of them.
            user_ids: an id for each record of the data set. The unit of privacy, and of the batch size, is then a user.
            diagnostics: keep figures on each step's clipping, which are not private.
            insecure_noise_seed: makes sampling and noise repeat, for tests. It voids ε against whoever knows it.
            noise_generator: the same, from a torch generator.
            loss_reduction: whether the loss is the "mean" or the "sum" of the examples' losses.
            batch_first: False if examples lie along dimension 1 of the model's inputs.
            criterion: as in Opacus, it is returned before the loader if `grad_sample_mode` is "ghost".
            grad_sample_mode: accepted for Opacus's scripts. There is one way of clipping here.
            wrap_model: accepted likewise. The model is never wrapped.
            rand_on_empty: accepted likewise. An empty batch is replaced by one that contributes nothing.
            quiet: don't print the settings that the engine chose.
            opacus_clipping: Opacus's names for the settings of `AdaptiveClipping`.
        """
        options = Options.parse(locals())
        budget = Budget(require_positive("noise_multiplier", noise_multiplier, or_zero=True), steps=steps)
        return self._traced(module, optimizer, data_loader, max_grad_norm, options, budget)

    def make_private_with_epsilon(
        self,
        *,
        module: nn.Module,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        max_grad_norm: float | Sequence[float] | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        enforce_budget: bool = True,
        denoiser: DiSK | None = None,
        clipping: str | AdaptiveClipping | None = None,
        poisson_sampling: bool = True,
        bands: int | str | Sequence[float] | None = None,
        noisy_means: Mapping[str, NoisyMean] | None = None,
        user_ids: Any = None,
        diagnostics: bool = False,
        insecure_noise_seed: int | None = None,
        noise_generator: torch.Generator | None = None,
        loss_reduction: str = "mean",
        batch_first: bool = True,
        criterion: Callable[..., Tensor] | None = None,
        grad_sample_mode: str = "hooks",
        wrap_model: bool = True,
        rand_on_empty: bool = False,
        quiet: bool = False,
        **opacus_clipping: Unpack[OpacusClipping],
    ) -> tuple[Any, ...]:
        """As `make_private`, with the least noise that keeps this engine within the target after `epochs` or `steps`.

        A step that would pass the target raises `BudgetExceededError`, unless `enforce_budget` is False. With
        `optimizer` left out, the one that is returned has the settings that `private_steps` would choose.
        """
        options = Options.parse(locals())
        budget = Budget(None, target_epsilon, target_delta, epochs, steps, enforce_budget)
        return self._traced(module, optimizer, data_loader, max_grad_norm, options, budget)

    def get_epsilon(self, delta: float) -> float:
        """An upper bound on ε for every step so far. It is infinite if an assumption is known to be broken."""
        return accountant.spent(self._whole(), delta, self._analysis)

    @property
    def accountant(self) -> AccountantView:
        """The ledger, with the methods of an Opacus accountant."""
        return self._accountant

    @accountant.setter
    def accountant(self, other: AccountantView) -> None:
        self._accountant.take_over(other)

    def is_compatible(self, *, module: nn.Module, optimizer: Any = None, data_loader: Any = None) -> bool:
        """As in Opacus, whether every layer is of a kind that can be trained. `validate` tests much more."""
        return not any(checks.layer_problems(opacus.plain_module(module)))

    @classmethod
    def get_compatible_module(cls, module: nn.Module) -> nn.Module:
        """As in Opacus, which must be installed: a copy with GroupNorm for BatchNorm. Build the optimizer after it."""
        return opacus.compatible_module(module)

    def report(
        self,
        delta: float,
        *,
        neighbours: str | None = None,
        group_size: int = 1,
        audits: Sequence[Audit] = (),
        utility: Mapping[str, float] | None = None,
        alone: bool = False,
        dataset: str | None = None,
        owner: str | None = None,
        purpose: str | None = None,
        date: Any = None,
    ) -> Report:
        """The privacy statement for every step so far. Print it, or `save` it as .html, .md or .json.

        Args:
            neighbours: "replace_one" states the guarantee for replacing a record.
            group_size: states it for that many records at once.
            audits: results from `attacks.audit`, to stand beside the claim. One that refutes it leaves no ε.
            utility: figures to list, such as the accuracy in each subgroup.
            alone: leave out what else the ledger file holds.
            dataset: its name. This and the next three are text for a reviewer, at the head of the report.
            owner: who answers for the release.
            purpose: what it is for.
            date: when it was made.
        """
        whole = self._whole()
        analysis = Analysis.of(self._analysis.method, neighbours, group_size)
        about = {"dataset": dataset, "owner": owner, "purpose": purpose, "date": date}
        return Report(self._ledger if alone else whole, delta, analysis, audits, utility, about=about)

    def _whole(self) -> Ledger:
        for recorder in filter(None, map(recorder_of, self._observations)):
            recorder.settle()
        for entry in self._ledger.used:  # a borrowed one is charged without a look at this ledger
            self._ledger.require_compatible(entry.neighbours)
        if self._file is None:
            return self._ledger
        if Ranks.current().rank == 0:
            return self._file._store.exchange(self._ledger)
        (whole := self._file._store.read().ledger).merge(self._ledger)  # only the first rank writes
        return whole

    def validate(
        self,
        model: nn.Module | None = None,
        loader: DataLoader[Any] | None = None,
        loss: Callable[..., Tensor] | None = None,
        *,
        loss_reduction: str | None = None,
        batch_first: bool | None = None,
        module: nn.Module | None = None,
        optimizer: Optimizer | None = None,
        data_loader: DataLoader[Any] | None = None,
    ) -> list[validation.Finding]:
        """Every problem and every slow layer, before or after `make_private`. An empty list means neither.

        `loss` is a function `loss(model, batch)` or `loss(batch)`, or a criterion such as `F.cross_entropy` for
        batches of (inputs, target). The keywords default to what `make_private` was given. Nothing is charged and
        no weight changes. A model or loss that is found to couple examples voids ε, and is refused in training from
        then on. Otherwise the loop's steps are compared with this loss from time to time, so call this first.

        Opacus's form, `validate(module=, optimizer=, data_loader=)`, looks only at the kinds of the layers, and raises
        `UnsupportedModuleError`.
        """
        if module is not None and model is None and loss is None:
            opacus.require_supported(checks.layer_problems(opacus.plain_module(module)))
            return []
        given, loader = module if model is None else model, data_loader if loader is None else loader
        if given is None or loader is None or loss is None:
            raise TypeError("validate takes a model, a loader and a loss.")
        opacus.remove_hooks(given)
        model, loader = opacus.plain_module(given), opacus.plain_loader(loader)
        owner = recorder_of(model)
        reduction = loss_reduction or (owner.reduction if owner else "mean")
        require_choice("loss_reduction", reduction, ["mean", "sum"])
        batch_dim = (owner.batch_dim if owner else 0) if batch_first is None else int(not batch_first)
        result = validation.validate(model, loader, loss, batch_dim, reduction)
        self._observations.setdefault(model, Observations()).judge(result)
        loaded = [one for one in self._ledger.used if isinstance(one, Entry) and one.id not in self._own]
        for entry in (one for one in loaded if one.basis == Basis.TESTING):  # its loss isn't known, and may be this one
            if result.mixes:
                entry.checks["model"] = "broken"
            if "broken" in result.losses.values() and entry.checks.get("loss") != "checked":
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
        if recorder := recorder_of(opacus.plain_module(module)):
            recorder.settle()
        contents = {**(checkpoint_dict or {}), "ledger": self._ledger.to_dict()}
        history = {"history": opacus_history.rows(self._ledger), "mechanism": self.accountant.mechanism()}
        contents[checkpoint.OPACUS_KEY] = history | {"ledger": contents["ledger"]}
        contents["module_state_dict"] = module.state_dict(**(module_state_dict_kwargs or {}))
        for key, part in _parts(optimizer, noise_scheduler, grad_clip_scheduler).items():
            # Opacus's Lambda schedulers list their function, which the loading one has anyway.
            contents[key] = {name: value for name, value in part.state_dict().items() if not callable(value)}
        weights.save(path, module, contents, torch_save_kwargs or {})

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
        """Restore a checkpoint and return its contents. Its steps join the ledger, which never shrinks.

        It may be one that Opacus wrote, if it holds only tensors and plain values.
        """
        contents = checkpoint.read(path, torch_load_kwargs or {})
        if checkpoint.has_history_apart(contents):
            self.accountant.load_state_dict(contents[checkpoint.OPACUS_KEY])
        if "ledger" in contents or checkpoint.OPACUS_KEY not in contents:
            self._ledger.merge(Ledger.from_dict(contents.get("ledger")))
        elif optimizer is not None and "optimizer_state_dict" in contents:
            state.add_to(contents["optimizer_state_dict"], optimizer, self._ledger, None)
        module = opacus.plain_module(module)
        unprefixed = opacus_model.without_prefix(contents["module_state_dict"], module)
        weights.load(module, unprefixed, module_load_dict_kwargs or {})
        if recorder := recorder_of(module):
            recorder.weights.forget()
        for key, part in _parts(optimizer, noise_scheduler, grad_clip_scheduler).items():
            if key in contents:
                part.load_state_dict(contents[key])
            else:
                warnings.warn(f"The checkpoint has no {key}.", stacklevel=2)
        return contents

    def _traced(
        self,
        module: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        data_loader: DataLoader[Any],
        max_grad_norm: float | Sequence[float] | None,
        options: Options,
        budget: Budget,
    ) -> tuple[Any, ...]:
        if any(one.function is None for one in (options.noisy_means or {}).values()):
            raise PrivacyError(
                "The engine doesn't know this loop's loss. Give each NoisyMean a function(model, batch)."
            )
        given, (module, optimizer, data_loader) = module, _originals(module, optimizer, data_loader)
        chosen = defaults.complete(module, optimizer, data_loader, max_grad_norm, options, budget, self._analysis)
        opacus.require_supported(checks.layer_problems(module))
        opacus.require_same_parameters(module, chosen.optimizer)
        run = Run.start(
            self._account, module, chosen.optimizer, data_loader, chosen.max_grad_norm, chosen.options,
            steps=chosen.steps,
            make_plan=lambda sampler: budget.plan(sampler, self._ledger, self._analysis),
            layer_problems=checks.layer_problems, checks={},
        )  # fmt: skip
        PrivateSteps.detach_from(run.optimizer)
        opacus.remove_hooks(given)
        opacus_model.add_idioms(module)
        chosen.announce(run, options.quiet)
        self._own.add(run.entry.id)
        loader = PrivateLoader(run)
        private = PrivateOptimizer(run, loader, self._observations.setdefault(module, Observations()))
        if options.grad_sample_mode == "ghost" and options.criterion is not None:
            return module, private, options.criterion, loader
        return module, private, loader


def _originals(module: Any, optimizer: Any, loader: Any) -> tuple[nn.Module, Optimizer | None, DataLoader[Any]]:
    """Without the wrappers of an earlier `make_private`, Opacus's included."""

    def plain(one: Any) -> Any:
        return one.original_optimizer if isinstance(one, PrivateOptimizer) else opacus.plain_optimizer(one)

    module = opacus.plain_module(module)
    optimizer = JoinedOptimizer([*map(plain, optimizer)]) if isinstance(optimizer, list | tuple) else plain(optimizer)
    return module, optimizer, loader.original if isinstance(loader, PrivateLoader) else opacus.plain_loader(loader)


def _parts(optimizer: Any, noise_scheduler: Any, grad_clip_scheduler: Any) -> dict[str, Any]:
    given = {"optimizer": optimizer, "noise_scheduler": noise_scheduler, "grad_clip_scheduler": grad_clip_scheduler}
    return {f"{name}_state_dict": part for name, part in given.items() if part is not None}
