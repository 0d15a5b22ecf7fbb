"""Statistic teachers for images: a mixture of Gaussians in each cell, from noisy means and covariances."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from generative.dataset import Private
from generative.frequencies import Frequencies, usual_radius

MOST_COORDINATES = 1024
_MOST_COMPONENTS = 400
_COARSE = 40  # the coordinates that clusters are told apart by
_ROUNDS = 4
_SHARES = {"cells": 0.02, "clusters": 0.15, "sizes": 0.01, "means": 0.2, "all": 0.12, "cell": 0.25, "component": 0.25}
_ANCHOR = 0.25  # how much of a report goes to counting
_INFLATION = 1.15  # reports are scaled to one norm, which underweights records far from their centre


@dataclass(frozen=True)
class Gaussians:
    """Component k is in `cells[k]`. Its covariance factor is `shared`, refined by its cell's and then by its own."""

    cells: Tensor
    weights: Tensor
    means: Tensor  # [components, coordinates]
    shared: Tensor  # [coordinates, coordinates], whose columns are scaled directions
    bases: Tensor  # [cells, d, d], the same within the first d of those
    cores: Tensor  # [components, e, e], and within the first e of those

    def draw(self, component: int, count: int, generator: torch.Generator) -> Tensor:
        z = torch.randn(count, len(self.shared), generator=generator)
        for factor in (self.cores[component], self.bases[self.cells[component]], self.shared):
            z[:, : len(factor)] = z[:, : len(factor)] @ factor.T
        return self.means[component] + z

    def log_likelihoods(self, coordinates: Tensor) -> Tensor:
        """[records, components], on the coarse coordinates, whose covariances the noise disturbs least."""
        generator, found = torch.Generator().manual_seed(0), []
        coarse = coordinates[:, :_COARSE]
        for component, mean in enumerate(self.means[:, :_COARSE]):
            covariance = self.draw(component, 1000, generator)[:, :_COARSE].T.cov().view(len(mean), -1)
            covariance += (0.1 * covariance.diag().mean() + 1e-4) * torch.eye(len(mean))
            found.append(torch.distributions.MultivariateNormal(mean, covariance).log_prob(coarse))
        return torch.stack(found, 1)


def fit(data: Private, basis: Frequencies, components: int | None, generator: torch.Generator) -> Gaussians:
    """The number of components and the covariances' sizes follow from the noisy counts and the noise."""
    x, radius, noise = data.values, usual_radius(data.values.shape[1]), max(data.noise, 0.06)
    counts = np.full(len(data.sizes), components)
    if components is None:
        counts = (data.sizes / max(500 * data.noise**0.5, 30)).round().clip(1, min(12, _MOST_COMPONENTS // len(counts)))
    scale, counts = max(0.5, noise**-0.25), counts.astype(int)
    centres, cells, sizes, member = _clusters(data, torch.from_numpy(counts), radius, generator)

    start = torch.nn.functional.pad(centres, (0, x.shape[1] - centres.shape[1]))
    shift, doubt = noisy_means(data, member, len(cells), x - start[member], radius, _SHARES["means"])
    signal = (sizes @ (shift**2 - doubt[:, None] ** 2) / sizes.sum()).clamp(min=1e-12)
    means = start + shift * signal / (signal + doubt[:, None] ** 2)

    # Each covariance is measured in its parent's leading directions, and shrunk towards the parent's.
    rest, spreads = x - means[member], basis.spreads[None]
    factors, parents = [], torch.zeros(1, dtype=torch.long)
    levels = [
        (np.zeros(len(x), int), parents, x.shape[1], _SHARES["all"]),
        (data.cells, torch.zeros(len(data.sizes), dtype=torch.long), int(160 * scale), _SHARES["cell"]),
        (member, cells, int(64 * scale), _SHARES["component"]),
    ]
    for depth, (block, parents, width, share) in enumerate(levels):
        prior = spreads[parents, :width]
        turn, spreads = _covariances(data, block, rest := rest[:, :width], prior, share, radius if not depth else None)
        factors.append(turn * spreads[:, None] / (prior[:, :, None] if depth else 1))
        if depth + 1 < len(levels):
            for number, own in enumerate(turn):
                rest[block == number] = rest[block == number] @ own
    return Gaussians(cells, sizes, means, factors[0][0] * _INFLATION**0.5, factors[1], factors[2])


def _clusters(
    data: Private, counts: Tensor, radius: float, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor, np.ndarray]:
    """Private k-means on the coarse coordinates. Returns the centres, their cells and sizes, and each record's own."""
    coarse, own = data.values[:, :_COARSE], torch.from_numpy(data.cells)
    grey = torch.zeros(coarse.shape[1]).index_fill_(0, torch.tensor(0), 2 * radius)
    centres = grey + noisy_means(data, data.cells, len(counts), coarse - grey, radius, _SHARES["cells"])[0]
    cells = torch.arange(len(counts)).repeat_interleave(counts)
    jitter = torch.randn(len(cells), coarse.shape[1], generator=generator) / torch.arange(2, coarse.shape[1] + 2) ** 0.5
    centres = centres[cells] + 0.1 * radius * torch.nn.functional.normalize(jitter)

    def nearest() -> np.ndarray:
        found = torch.zeros(len(coarse), dtype=torch.long)
        for cell in range(len(counts)):
            (options,) = torch.where(cells == cell)
            gaps = torch.cdist(coarse[own == cell], centres[options], compute_mode="donot_use_mm_for_euclid_dist")
            found[own == cell] = options[gaps.argmin(1)]
        return found.numpy()

    for _ in range(_ROUNDS):
        member = nearest()
        shift, noise = noisy_means(
            data, member, len(cells), coarse - centres[member], radius, _SHARES["clusters"] / _ROUNDS
        )
        is_lost = noise * coarse.shape[1] ** 0.5 > radius / 2
        centres = centres + shift * ~is_lost[:, None]
        for lost in torch.where(is_lost)[0]:  # it splits its cell's largest cluster instead
            largest = torch.where(cells == cells[lost], noise, torch.inf).argmin()
            centres[lost] = centres[largest] + 0.02 * radius * torch.nn.functional.normalize(jitter[lost], dim=0)
    member = nearest()
    (sizes,) = data.aggregator.histograms(
        data.shards, [(member, len(cells))], data.weights, _SHARES["sizes"] * data.budget
    )
    return centres, cells, torch.from_numpy(sizes).float().clamp(min=1e-3), member


def noisy_means(
    data: Private, block: np.ndarray, count: int, rest: Tensor, radius: float, share: float
) -> tuple[Tensor, Tensor]:
    """Each block's mean, and the deviation of the noise in its coordinates."""
    anchor, share = _ANCHOR * radius, share * data.budget
    mass, sums = data.aggregator.moments(data.shards, (block, count), rest, data.weights, share, anchor=anchor)
    noise = data.aggregator.deviation(share, data.shards.sensitivity())
    mass = mass.clamp(min=max(2 * noise / anchor, 1e-9))
    return (sums / mass[:, None]).float(), torch.where(mass > 1e-9, noise / mass, radius).float()


def _covariances(
    data: Private, block: np.ndarray, rest: Tensor, prior: Tensor, share: float, radius: float | None
) -> tuple[Tensor, Tensor]:
    """Each block's principal directions and its deviations along them. `prior` holds the deviations to shrink towards.

    The records are half whitened first, so that the weak directions get more of the budget.
    """
    stretch = prior.rsqrt()
    expected = (prior * stretch).square().double()
    size = float(expected.sum(1).mean()) if radius is None else radius**2 * float(expected.sum() / prior.square().sum())
    anchor, share = 0.5 * _ANCHOR * size, share * data.budget
    mass, sums = data.aggregator.moments(
        data.shards, (block, len(prior)), rest * stretch[block], data.weights, share, anchor=anchor, second=True
    )
    noise = data.aggregator.deviation(share, data.shards.sensitivity(never_opposed=True))
    mass = mass.clamp(min=max(2 * noise / anchor, 1e-9))[:, None]
    seen, blur = (sums + sums.mT) / 2 / mass[..., None], noise / mass
    diagonal = seen.diagonal(dim1=1, dim2=2)
    expected = expected * (diagonal.sum(1) / expected.sum(1)).clamp(0.1, 10)[:, None]
    doubt = ((diagonal - expected).square().mean(1, keepdim=True) - blur**2).clamp(min=1e-30)
    expected = (expected + (diagonal - expected) * doubt / (doubt + blur**2)).maximum(0.1 * expected)
    # Noise fills a band of eigenvalues, and inflates those beyond it (Shabalin and Nobel 2013).
    values, vectors = torch.linalg.eigh(seen - expected.diag_embed())
    values = values.sign() * (values**2 - 2 * blur**2 * rest.shape[1]).clamp(min=0).sqrt()
    cleaned = expected.diag_embed() + vectors * values[:, None] @ vectors.mT
    values, vectors = torch.linalg.eigh(cleaned / stretch[:, None] / stretch[:, :, None])
    return vectors.flip(2).float(), values.maximum(1e-5 * values[:, -1:]).clamp(min=1e-12).flip(1).sqrt().float()
