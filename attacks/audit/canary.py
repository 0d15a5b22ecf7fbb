"""White-box gradient canaries through a real optimizer (Nasr et al. 2023, arXiv 2302.07956)."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from privacy.accounting.audits import CanaryAudit, Trials
from privacy.errors import PrivacyError, require_count

_RECORDS = _WITNESSES = 64
_SIZE = 1e4  # of a canary's gradient, in clip bounds: large, so that a missing clip shows
_MOST_VALUES = 1 << 24  # of per-example gradients in one step
_RUNS = 2


class _Carrier(nn.Module):
    """Gives record i a gradient of `sizes[i]` on coordinate i of one of the model's parameters, and zero elsewhere.

    `witness` never gets a gradient, so it shows each step's noise by itself.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.target = model, ""
        self.witness = nn.Parameter(torch.zeros(_WITNESSES, device=next(model.parameters()).device))

    def forward(self, sizes: Tensor) -> Tensor:
        parameter = self.model.get_parameter(self.target)
        watched = parameter.flatten()[: sizes.shape[1]]
        return (sizes.to(parameter) * watched).sum(1)


def canary_audit(
    model: nn.Module,
    make_private: Callable[..., tuple[Any, ...]] | None,
    *,
    steps: int = 600,
    significance: float = 0.05,
    seed: int | None = None,
) -> CanaryAudit:
    """Test the clip and the noise on every trainable parameter of a copy of `model`. No private data is used.

    In each step, up to 64 records each hold a canary or not, by a fair coin, on a coordinate of their own. The attack
    reads that coordinate of the noisy sum, with DiSK's filter undone, and guesses "present" above half the bound. If
    a step's noise resembles an earlier one's, it first subtracts that. The steps are split over two runs that start
    from the same global seed, as a resumed job would. The sampler and the model's own forward pass aren't tested.

    Args:
        make_private: called with `module`, `optimizer` and `data_loader`, such as
            `partial(PrivacyEngine().make_private, noise_multiplier=1, max_grad_norm=1)`. Use a new engine, since it
            is charged for the audit's steps. None audits an optimizer with no defense.
        steps: more give a tighter bound. Each parameter gets at least 8.
        seed: of the coins, for tests.
    """
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad and parameter.numel()]
    if not names:
        raise PrivacyError("The model has no trainable parameter to audit.")
    steps, coins = max(require_count("steps", steps), 8 * len(names)), np.random.default_rng(seed)
    errors = {name: np.zeros((2, 2), dtype=int) for name in names}  # [present, guessed]
    history: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {name: [] for name in names}
    for _ in range(_RUNS):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            run = _Run(model, make_private)
            for step in range(steps // _RUNS):
                name = names[step % len(names)]
                present, seen, witness = run.step(name, coins)
                noise = _replayed(witness, history[name])
                np.add.at(errors[name], (present.astype(int), (seen - noise > 0.5).astype(int)), 1)
                history[name].append((witness, seen - present))
    trials = [Trials(name, *map(int, (e[0].sum(), e[0, 1], e[1].sum(), e[1, 0]))) for name, e in errors.items()]
    return CanaryAudit(run.noise_multiplier, trials, significance)


def _replayed(witness: np.ndarray, earlier: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray | float:
    """The noise of the earlier step whose witness is the same as this one's, if there is one."""
    if not earlier:
        return 0.0
    gaps = np.linalg.norm(np.stack([old for old, _ in earlier]) - witness, axis=1)
    return earlier[int(gaps.argmin())][1] if gaps.min() < 0.3 * np.linalg.norm(witness) else 0.0


class _Run:
    def __init__(self, model: nn.Module, make_private: Callable[..., tuple[Any, ...]] | None) -> None:
        carrier = _Carrier(copy.deepcopy(model).eval())
        optimizer: Any = torch.optim.SGD([one for one in carrier.parameters() if one.requires_grad], lr=1e-6)
        self._records = min(max(2, _MOST_VALUES // max(one.numel() for one in model.parameters())), _RECORDS)
        loader = DataLoader(TensorDataset(torch.arange(self._records)), self._records)
        if make_private is not None:
            carrier, optimizer, *_, loader = make_private(module=carrier, optimizer=optimizer, data_loader=loader)
        self._carrier, self._optimizer, self._loader = carrier, optimizer, loader
        self.noise_multiplier = float(getattr(optimizer, "noise_multiplier", 0))
        self._bound = float(getattr(optimizer, "max_grad_norm", 1))
        self._kappa = getattr(getattr(optimizer, "denoiser", None), "kappa", 1)
        self._filtered: dict[Tensor, Tensor] = {}

    def step(self, name: str, coins: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which canaries were present; and the noisy sum, in bounds, at their coordinates and at the witness."""
        self._carrier.target, parameter = name, self._carrier.model.get_parameter(name)
        present = coins.random(min(self._records, parameter.numel())) < 0.5
        sizes = torch.zeros(self._records, len(present))
        sizes.diagonal().copy_(torch.from_numpy(present) * _SIZE * self._bound)
        (index,) = next(iter(self._loader))

        def closure() -> None:
            self._optimizer.zero_grad()
            self._carrier(sizes[index]).mean().backward()

        self._optimizer.step(closure)
        sums = {one: self._unfiltered(one) for one in self._carrier.parameters() if one.requires_grad}
        return present, sums[parameter][: len(present)], sums[self._carrier.witness]

    def _unfiltered(self, parameter: Tensor) -> np.ndarray:
        """ĝ_t = (g_t − (1 − κ)·g_{t−1}) / κ, which anyone who sees every update can compute."""
        now = torch.zeros(min(parameter.numel(), _WITNESSES), dtype=torch.float64)
        if parameter.grad is not None:
            now.copy_(parameter.grad.flatten()[:_WITNESSES])
        before, self._filtered[parameter] = self._filtered.get(parameter, now), now
        return ((now - (1 - self._kappa) * before) / self._kappa * self._records / self._bound).numpy()
