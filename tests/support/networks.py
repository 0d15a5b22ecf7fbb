"""A small graph whose edges say more of a node's class than its features do."""

import torch
from torch_geometric.data import Data


def communities(nodes=300, classes=3, degree=4, shift=0, seed=0):
    """Each node has `degree` edges out, nine in ten of them to the class that is `shift` above its own."""
    random = torch.Generator().manual_seed(seed)
    y, senders = torch.arange(nodes) % classes, torch.arange(nodes).repeat_interleave(degree)
    alike = classes * torch.randint(nodes // classes, senders.shape, generator=random) + (senders + shift) % classes
    anyone = torch.randint(nodes, senders.shape, generator=random)
    receivers = torch.where(torch.rand(senders.shape, generator=random) < 0.9, alike, anyone)
    x = torch.randn(nodes, 6, generator=random) + torch.eye(classes, 6)[y]
    return Data(x=x, y=y, edge_index=torch.stack([senders, receivers]), train_mask=torch.arange(nodes) < nodes // 2)


def accuracy(probabilities, data):
    return float((probabilities.argmax(1) == data.y)[~data.train_mask].float().mean())
