"""A private loop, and the independent reference: backpropagate each example alone, clip, and sum."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from privacy import PrivacyEngine


def classify(model, batch):
    return F.cross_entropy(model(*batch[:-1]), batch[-1])


@dataclass
class Case:
    model: nn.Module
    records: list
    loss: Callable = classify
    collate: Callable = default_collate
    options: dict = field(default_factory=dict)


def labelled(*features, classes=3):
    features = [x.double() if x.is_floating_point() else x for x in features]
    return list(TensorDataset(*features, torch.randint(classes, (len(features[0]),))))


def mlp(count=12):
    return Case(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double(), labelled(torch.randn(count, 5)))


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gradients_alone(case, model=None):
    model = copy.deepcopy(model or case.model)
    found = []
    for record in case.records:
        parts = torch.autograd.grad(case.loss(model, case.collate([record])), trainable(model), allow_unused=True)
        found.append(
            [torch.zeros_like(p) if g is None else g.to_dense() for p, g in zip(trainable(model), parts, strict=True)]
        )
    return found


def clipped_sum(gradients, bound, clipping="flat"):
    def clip(parts):
        norm = flat(parts).norm()
        if not norm.isfinite():
            return torch.zeros_like(flat(parts))
        if clipping == "automatic":
            return flat(parts) * bound / (norm + 0.01)
        if clipping == "flat":
            return flat(parts) * (bound / norm).clamp(max=1)
        bounds = bound if isinstance(bound, list) else [bound / len(parts) ** 0.5] * len(parts)
        return flat([part * (most / part.norm()).clamp(max=1) for part, most in zip(parts, bounds, strict=True)])

    return sum(clip(parts) for parts in gradients)


@dataclass
class Loop:
    """`case` made private. By default every batch is the whole data set, and there is no noise."""

    case: Case
    engine: PrivacyEngine
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loader: DataLoader

    @classmethod
    def of(cls, case, *, batch_size=None, optimizer=None, engine=None, lr=0.1, loader=None, **options):
        engine = engine or PrivacyEngine()
        if loader is None:
            loader = DataLoader(case.records, batch_size or len(case.records), collate_fn=case.collate)
        optimizer = optimizer or torch.optim.SGD(case.model.parameters(), lr=lr)
        make = engine.make_private_with_epsilon if "target_epsilon" in options else engine.make_private
        defaults = {"max_grad_norm": 1.0} | ({} if "target_epsilon" in options else {"noise_multiplier": 0.0})
        made = make(module=case.model, optimizer=optimizer, data_loader=loader, **defaults | case.options | options)
        return cls(case, engine, *made)

    def step(self, batch=None):
        """Take a step, and return the noisy sum that it used."""
        batch = next(iter(self.loader)) if batch is None else batch
        self.optimizer.zero_grad()
        self.case.loss(self.model, batch).backward()
        self.optimizer.step()
        return flat(p.grad for p in trainable(self.model)) * self.optimizer.expected_batch_size

    def epochs(self, count):
        return [self.step(batch) for _ in range(count) for batch in self.loader]

    @property
    def weights(self):
        return flat(self.model.parameters())


@dataclass
class Steps:
    """`case` in the engine's own loop, with the defaults of `Loop`."""

    case: Case
    engine: PrivacyEngine
    model: nn.Module
    optimizer: torch.optim.Optimizer
    steps: object
    batch_size: int

    @classmethod
    def of(cls, case, *, batch_size=None, optimizer=None, engine=None, lr=0.1, loader=None, **options):
        engine, optimizer = engine or PrivacyEngine(), optimizer or torch.optim.SGD(case.model.parameters(), lr=lr)
        if loader is None:
            loader = DataLoader(case.records, batch_size or len(case.records), collate_fn=case.collate)
        defaults = {"max_grad_norm": 1.0, "loss": case.loss} | ({} if "epochs" in options else {"steps": 1000})
        defaults |= {} if "target_epsilon" in options else {"noise_multiplier": 0.0}
        given = defaults | case.options | options
        steps = engine.private_steps(module=case.model, optimizer=optimizer, data_loader=loader, **given)
        return cls(case, engine, case.model, steps.optimizer, steps, loader.batch_size)

    def step(self):
        next(self.steps)
        return flat(p.grad for p in trainable(self.model)) * self.batch_size

    def take(self, count):
        return [self.step() for _ in range(count)]

    @property
    def weights(self):
        return flat(self.model.parameters())


def marks(loop):
    return loop.engine.accountant.state_dict()["ledger"]["entries"][0]["checks"]


def assert_exact(case, clipping="flat", steps=3, tolerance=1e-7):
    """The first step probes for owners and the later ones remember them, so each is compared."""
    loop = Loop.of(case, clipping=clipping, lr=0.01)
    for _ in range(steps):
        gradients = gradients_alone(case)
        norms = torch.stack([flat(parts).norm() for parts in gradients])
        bound = loop.optimizer.max_grad_norm = float(norms[norms > 0].nanmedian())  # about half are clipped
        expected = clipped_sum(gradients, bound, clipping)
        assert expected.norm() > 0
        assert (loop.step() - expected).norm() <= tolerance * expected.norm()
    return loop
