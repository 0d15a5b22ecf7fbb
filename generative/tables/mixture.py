"""A mixture of product distributions, and its fit to noisy marginals. Fitting reads no record, and costs no privacy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

_RATE = 0.25


@dataclass(frozen=True)
class Mixture:
    """`chances[k]` holds component k's distribution of each variable, side by side, over `widths` bins."""

    weights: np.ndarray
    chances: np.ndarray
    widths: np.ndarray

    @cached_property
    def parts(self) -> list[np.ndarray]:
        return np.split(self.chances, np.cumsum(self.widths)[:-1], 1)

    def marginal(self, variables: Sequence[int]) -> np.ndarray:
        joint = self.weights[:, None]
        for one in variables[:-1]:
            joint = (joint[:, :, None] * self.parts[one][:, None]).reshape(len(joint), -1)
        return (joint.T @ self.parts[variables[-1]]).reshape(self.widths[list(variables)])


@dataclass(frozen=True, eq=False)
class Query:
    """A histogram over one to three variables, in which each row is in one cell.

    `groups` maps each variable's bins to wider ones. For a pair, `pools` may merge the cells that this gives.
    """

    variables: tuple[int, ...]
    groups: tuple[np.ndarray, ...]
    pools: np.ndarray | None = None

    @cached_property
    def shape(self) -> list[int]:
        return [int(own.max()) + 1 for own in self.groups]

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.pools is None else int(self.pools.max()) + 1

    def cells(self, bins: Sequence[np.ndarray]) -> np.ndarray:
        """The cell of each row, from its bin of each of the query's variables."""
        found = np.ravel_multi_index([own[one] for own, one in zip(self.groups, bins, strict=True)], self.shape)
        return found if self.pools is None else self.pools[found]

    @cached_property
    def of_table(self) -> np.ndarray:
        """The cell of each entry of the variables' full table, row by row."""
        return self.cells(np.ix_(*(np.arange(len(own)) for own in self.groups))).ravel()

    def pooled(self, table: np.ndarray) -> np.ndarray:
        return np.bincount(self.of_table, table.ravel(), self.size)


@dataclass(frozen=True)
class Measurement:
    query: Query
    counts: np.ndarray
    variances: np.ndarray


def total(measurements: Sequence[Measurement]) -> float:
    """The number of rows, as all the measurements together put it."""
    sums, variances = np.array([(one.counts.sum(), one.variances.sum()) for one in measurements]).T
    return max(float(np.average(sums, weights=1 / variances)), 1.0)


class Fit:
    """Weighted least squares, plus `strength` times the information that the component gives of each variable. That
    term keeps variables independent unless the measurements say otherwise, as a maximum-entropy fit would.

    `singles` has one measurement for each variable.
    """

    def __init__(self, singles: list[Measurement], components: int, strength: float, seed: int) -> None:
        self.measurements, self._singles, self._strength = list(singles), len(singles), strength
        self._widths = [len(one.counts) for one in singles]
        self._starts = np.cumsum([0, *self._widths])
        self._variable = torch.from_numpy(np.repeat(np.arange(len(singles)), self._widths))
        counts = np.concatenate([one.counts.clip(np.sqrt(one.variances) / 10) for one in singles])
        self._shared = torch.from_numpy(np.log(counts / total(singles))).float()[:, None].requires_grad_()
        self._logits = torch.randn(len(counts), components, generator=torch.Generator().manual_seed(seed))
        self._mix = torch.zeros(components, requires_grad=True)
        groups = [{"params": [self._logits.requires_grad_()]}, {"params": [self._shared, self._mix]}]
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-12, fused=True)

    def mixture(self) -> Mixture:
        chances, weights = (one.detach().numpy() for one in self._distribution())
        return Mixture(weights, np.ascontiguousarray(chances.T), np.array(self._widths))

    @torch.enable_grad()
    def improve(self, steps: int) -> None:
        rows, pairs = total(self.measurements), [one for one in self.measurements if len(one.query.variables) == 2]
        triples = [one for one in self.measurements if len(one.query.variables) == 3]
        ordered = [*self.measurements[: self._singles], *pairs, *triples]
        wanted = torch.from_numpy(np.concatenate([one.counts for one in ordered]) / rows).float()
        precisions = torch.from_numpy(rows**2 / np.concatenate([one.variances for one in ordered])).float()
        entries, cells, size = self._places(pairs)
        views = {
            (variable, len(set(own))): torch.eye(own.max() + 1)[:, own]
            for one in triples
            for variable, own in zip(one.query.variables, one.query.groups, strict=True)
        }
        for step in range(steps):
            for group, rate in zip(self._optimizer.param_groups, (_RATE, _RATE / 4), strict=True):
                group["lr"] = rate * min(1, 2.05 - 2 * step / steps)
            chances, weights = self._distribution()
            parts, weighted = chances.split(self._widths), chances * weights
            found = [singles := weighted.sum(1)]
            found.append(torch.zeros(size).index_add(0, cells, (weighted @ chances.T).flatten()[entries]))
            seen = {
                key: one @ parts[key[0]] if len(one) < one.shape[1] else parts[key[0]] for key, one in views.items()
            }
            for one in triples:
                a, b, c = (seen[key] for key in zip(one.query.variables, one.query.shape, strict=True))
                found.append((((a * weights)[:, None] * b).flatten(0, 1) @ c.T).flatten())
            loss = (precisions * (torch.cat(found) - wanted).square()).sum() / 2
            information = (weighted * (chances / singles[:, None] + 1e-12).log()).sum()
            loss = loss + self._strength * (information + (weights * (len(weights) * weights).log()).sum())
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()

    def _distribution(self) -> tuple[Tensor, Tensor]:
        odds = (self._logits + self._shared).clamp(-30, 30).exp()
        sums = torch.zeros(len(self._widths), odds.shape[1]).index_add(0, self._variable, odds)
        return odds / sums.index_select(0, self._variable), self._mix.clamp(-20, 20).softmax(0)

    def _places(self, pairs: list[Measurement]) -> tuple[Tensor, Tensor, int]:
        """Which entry of the matrix of all pairs of bins adds to which of the measured cells, and their number."""
        entries, cells, size = [np.zeros(0, int)], [np.zeros(0, int)], 0
        for one in pairs:
            a, b = (np.arange(*self._starts[variable : variable + 2]) for variable in one.query.variables)
            entries.append((a[:, None] * self._starts[-1] + b).ravel())
            cells.append(size + one.query.of_table)
            size += one.query.size
        return torch.from_numpy(np.concatenate(entries)), torch.from_numpy(np.concatenate(cells)), size
