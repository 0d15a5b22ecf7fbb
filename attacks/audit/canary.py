"""White-box gradient canaries through a real optimizer (Nasr et al. 2023, arXiv 2302.07956)."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.signal import lfilter
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from privacy.accounting.audits import CanaryAudit, Trials
from privacy.errors import PrivacyError, require_count

_RECORDS = _WITNESSES = 64
_SIZE = 1e4  # of a canary's gradient, in clip bounds: large, so that a missing clip shows
_RUNS = 2
_LEAST_TRIALS = 256
_ALL = "every parameter at once"


class _Carrier(nn.Module):
    """Gives record i a gradient of `sizes[i]` on coordinate i of each parameter in `targets`, and zero elsewhere.

    A parameter is reached through the operation that its kind of layer uses, so that the same clipping code runs.
    `witness` never gets a gradient, so it shows each step's noise by itself.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.targets = model, list[str]()
        self.witness = nn.Parameter(torch.zeros(_WITNESSES, device=next(model.parameters()).device))

    def forward(self, sizes: Tensor, records: Tensor) -> Tensor:
        return sum((self._reach(name, sizes, records) for name in self.targets), torch.zeros(()))

    def _reach(self, name: str, sizes: Tensor, records: Tensor) -> Tensor:
        weight = self.model.get_parameter(name)
        rows, columns = (
            (weight.shape[0], weight.numel() // weight.shape[0]) if 2 <= weight.ndim <= 5 else (1, weight.numel())
        )
        records = records.to(weight.device)
        sizes, records = sizes.to(weight) * (records < weight.numel()), records % weight.numel()
        row, column = F.one_hot(records // columns, rows).to(weight), F.one_hot(records % columns, columns).to(weight)
        if isinstance(self.model.get_submodule(name.rpartition(".")[0]), nn.Embedding):
            return (F.embedding(records // columns, weight) * column).sum(1) * sizes
        if weight.ndim == 2:  # in two halves, so that the norm has cross terms
            return (F.linear(torch.stack([column, column], 1) / 2, weight).sum(1) * row).sum(1) * sizes
        if 3 <= weight.ndim <= 5:
            convolve = getattr(F, f"conv{weight.ndim - 2}d")
            return (convolve(column.view(-1, *weight.shape[1:]), weight).flatten(1) * row).sum(1) * sizes
        return (column.view(-1, *weight.shape) * weight).reshape(len(sizes), -1).sum(1) * sizes


def canary_audit(
    model: nn.Module,
    make_private: Callable[..., tuple[Any, ...]] | None = None,
    *,
    private_steps: Callable[..., Any] | None = None,
    steps: int = 600,
    significance: float = 0.05,
    seed: int | None = None,
) -> CanaryAudit:
    """Test the clip and the noise on every trainable parameter of a copy of `model`. No private data is used.

    In each step, up to 64 records each hold a canary or not, by a fair coin, on a coordinate of their own: in one
    parameter, or in all of them at once. The attack reads that coordinate of the noisy sum, with DiSK's filter undone,
    and guesses "present" above half the bound. If a step's noise resembles an earlier one's, it first subtracts that.
    The steps are split over two runs that start from the same global seed, as a resumed job would. The sampler and the
    model's own forward pass aren't tested.

    With banded noise, a trial is a round of `bands` steps, in which each record is drawn once. The attack undoes the
    correlation, and is told at which step the record came. Give `bands` as a keyword of the `partial`.
    An adaptive bound is put back after each step.

    Args:
        make_private: called with `module`, `optimizer` and `data_loader`, such as
            `partial(PrivacyEngine().make_private, noise_multiplier=1, max_grad_norm=1)`. Use a new engine, since it
            is charged for the audit's steps. None audits an optimizer with no defense.
        private_steps: in place of `make_private`, such as `partial(PrivacyEngine().private_steps, ...)` with the same
            settings, to audit the engine's own loop.
        steps: more give a tighter bound. More are taken where a parameter would get under 256 trials.
        seed: of the coins, for tests.
    """
    if make_private and private_steps:
        raise PrivacyError("Give make_private or private_steps, not both.")
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad and parameter.numel()]
    if not names:
        raise PrivacyError("The model has no trainable parameter to audit.")
    targets = {name: [name] for name in names} | {_ALL: names}
    given = getattr(make_private or private_steps, "keywords", {}).get("bands") or 1
    if given == "auto":
        raise PrivacyError("An audit has a plan of its own, so give it the run's: bands=steps.band_coefficients.")
    bands = len(given) if isinstance(given, list | tuple) else require_count("bands", given)
    even, coins = require_count("steps", steps) // bands // len(targets), np.random.default_rng(seed)
    schedule = []
    for name, parts in targets.items():
        each = min(_RECORDS, max(model.get_parameter(part).numel() for part in parts))
        schedule += [name] * math.ceil(max(even, _LEAST_TRIALS / each) / _RUNS)
    errors = {name: np.zeros((2, 2), dtype=int) for name in targets}  # [present, guessed]
    history: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {name: [] for name in targets}
    for _ in range(_RUNS):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            run = _Run(model, make_private, private_steps, len(schedule), bands)
            rounds = run.rounds([targets[name] for name in schedule], coins)
            for name, (present, seen, witness) in zip(schedule, rounds, strict=True):
                noise = _replayed(witness, history[name])
                np.add.at(errors[name], (present.astype(int), (seen - noise > 0.5).astype(int)), 1)
                history[name].append((witness, seen - present))
    trials = [Trials(name, *map(int, (e[0].sum(), e[0, 1], e[1].sum(), e[1, 0]))) for name, e in errors.items()]
    return CanaryAudit(
        run.noise_multiplier, trials, significance, run.clipping, repr(run.denoiser) if run.denoiser else None, bands
    )


def _replayed(witness: np.ndarray, earlier: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray | float:
    """The noise of the earlier step whose witness is the same as this one's, if there is one."""
    if not earlier:
        return 0.0
    gaps = np.linalg.norm(np.stack([old for old, _ in earlier]) - witness, axis=1)
    return earlier[int(gaps.argmin())][1] if gaps.min() < 0.3 * np.linalg.norm(witness) else 0.0


class _Records(Dataset[tuple[Tensor]]):
    """The first 64 may hold canaries. With bands, the others fill the batches.

    Each holds its number in a matrix, since beside a graph network the engine refuses bare numbers, as nodes.
    """

    def __init__(self, bands: int) -> None:
        self._size, self.read = _RECORDS * bands, set[int]()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> tuple[Tensor]:
        self.read.add(int(index))
        return (torch.tensor([[float(index)]]),)


class _Run:
    def __init__(self, model: nn.Module, make_private: Any, private_steps: Any, rounds: int, bands: int) -> None:
        carrier, self._records = _Carrier(copy.deepcopy(model).eval()), _Records(bands)
        optimizer: Any = torch.optim.SGD([one for one in carrier.parameters() if one.requires_grad], lr=1e-6)
        data = self._records if bands > 1 else TensorDataset(torch.arange(float(_RECORDS)).view(-1, 1, 1))
        loader, self._steps = DataLoader(data, _RECORDS), None
        if make_private is not None:
            carrier, optimizer, *_, loader = make_private(module=carrier, optimizer=optimizer, data_loader=loader)
        elif private_steps is not None:
            given = {"module": carrier, "optimizer": optimizer, "data_loader": loader}
            optimizer = self._steps = private_steps(**given, loss=self._loss, steps=(rounds + (bands > 1)) * bands)
        self._carrier, self._optimizer, self._loader, self._bands = carrier, optimizer, loader, bands
        self.noise_multiplier = float(getattr(optimizer, "noise_multiplier", 0))
        self._bound = float(getattr(optimizer, "max_grad_norm", 1))
        self.clipping, self.denoiser = getattr(optimizer, "clipping", None), getattr(optimizer, "denoiser", None)
        self._kappa = self.denoiser.kappa if self.denoiser else 1
        self._filtered: dict[Tensor, Tensor] = {}
        terms = np.array(getattr(optimizer, "band_coefficients", [1.0]))
        if len(terms) != bands:
            raise PrivacyError(
                "To audit banded noise, give bands as a keyword: partial(engine.make_private, bands=...)."
            )
        self._terms = terms / np.linalg.norm(terms)
        self._sums: deque[dict[Tensor, np.ndarray]] = deque(maxlen=3 * bands)
        self._reads = np.zeros((bands, _RECORDS))  # of each canary's record, by its step in the round

    def rounds(self, schedule: list[list[str]], coins: np.random.Generator) -> Iterator[tuple[np.ndarray, ...]]:
        """For each round, which canaries were present; and the noisy sum, in bounds, along their directions and at the
        witness. With bands, a canary's trace reaches into the next round."""
        waiting: deque[tuple[list[str], np.ndarray]] = deque()
        for names in schedule + schedule[-1:] * (self._bands > 1):
            self._carrier.targets, present = names, coins.random(_RECORDS) < 0.5
            self._sizes = F.pad(torch.from_numpy(present) * _SIZE * self._bound, (0, len(self._records) - _RECORDS))
            for offset in range(self._bands):
                self._step(offset)
            waiting.append((names, present))
            if len(waiting) > (self._bands > 1):
                yield self._seen(*waiting.popleft())

    def _step(self, offset: int) -> None:
        self._records.read.clear()
        if self._steps is not None:
            next(self._steps)
        else:
            batch = next(iter(self._loader))
            self._optimizer.zero_grad()
            self._optimizer.step(lambda: self._loss(self._carrier, batch).backward())
        if self.clipping == "adaptive":
            self._optimizer.max_grad_norm = self._bound
        self._reads[offset, [index for index in self._records.read if index < _RECORDS]] += 1
        self._sums.append({one: self._unfiltered(one) for one in self._carrier.parameters() if one.requires_grad})

    def _seen(self, names: list[str], present: np.ndarray) -> tuple[np.ndarray, ...]:
        total, spanned = np.zeros((2, _RECORDS))
        for values in (self._along_canaries(self._carrier.model.get_parameter(name)) for name in names):
            total[: len(values)] += values
            spanned[: len(values)] += 1
        witness = self._along_canaries(self._carrier.witness)
        return present[spanned > 0], total[spanned > 0] / np.sqrt(spanned[spanned > 0]), witness

    def _along_canaries(self, parameter: Tensor) -> np.ndarray:
        """Multiplied by M, the sums have white noise, and a canary adds M's column from its record's step on."""
        if self._bands == 1:
            return self._sums[-1][parameter]
        white = lfilter(self._terms, 1, np.stack([one[parameter] for one in self._sums]), axis=0)[-2 * self._bands :]
        steps = self._reads.argmax(0)[: white.shape[1]] + np.arange(self._bands)[:, None]
        return self._terms @ np.take_along_axis(white, steps, 0)

    def _loss(self, carrier: nn.Module, batch: list[Tensor]) -> Tensor:
        records = batch[0].flatten().long()
        return carrier(self._sizes.to(records.device)[records], records).mean()

    def _unfiltered(self, parameter: Tensor) -> np.ndarray:
        """ĝ_t = (g_t − (1 − κ)·g_{t−1}) / κ, which anyone who sees every update can compute."""
        now = torch.zeros(min(parameter.numel(), _WITNESSES), dtype=torch.float64)
        if parameter.grad is not None:
            now.copy_(parameter.grad.flatten()[:_WITNESSES])
        before, self._filtered[parameter] = self._filtered.get(parameter, now), now
        return ((now - (1 - self._kappa) * before) / self._kappa * _RECORDS / self._bound).numpy()
