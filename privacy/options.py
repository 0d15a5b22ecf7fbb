"""The optional arguments that `private_steps` and both `make_private` methods share."""

from dataclasses import dataclass, fields
from typing import Any

import torch

from privacy._moved import forwarder
from privacy.errors import PrivacyError, require_choice, require_count
from privacy.optim.disk import DiSK


@dataclass(frozen=True, repr=False)
class Options:
    """`PrivacyEngine.make_private` says what each means."""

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
    criterion: Any = None
    grad_sample_mode: str = "hooks"
    wrap_model: bool = True
    rand_on_empty: bool = False

    def __post_init__(self) -> None:
        require_choice("loss_reduction", self.loss_reduction, ["mean", "sum"])
        require_choice("grad_sample_mode", self.grad_sample_mode, ["hooks", "functorch", "ew", "ghost"])
        if not isinstance(self.denoiser, DiSK | None):
            raise PrivacyError(f"denoiser must be DiSK(...) or None; got {self.denoiser!r}.")
        if not isinstance(self.diagnostics, bool):
            raise PrivacyError(f"diagnostics must be True or False; got {self.diagnostics!r}.")

    @classmethod
    def parse(cls, arguments: dict[str, Any]) -> "Options":
        """From those of a call's `arguments` that are options."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})

    def seed(self) -> int | None:
        if self.noise_generator is None:
            given = self.insecure_noise_seed
            return None if given is None else require_count("insecure_noise_seed", given, least=0)
        if self.insecure_noise_seed is not None:
            raise PrivacyError("Give noise_generator or insecure_noise_seed, not both.")
        drawn = torch.randint(256, (16,), generator=self.noise_generator, device=self.noise_generator.device)
        return int.from_bytes(drawn.tolist())


__getattr__ = forwarder(__name__)
