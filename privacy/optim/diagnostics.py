"""What clipping did in one step, for choosing the bound. None of it carries noise."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Diagnostics:
    """Not private. Of this rank's examples: `zeroed` had a NaN or an infinity, and the rest count in the others."""

    examples: int
    zeroed: int
    share_clipped: float
    median_norm: float

    @classmethod
    def of(cls, parts: list[tuple[Tensor, Tensor]]) -> "Diagnostics":
        parts = parts or [(torch.empty(0), torch.empty(0).bool())]
        norms, clipped = (torch.cat([part[side].cpu() for part in parts]) for side in (0, 1))
        if not (usable := norms.isfinite()).any():
            return cls(len(norms), len(norms), math.nan, math.nan)
        share, median = float(clipped[usable].double().mean()), float(norms[usable].median())
        return cls(len(norms), int((~usable).sum()), share, median)

    def __repr__(self) -> str:
        return f"Diagnostics(NOT PRIVATE: {', '.join(f'{key}={value:.4g}' for key, value in vars(self).items())})"
