"""What one private training run is made of, whoever owns its loop."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from privacy import admission, quantized
from privacy.accounting import planning
from privacy.accounting.bookkeeper import Bookkeeper, Plan
from privacy.accounting.events import Analysis
from privacy.accounting.ledger import Commitment, Entry, Ledger
from privacy.accounting.ledger_store import Store
from privacy.core.clipping import Clipping
from privacy.core.mechanism import Mechanism
from privacy.core.randomness import Randomness
from privacy.core.sampler import Sampler
from privacy.core.statistics import Statistic, gradient_noise_multiplier
from privacy.errors import PrivacyError, require_count, require_positive, require_probability
from privacy.noisy_means import NoisyMeans
from privacy.optim import band_design
from privacy.optim.adaptive_clipping import AdaptiveBound, AdaptiveClipping
from privacy.optim.automatic import AutomaticAdam
from privacy.optim.disk import Filter
from privacy.options import Options


@dataclass(frozen=True)
class Budget:
    """What the user asked for: a `noise_multiplier` or a target ε at δ, and perhaps a length."""

    noise_multiplier: float | None = None
    target_epsilon: float | None = None
    target_delta: float | None = None
    epochs: int | None = None
    steps: int | None = None
    enforced: bool = True

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise PrivacyError("Give epochs or steps, not both.")
        if self.noise_multiplier is None:
            require_positive("target_epsilon", self.target_epsilon)
            require_probability("target_delta", self.target_delta)
        else:
            require_positive("noise_multiplier", self.noise_multiplier, or_zero=True)
        if self.steps is not None:
            require_count("steps", self.steps)
        elif self.epochs is not None or self.noise_multiplier is None:
            require_count("epochs", self.epochs)

    def length(self, sampler: Sampler) -> int:
        """In steps, or 0 if it is open."""
        return int(self.steps or (self.epochs or 0) * sampler.batches_per_epoch)

    def target(self, analysis: Analysis) -> planning.Target | None:
        if self.target_epsilon is None or self.target_delta is None:
            return None
        return planning.Target("epsilon", float(self.target_epsilon), float(self.target_delta), analysis)

    def plan(self, sampler: Sampler, ledger: Ledger, analysis: Analysis, done: int = 0) -> Plan:
        """For these steps, less the `done` ones, after all that `ledger` holds."""
        steps, sampling, spent = max(0, self.length(sampler) - done), sampler.sampling, ledger.events()
        if not steps:  # an open length; or a target with no steps left, for which no noise is enough
            return Plan(math.inf if self.noise_multiplier is None else float(self.noise_multiplier))
        uses, sigma = math.ceil(steps / sampling.steps_per_use(sampler.batches_per_epoch)), self.noise_multiplier
        if (target := self.target(analysis)) or sigma is None:
            assert target is not None
            if ledger.unused() and target.excess(ledger.charged()) > -1e-3:
                raise PrivacyError(
                    f"A run with noisy_means keeps its whole plan charged, which leaves nothing of target_epsilon="
                    f"{target.limit:g}. Resume it with the same length and target, or raise the target."
                )
            sigma = planning.calibrate_noise_multiplier([sampling.event(1.0, uses)], target, ledger.charged())
        uses += sum(event.times for event in spent)
        return Plan(float(sigma), uses, steps + ledger.steps, target if self.enforced else None)


@dataclass(frozen=True)
class Account:
    """An engine's ledger, the file behind it if any, and its settings."""

    ledger: Ledger
    store: Store | None
    analysis: Analysis
    secure: bool


@dataclass(frozen=True)
class Run:
    module: nn.Module
    optimizer: Optimizer
    mechanism: Mechanism
    ledger: Ledger
    entry: Entry
    bookkeeper: Bookkeeper
    max_grad_norm: float
    denoiser: Filter | None
    options: Options
    data_lies_outside_records: bool
    adaptive_bound: AdaptiveBound | None
    means: NoisyMeans

    @classmethod
    def start(
        cls,
        account: Account,
        module: nn.Module,
        optimizer: Optimizer,
        loader: DataLoader[Any],
        max_grad_norm: float | Sequence[float],
        options: Options,
        *,
        steps: int,
        make_plan: Callable[[Sampler], Plan],
        layer_problems: Callable[[nn.Module], Iterable[str]],
        checks: dict[str, str],
    ) -> "Run":
        """Every refusal comes before the first change to the user's objects. `steps` is 0 if the length is open."""
        ledger, trainable = account.ledger, admission.require_supported(module, optimizer, layer_problems)
        adaptive = options.clipping if isinstance(options.clipping, AdaptiveClipping) else None
        mode = options.clipping if isinstance(options.clipping, str) else "flat"
        clipping, bound = Clipping.parse(mode, max_grad_norm, trainable)
        randomness = Randomness(lambda: ledger.steps, account.secure, options.seed())
        if randomness.secure and randomness.seed is not None:
            raise PrivacyError("secure_mode can't be combined with noise_generator or insecure_noise_seed.")
        sampler = Sampler(
            loader,
            randomness,
            poisson=options.poisson_sampling,
            bands=options.band_count,
            user_ids=options.user_ids,
        )
        lies_outside, disk = admission.data_lies_outside_records(module, sampler), options.denoiser
        entry = Entry(
            sampler.sampling,
            "adaptive" if adaptive else clipping.mode.value,
            repr(disk) if disk else None,
            randomness.kind,
            sampler.unit,
            checks=checks,
        )
        adaptive_bound = AdaptiveBound(adaptive, sampler.sampling.batch_size) if adaptive else None
        means = NoisyMeans(options.noisy_means, sampler.batches_per_epoch)
        statistics: list[Statistic] = [*([adaptive_bound] if adaptive_bound else []), *means.values()]
        ledger.require_compatible(entry.neighbours)
        unused = (one for one in ledger.entries.values() if isinstance(one, Entry) and not one.steps)
        if checks and any(one.checks.get("sampling") == "failed" for one in unused):  # this is the second try
            entry.checks["sampling"] = "failed"
        plan = make_plan(sampler)
        if sampler.ranks.size > 1:
            entry.id, plan = admission.agree(sampler, entry, plan, trainable)
        if options.noisy_means:  # under the id that all ranks now share
            uses = math.ceil(steps / sampler.sampling.steps_per_use(sampler.batches_per_epoch))
            entry.commitment = Commitment(uses, entry.id)
        if statistics and plan.noise_multiplier < math.inf:
            gradient_noise_multiplier(plan.noise_multiplier, statistics)  # which refuses what is impossible
            names = ["the count of unclipped records"] * bool(adaptive) + [f"the mean of {name}" for name in means]
            entry.settings["Also released at each step"] = f"{', '.join(names)}, within the same noise multiplier"
        bookkeeper = Bookkeeper(ledger, entry, plan, account.store if sampler.ranks.rank == 0 else None)
        bookkeeper.require_room()
        ledger.add(entry)

        admission.warn_of_surprises(module, trainable, ledger)
        if options.diagnostics:
            warnings.warn("diagnostics is not private: ε doesn't cover it, or tuning by it.", stacklevel=4)
        quantized.settle(module)
        sampler.ranks.copy_first([*module.parameters(), *module.buffers()])
        optimizer.zero_grad(set_to_none=True)
        coefficients = options.bands
        if not isinstance(coefficients, list | tuple):
            coefficients = band_design.coefficients(sampler.sampling.bands).tolist()
        mechanism = Mechanism(sampler, clipping, bookkeeper.charge, coefficients, statistics)
        denoiser = Filter(disk, optimizer) if disk and disk.kappa < 1 else None
        return cls(
            module, optimizer, mechanism, ledger, entry, bookkeeper, bound, denoiser, options, lies_outside,
            adaptive_bound, means,
        )  # fmt: skip

    def announce_step(self, left: Callable[[], int]) -> None:
        """Before a step is charged. `left` counts it too."""
        if isinstance(self.optimizer, AutomaticAdam):
            self.optimizer.is_last_step = bool(self.bookkeeper.plan.steps) and left() == 1

    def finish_if_over(self, left: Callable[[], int]) -> None:
        """After loading a checkpoint, since a killed run may have been charged for the rest of its steps."""
        if isinstance(self.optimizer, AutomaticAdam) and self.bookkeeper.plan.steps and not left():
            self.optimizer.load_average()

    @property
    def sampler(self) -> Sampler:
        return self.mechanism.sampler

    def catch_up(self) -> None:
        """Take in what the ledger file holds of this engine's steps. On several ranks, all must call it together."""
        self.bookkeeper.catch_up()
        if self.sampler.ranks.size > 1:
            self.ledger.merge(Ledger.from_dict(self.sampler.ranks.gather(self.ledger.to_dict())[0]))

    def stored(self) -> dict[str, Any]:
        """For a checkpoint, beside the ledger."""
        return {"commitment": asdict(self.entry.commitment)} if self.entry.commitment else {}

    def continues(self, stored: dict[str, Any]) -> None:
        """A checkpoint has been loaded. The report lists its entries before this run's."""
        if "commitment" in stored:
            self.bookkeeper.take_over(Commitment(**stored["commitment"]))
        if not self.entry.steps:
            self.ledger.entries[self.entry.id] = self.ledger.entries.pop(self.entry.id)

    def steps_left(self) -> int:
        """Of the plan. One that was cut short in a shuffled epoch or a banded round has paid for all of it."""
        sampling, turn = self.sampler.sampling, self.sampler.turn
        per_use = sampling.steps_per_use(self.sampler.batches_per_epoch)
        return self.bookkeeper.steps_left(per_use, -turn % sampling.bands)
