"""The fixed classifiers that judge synthetic records: trained on them, and tested on real ones."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_STEPS, _BATCH = 1200, 128


def trained(inputs: Tensor, labels: Tensor, classes: int, seed: int) -> nn.Sequential:
    """A small CNN for images, or logistic regression for rows. All but its last layer gives the features."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Identity(), nn.Linear(inputs.shape[1], classes))
        if inputs.ndim == 4:
            channels, *sides = inputs.shape[1:]
            stride = 2 if min(sides) >= 16 else 1
            cells = math.prod(math.ceil(side / stride / 2) for side in sides)
            model = nn.Sequential(
                *(nn.Conv2d(channels, 16, 5, stride, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
                *(nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * cells, 128), nn.ReLU(), nn.Linear(128, classes)),
            )
        steps = min(_STEPS, max(200, len(inputs) // 8))
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3 if inputs.ndim == 4 else 5e-2, steps)
        for batch in torch.randint(len(inputs), (steps, _BATCH if inputs.ndim == 4 else 4 * _BATCH)):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
    return model.eval().requires_grad_(False)


def applied(model: nn.Module, inputs: Tensor) -> Tensor:
    return torch.cat([model(part) for part in inputs.split(512)])
