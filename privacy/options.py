"""The optional arguments of `make_private`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor

from privacy.errors import PrivacyError, require_choice, require_count
from privacy.optim.disk import DiSK

_MODES = ["hooks", "functorch", "ew", "ghost"]


class Options(TypedDict, total=False):
    """The optional arguments of both `make_private` methods. `Chosen` gives their defaults."""

    denoiser: DiSK | None
    bands: int
    user_ids: Any
    diagnostics: bool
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
class Chosen:
    denoiser: DiSK | None = None
    bands: int = 1
    user_ids: Any = None
    diagnostics: bool = False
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
    def parse(cls, given: Options) -> "Chosen":
        if unknown := sorted(set(given) - set(Options.__annotations__)):
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"Unexpected keyword argument {', '.join(unknown)}. The optional ones are {known}.")
        options = cls(**given)
        require_choice("loss_reduction", options.loss_reduction, ["mean", "sum"])
        require_choice("grad_sample_mode", options.grad_sample_mode, _MODES)
        if not isinstance(options.denoiser, DiSK | None):
            raise PrivacyError(f"denoiser must be DiSK(...) or None; got {options.denoiser!r}.")
        if not isinstance(options.diagnostics, bool):
            raise PrivacyError(f"diagnostics must be True or False; got {options.diagnostics!r}.")
        return options

    def seed(self) -> int | None:
        if self.noise_generator is None:
            given = self.insecure_noise_seed
            return None if given is None else require_count("insecure_noise_seed", given, least=0)
        if self.insecure_noise_seed is not None:
            raise PrivacyError("Give noise_generator or insecure_noise_seed, not both.")
        drawn = torch.randint(256, (16,), generator=self.noise_generator, device=self.noise_generator.device)
        return int.from_bytes(drawn.tolist())
