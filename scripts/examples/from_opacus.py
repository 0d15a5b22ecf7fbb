"""A script for Opacus, with only its last import changed. It was:

from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager
"""

import torch
from digits import TRAIN, accuracy
from opacus.schedulers import ExponentialNoise, StepGradClip
from opacus.validators import ModuleValidator
from torch import nn
from torch.utils.data import DataLoader

from privacy import BatchMemoryManager, PrivacyEngine

model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10))
model, criterion = ModuleValidator.fix(model), nn.CrossEntropyLoss()
engine = PrivacyEngine(accountant="prv")
model, optimizer, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5),
    data_loader=DataLoader(TRAIN, batch_size=150),
    noise_multiplier=1.5,
    max_grad_norm=1.0,
)
schedulers = [ExponentialNoise(optimizer, gamma=0.95), StepGradClip(optimizer, step_size=2, gamma=0.8)]

for _ in range(5):
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=128, optimizer=optimizer) as parts:
        for x, y in parts:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
    for scheduler in schedulers:
        scheduler.step()

print(f"accuracy {accuracy(model):.3f} at ε = {engine.accountant.get_epsilon(delta=1e-5):.3f}")
