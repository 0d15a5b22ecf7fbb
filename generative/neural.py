"""The paper's form: small discriminators, one for each shard, whose noisy gradients train a generator."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from generative.dataset import Private
from generative.frequencies import Frequencies, usual_radius
from generative.gaussians import noisy_means
from privacy.errors import PrivacyError
from privacy.teachers import Resampler

LATENT = 64
MOST_CELLS = 100_000  # teachers × classes
_WIDTH = 32  # the coordinates that teachers see
_HIDDEN = 4  # a teacher's units for each class
_REAL, _FAKE, _QUERIES = 16, 40, 60  # rows in one step
_VOTES = 8
# Teachers have few records. If their directions turn quickly, they find those in which their own records happen not
# to vary, and all advise the generator to shrink.
_TURNING_RATE = 0.0015
_WEIGHING_RATE, _FORGETTING, _GENERATOR_RATE = 0.05, 0.2, 6e-3


class Teachers:
    """Discriminators stacked on the first axis. No operation mixes two of them, Adam's included.

    Each has a few hidden units and a linear term for each class. A unit gives the absolute value of its input, so that
    it measures the spread of the class along its direction.
    """

    def __init__(self, count: int, width: int, classes: int, generator: torch.Generator) -> None:
        self._units = torch.eye(classes).repeat_interleave(_HIDDEN + 1, 1)  # which class each unit serves
        self._is_linear = torch.arange(self._units.shape[1]) % (_HIDDEN + 1) == 0
        self._first = torch.randn(count, width + 1, len(self._is_linear), generator=generator) / width**0.5
        self._last = torch.zeros(count, len(self._is_linear), 1)
        self._offsets = torch.zeros(count, classes, 1)
        self._gains = torch.where(self._is_linear, 0.3, 1.0)
        self._turning = torch.optim.Adam([self._first.requires_grad_()], _TURNING_RATE, (0.5, 0.99), fused=True)
        weights = [self._last.requires_grad_(), self._offsets.requires_grad_()]
        self._weighing = torch.optim.SGD(
            weights, _WEIGHING_RATE * classes, weight_decay=_FORGETTING / _WEIGHING_RATE / classes
        )

    def _slopes(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return hidden.detach().sign().masked_fill_(self._is_linear, 1).mul_(labels @ (self._units * self._gains))

    @torch.enable_grad()
    def learn(self, real: Tensor, real_labels: Tensor, fake: Tensor, fake_labels: Tensor) -> None:
        """Rows are [teachers, n, width] if real, and [n, width] if fake. Labels are one-hot."""
        losses = []
        for x, labels, sign in ((real, real_labels, -1), (fake, fake_labels, 1)):
            hidden = F.pad(x, (0, 1), value=1).expand(len(real), -1, -1) @ self._first
            scores = (hidden * self._slopes(hidden, labels)) @ self._last + labels @ self._offsets
            losses.append(F.softplus(sign * scores).mean(1).sum())
        (losses[0] + losses[1]).backward()
        for optimizer in (self._turning, self._weighing):
            optimizer.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def advice(self, fake: Tensor, labels: Tensor) -> Tensor:
        """[teachers, samples, width]: the gradient of each teacher's score at each sample."""
        hidden = F.pad(fake, (0, 1), value=1).expand(len(self._first), -1, -1) @ self._first
        return self._slopes(hidden, labels).mul_(self._last.mT) @ self._first[:, :-1].mT


class Default(nn.Module):
    """Each class's mean, plus a linear map of the noise for each class and a small network."""

    def __init__(self, classes: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        basis = Frequencies(shape, _WIDTH)
        self._shape, self._classes, width = shape, classes, len(basis.spreads)
        self._pictures = (
            basis.decode(torch.eye(width)).flatten(1)
            * (usual_radius(math.prod(shape)) * F.normalize(basis.spreads, dim=0))[:, None]
        )
        self.shared, self.own = (
            nn.Parameter(torch.eye(width) * 0.8),
            nn.Parameter(torch.zeros(classes, width, width)),
        )
        self.network = nn.Sequential(nn.Linear(width + classes, 64), nn.ReLU(), nn.Linear(64, width))
        self.means = nn.Buffer(torch.zeros(classes, *shape))

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        z, classes = z[:, : len(self.shared)], F.one_hot(labels, self._classes).float()
        own = (classes[:, :, None] * z[:, None]).flatten(1) @ self.own.flatten(0, 1)
        coordinates = z @ self.shared + own + 0.2 * self.network(torch.cat([z, 3 * classes], 1))
        return self.means[labels] + (coordinates @ self._pictures).view(-1, *self._shape)


@dataclass(frozen=True)
class Network:
    """`module(z, labels)` gives images. Beyond the frequencies that the teachers saw, its class's `means` stand."""

    cells: Tensor
    weights: Tensor
    means: Tensor
    module: nn.Module

    @torch.no_grad()
    def draw(self, label: int, count: int, basis: Frequencies, generator: torch.Generator) -> Tensor:
        coordinates = self.means[label].repeat(count, 1)
        for part in coordinates.split(1024):
            images = self.module.eval()(
                torch.randn(len(part), LATENT, generator=generator), torch.full([len(part)], label)
            )
            part[:, :_WIDTH] = basis.encode(images.cpu())[:, :_WIDTH]
        return coordinates


def require_fitting(module: nn.Module, shape: tuple[int, ...]) -> None:
    with torch.no_grad():
        found = copy.deepcopy(module).eval()(torch.zeros(2, LATENT), torch.zeros(2, dtype=torch.long)).shape
    if found != (2, *shape):
        raise PrivacyError(
            f"generator(z [n, {LATENT}], labels [n]) must give images {[2, *shape]} for n = 2; got {list(found)}."
        )


def fit(
    data: Private,
    basis: Frequencies,
    shape: tuple[int, ...],
    module: nn.Module | None,
    steps: int,
    votes: bool,
    generator: torch.Generator,
) -> Network:
    """Here the cells are the classes, and the resampling by `data.weights` is what balances the groups.

    Every teacher trains at every step and answers every query, so no step's cost rests on a secret draw.
    """
    classes, width, shards = len(data.sizes), min(_WIDTH, data.values.shape[1]), data.shards
    radius, grey = usual_radius(data.values.shape[1]), basis.encode(torch.full((1, *shape), 0.25))
    means = grey + noisy_means(data, data.cells, classes, data.values - grey, radius, 0.1)[0]
    scale = basis.spreads[:width] ** -0.5
    scale = scale * 8 / radius / scale.mean()
    # One more row, of zeros, is what an empty shard draws.
    real = F.pad((data.values[:, :width] - means[data.cells, :width]) * scale, (0, 0, 0, 1))
    real_labels = F.pad(F.one_hot(torch.from_numpy(data.cells), classes).float(), (0, 0, 0, 1))
    is_used = torch.from_numpy(np.bincount(shards.owner, minlength=shards.count) > 0)[:, None, None]
    resampler, teachers = (
        Resampler(shards, data.weights, leave_one_out=True),
        Teachers(shards.count, width, classes, generator),
    )

    module = Default(classes, shape) if module is None else copy.deepcopy(module).cpu().train()
    if isinstance(module, Default):
        module.means.copy_(basis.decode(means))
    average = torch.optim.swa_utils.AveragedModel(
        module, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(1 - min(5 / steps, 1)), use_buffers=True
    )
    optimizer, lens = (
        torch.optim.Adam(module.parameters(), _GENERATOR_RATE, (0.5, 0.99)),
        basis.decode(torch.eye(width)).flatten(1).T,
    )
    slowing = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)  # or the two sides circle each other
    for _ in range(steps):
        labels = torch.randint(classes, [_QUERIES + _FAKE], generator=generator)
        with torch.enable_grad():
            images = module(torch.randn(len(labels), LATENT, generator=generator), labels)
            queries, fake = ((images.flatten(1) @ lens - means[labels, :width]) * scale).split([_QUERIES, _FAKE])
        query_labels, fake_labels = F.one_hot(labels, classes).float().split([_QUERIES, _FAKE])
        drawn = resampler.draw(_REAL, data.aggregator.source())
        teachers.learn(real[drawn], real_labels[drawn], fake.detach(), fake_labels)
        advice = teachers.advice(queries.detach(), query_labels)
        advice *= is_used / advice.flatten(1).norm(dim=1).clamp(min=1e-20)[:, None, None]
        total = data.aggregator.gradients(advice, 0.9 * data.budget / steps, top_k=_VOTES if votes else None)
        optimizer.zero_grad()
        queries.backward(-total.float() / shards.count)
        optimizer.step()
        slowing.step()
        average.update_parameters(module)
    return Network(torch.arange(classes), torch.ones(classes), means, average.module)
