"""Ordinary networks on one whole graph: the shipped GCN, and how any is called and trained."""

import inspect
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from privacy.errors import require_count, require_positive
from privarena.errors import UsageError


def gcn(shape: Sequence[int | None], classes: int, width: int, layers: int, dropout: float) -> nn.Module:
    """PyG's stock `GCN` (Kipf and Welling, arXiv 1609.02907), with logits for each node."""
    from torch_geometric.nn.models import GCN

    if require_positive("model.dropout", dropout, or_zero=True) >= 1:
        raise UsageError(f"model.dropout must be below 1; got {dropout}.")
    return GCN(shape[1], require_count("model.width", width), require_count("model.layers", layers), classes, dropout)


def logits(model: nn.Module, x: Tensor, edge_index: Tensor) -> Tensor:
    """A model of whole graphs, which needs a `batch`, pools each node by itself."""
    batch = inspect.signature(model.forward).parameters.get("batch")
    if batch is not None and batch.default is batch.empty:
        return model(x, edge_index, torch.arange(len(x), device=x.device))
    return model(x, edge_index)


def train(
    model: nn.Module, optimizer: Optimizer, x: Tensor, edge_index: Tensor, nodes: Tensor, labels: Tensor, epochs: int
) -> nn.Module:
    """Each epoch is one step on the whole graph, with the loss on `nodes`."""
    model.train()
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(logits(model, x, edge_index)[nodes], labels).backward()
        optimizer.step()
    return model.eval()
