"""The optional arguments that `private_steps` and both `make_private` methods share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, TypedDict

import torch

from privacy import _opacus_names
from privacy._moved import forwarder
from privacy.errors import PrivacyError, require_choice, require_count, require_positive
from privacy.noisy_means import NoisyMean
from privacy.optim.adaptive_clipping import AdaptiveClipping
from privacy.optim.disk import DiSK


class OpacusClipping(TypedDict, total=False):
    """Opacus's arguments for `clipping="adaptive"`. `AdaptiveClipping` starts with the same settings, in this order."""

    target_unclipped_quantile: float
    clipbound_learning_rate: float
    unclipped_num_std: float
    min_clipbound: float
    max_clipbound: float


@dataclass(frozen=True, repr=False)
class Options:
    """`PrivacyEngine.make_private` says what each means."""

    denoiser: DiSK | None = None
    bands: int | str | Sequence[float] | None = None
    noisy_means: Mapping[str, NoisyMean] | None = None
    user_ids: Any = None
    diagnostics: bool = False
    clipping: str | AdaptiveClipping | None = None
    loss_reduction: str = "mean"
    poisson_sampling: bool = True
    batch_first: bool = True
    insecure_noise_seed: int | None = None
    noise_generator: torch.Generator | None = None
    criterion: Any = None
    grad_sample_mode: str = "hooks"
    wrap_model: bool = True
    rand_on_empty: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        require_choice("loss_reduction", self.loss_reduction, ["mean", "sum"])
        require_choice("grad_sample_mode", self.grad_sample_mode, ["hooks", "functorch", "ew", "ghost"])
        if not isinstance(self.denoiser, DiSK | None):
            raise PrivacyError(f"denoiser must be DiSK(...) or None; got {self.denoiser!r}.")
        if isinstance(self.bands, list | tuple):
            if not all(isinstance(one, Real) and math.isfinite(one) for one in self.bands):
                raise PrivacyError("The coefficients in bands must be finite numbers.")
            require_positive("The first coefficient in bands", next(iter(self.bands), None))
        elif self.bands not in (None, "auto"):
            require_count('bands, unless it is "auto",', self.bands)
        if not isinstance(self.clipping, AdaptiveClipping | None):
            require_choice("clipping", self.clipping, ["flat", "per_layer", "automatic", "adaptive"])
        means = self.noisy_means or {}
        if not (isinstance(means, Mapping) and all(isinstance(one, NoisyMean) for one in means.values())):
            raise PrivacyError('noisy_means must give a NoisyMean for each name, as in {"loss": NoisyMean(0, 5)}.')
        if not isinstance(self.diagnostics, bool):
            raise PrivacyError(f"diagnostics must be True or False; got {self.diagnostics!r}.")

    @classmethod
    def parse(cls, arguments: dict[str, Any]) -> "Options":
        """From those of a call's `arguments` that are options."""
        given = {field.name: arguments[field.name] for field in fields(cls) if field.name in arguments}
        names = dict(zip(OpacusClipping.__annotations__, (one.name for one in fields(AdaptiveClipping)), strict=False))
        for name in (opacus := arguments.get("opacus_clipping", {})):
            if name in _opacus_names.ARGUMENTS:
                raise TypeError(_opacus_names.replacement(_opacus_names.ARGUMENTS, name))
            if name not in names:
                raise TypeError(f"got an unexpected keyword argument {name!r}")
            if given.get("clipping") != "adaptive":
                raise PrivacyError(f'{name} goes with clipping="adaptive".')
        if given.get("clipping") == "adaptive":
            given["clipping"] = AdaptiveClipping(**{names[name]: value for name, value in opacus.items()})
        return cls(**given)

    @property
    def band_count(self) -> int:
        """Once "auto" has been replaced."""
        return len(self.bands) if isinstance(self.bands, Sequence) else self.bands or 1

    def seed(self) -> int | None:
        if self.noise_generator is None:
            given = self.insecure_noise_seed
            return None if given is None else require_count("insecure_noise_seed", given, least=0)
        if self.insecure_noise_seed is not None:
            raise PrivacyError("Give noise_generator or insecure_noise_seed, not both.")
        drawn = torch.randint(256, (16,), generator=self.noise_generator, device=self.noise_generator.device)
        return int.from_bytes(drawn.tolist())


__getattr__ = forwarder(__name__)
