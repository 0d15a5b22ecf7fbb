"""Statistic teachers for tables: a mixture of independent columns, fitted to noisy marginals."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from generative.dataset import Private

_COMPONENTS, _STEPS, _OWN_SHARE = 240, 600, 0.5


@dataclass(frozen=True)
class Products:
    """Component k is in `cells[k]`. `chances[k]` holds each column's distribution, side by side, of `widths` codes."""

    cells: Tensor
    weights: Tensor
    chances: Tensor
    widths: Tensor

    def draw(self, component: int, count: int, keeps_missing: list[bool], generator: torch.Generator) -> Tensor:
        columns = zip(self.chances[component].split(self.widths.tolist()), keeps_missing, strict=True)
        chances = [own[: None if keeps else -1] + 1e-30 for own, keeps in columns]
        return torch.stack([torch.multinomial(own, count, True, generator=generator) for own in chances], 1)

    def log_likelihoods(self, codes: Tensor) -> Tensor:
        logs = (self.chances + 1e-4).log().T.split(self.widths.tolist())
        return sum((own[column] for own, column in zip(logs, codes.T, strict=True)), torch.zeros(()))


class _Pairs(Sequence[tuple[np.ndarray, int]]):
    """Each pair of columns as one, made when it is asked for."""

    def __init__(self, columns: np.ndarray, widths: list[int]) -> None:
        self._columns, self._widths, self.pairs = columns, widths, list(itertools.combinations(range(len(widths)), 2))

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, number: Any) -> Any:
        a, b = self.pairs[number]
        return self._columns[a] * self._widths[b] + self._columns[b], self._widths[a] * self._widths[b]


def fit(data: Private, widths: list[int], components: int | None, generator: torch.Generator) -> Products:
    """One release holds each column within each cell, and another every pair of columns."""
    columns, count, ends = data.values.T.contiguous().numpy(), len(data.sizes), np.cumsum([0, *widths])
    pairs = _Pairs(columns, widths)
    tables = [(data.cells * width + column, count * width) for column, width in zip(columns, widths, strict=True)]
    own, own_weight = _shares(data, tables, _OWN_SHARE if pairs else 1)
    within = torch.cat([table.view(count, -1) for table in own], 1)
    between, seen, pair_weight = torch.zeros(ends[-1], ends[-1]), torch.zeros(ends[-1], ends[-1]), 0.0
    if pairs:
        found, pair_weight = _shares(data, pairs, 1 - _OWN_SHARE)
        for (a, b), table in zip(pairs.pairs, found, strict=True):
            place = slice(*ends[a : a + 2]), slice(*ends[b : b + 2])
            between[place], seen[place] = table.view(widths[a], -1), 1

    sizes = torch.from_numpy(data.sizes).float()
    each = (_COMPONENTS * sizes.sqrt() / sizes.sqrt().sum()).ceil().long() if components is None else components
    cells = torch.arange(count).repeat_interleave(each)
    logits = within.clamp(min=1e-3 / count).log()[cells] + 0.5 * torch.randn(len(cells), ends[-1], generator=generator)
    mix = (own[0].view(count, -1).sum(1).clamp(min=1e-3) / each).log()[cells]
    optimizer = torch.optim.Adam([logits.requires_grad_(), mix.requires_grad_()], 0.1, eps=1e-12)
    for _ in range(_STEPS):
        with torch.enable_grad():
            chances, weights = torch.cat([part.softmax(1) for part in logits.split(widths, 1)], 1), mix.softmax(0)
            weighted = chances * weights[:, None]
            loss = (torch.zeros_like(within).index_add(0, cells, weighted) - within).square().sum()
            loss = loss + pair_weight / own_weight * ((weighted.T @ chances - between) * seen).square().sum()
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()
    return Products(cells, weights.detach(), chances.detach(), torch.tensor(widths))


def _shares(data: Private, tables: Sequence[tuple[np.ndarray, int]], share: float) -> tuple[list[Tensor], float]:
    """Noisy tables that each add up to about 1, and their precision, up to a factor."""
    noisy = data.aggregator.histograms(data.shards, tables, data.weights, share * data.budget)
    total = np.average([table.sum() for table in noisy], weights=[1 / len(table) for table in noisy])
    total = max(total, data.aggregator.deviation(share * data.budget, 1), 1e-9)
    return [torch.from_numpy(table / total).float() for table in noisy], share * total**2
