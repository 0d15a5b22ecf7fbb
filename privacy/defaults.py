"""What the engine chooses where the user leaves `optimizer`, `max_grad_norm` or the number of bands to it.

Every choice follows from public things: the sizes, the target ε and the initial weights. No record is looked at.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from privacy.accounting.events import Analysis
from privacy.accounting.ledger import Sampling
from privacy.accounting.planning import Target, calibrate_noise_multiplier
from privacy.core.randomness import Randomness
from privacy.core.sampler import Sampler
from privacy.errors import PrivacyError
from privacy.optim import band_design
from privacy.optim.adaptive_clipping import AdaptiveClipping
from privacy.optim.automatic import AutomaticAdam
from privacy.options import Options
from privacy.run import Budget, Run

_CLIPPING = AdaptiveClipping(quantile=0.4, hold_at=1.0)
_FIRST_BOUND = 1.0
_CHOSEN = "Chosen settings"


@dataclass(frozen=True)
class Completed:
    """A call's arguments, with nothing left open. `steps` is 0 if the length is."""

    optimizer: Optimizer
    max_grad_norm: float | Sequence[float]
    options: Options
    steps: int
    has_choices: bool

    def announce(self, run: Run, quiet: bool) -> None:
        """In the report, and on stderr."""
        if not self.has_choices:
            return
        entry, adaptive = run.entry, self.options.clipping
        clipping = f"a bound of {run.max_grad_norm:g}"
        if isinstance(adaptive, AdaptiveClipping):
            clipping = (
                f"a bound that starts at {run.max_grad_norm:g} and follows the norms' {adaptive.quantile:g} quantile"
            )
        bands = f"{entry.sampling.bands} bands" if entry.sampling.bands > 1 else "no bands"
        rest = f"{clipping}; {entry.denoiser or 'no denoiser'}; {bands}"

        def describe(*_: Any) -> None:
            chosen = f"{self.optimizer.description}; " if isinstance(self.optimizer, AutomaticAdam) else ""
            is_new, entry.settings[_CHOSEN] = entry.settings.get(_CHOSEN) != chosen + rest, chosen + rest
            if is_new and not quiet and run.sampler.ranks.rank == 0:
                print(f"Private training uses {chosen}{rest}.", file=sys.stderr)

        describe()
        if isinstance(self.optimizer, AutomaticAdam):  # a checkpoint brings its own rates
            self.optimizer.register_load_state_dict_post_hook(describe)


def complete(
    module: nn.Module,
    optimizer: Optimizer | None,
    loader: DataLoader[Any],
    max_grad_norm: float | Sequence[float] | None,
    options: Options,
    budget: Budget,
    analysis: Analysis,
) -> Completed:
    if not isinstance(module, nn.Module):
        raise PrivacyError("module must be a torch.nn.Module.")
    is_automatic = optimizer is None or isinstance(optimizer, AutomaticAdam)
    has_choices = optimizer is None or max_grad_norm is None or options.bands == "auto"
    sampler = Sampler(loader, Randomness(lambda: 0), poisson=options.poisson_sampling, user_ids=options.user_ids)
    steps, target = budget.length(sampler), budget.target(analysis)
    if optimizer is None and not steps:
        raise PrivacyError("The learning rates follow from the length of the run. Give steps, or an optimizer.")
    weights = sum(one.numel() for one in module.parameters() if one.requires_grad and not is_lazy(one))
    if optimizer is None and (not weights or any(map(is_lazy, module.parameters()))):
        raise PrivacyError(
            "The model has no trainable parameter, or has lazy ones. Run it once first, on made-up input."
        )
    can_choose_bands = target is not None and options.poisson_sampling
    if options.bands == "auto" and not can_choose_bands:
        raise PrivacyError(
            'bands="auto" needs a target_epsilon and poisson_sampling. Give those, or a number of bands.'
        )
    if target and can_choose_bands and (options.bands == "auto" or (options.bands is None and is_automatic)):
        options = replace(options, bands=_band_count(sampler.sampling, steps, target, max(1, weights)))
    if target and not isinstance(options.bands, list | tuple) and 1 < options.band_count <= len(sampler.records):
        options = replace(options, bands=band_design.coefficients(options.band_count, steps).tolist())
    if max_grad_norm is None:
        options, max_grad_norm = replace(options, clipping=options.clipping or _CLIPPING), _FIRST_BOUND
    if optimizer is None:
        optimizer = AutomaticAdam(module, steps, options.band_count)
    return Completed(optimizer, max_grad_norm, options, steps, has_choices)


def _band_count(sampling: Sampling, steps: int, target: Target, weights: int) -> int:
    """What the engine has spent before plays no part, so a resumed run gets the same count."""

    def noise_multiplier(bands: int) -> float:
        banded = replace(sampling, scheme="banded" if bands > 1 else "poisson", bands=bands)
        return calibrate_noise_multiplier([banded.event(1.0, -(-steps // bands))], target)

    return band_design.best_count(noise_multiplier, sampling.dataset_size // sampling.batch_size, steps, weights)
