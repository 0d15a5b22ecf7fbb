"""What a server sees of one client: the updates that leave the defense's own optimizer."""

import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privarena.api import SharedGradient
from privarena.data.records import Records, apply_model
from privarena.errors import UsageError


@dataclass(frozen=True)
class LocalTraining:
    """What a client does in one round: `steps` of SGD at `lr`, on `batch` of its records at a time or on all.

    With a share of `labelled` nodes, it classifies nodes and has a loss on only those. With `dropout`, its model is in
    training mode. By default only Privarena's own models are, whose rate of dropout is a setting of the run.
    """

    steps: int = 1
    lr: float = 0.01
    batch: int | None = None
    labelled: float | None = None
    dropout: bool | None = None


class _EachNode(nn.Module):
    def forward(self, x: Tensor, batch: Tensor) -> Tensor:
        return x


def client_model(model: nn.Module, training: LocalTraining) -> nn.Module:
    """A copy as the client runs it: with its dropout on or off, and with any norms on their running statistics."""
    model, is_ours = copy.deepcopy(model).eval(), type(model).__module__.startswith("privarena.models.")
    if training.dropout or (training.dropout is None and is_ours):
        for module in model.modules():
            module.training = not hasattr(module, "running_mean")
    if training.labelled is not None:
        if not isinstance(getattr(model, "pool", None), nn.Module):
            raise UsageError("attack.labelled leaves out the model's pooling, so that must be a module named `pool`.")
        model.pool = _EachNode()
    return model


def observed(
    sharing: SharedGradient, records: Records, rounds: int, device: torch.device, training: LocalTraining | None = None
) -> tuple[dict[str, Tensor], float]:
    """The mean of what the client sends over `rounds`, and the noise multiplier of its steps.

    It sends a gradient, in which DiSK's filter is undone; or after several steps, the weights before less those after.
    The server sends the same weights each round and the client uses all its records, which is the server's best case.
    """
    training = training or LocalTraining()
    model, is_gradient = client_model(sharing.model, training), training.steps == 1
    loader = records.loader(len(records) if is_gradient else training.batch or len(records))
    parameters = {name: one for name, one in model.named_parameters() if one.requires_grad}
    start = {name: one.detach().clone() for name, one in parameters.items()}
    optimizer: Any = torch.optim.SGD(parameters.values(), lr=0 if is_gradient else training.lr)
    if sharing.make_private is not None:
        model, optimizer, *_, loader = sharing.make_private(module=model, optimizer=optimizer, data_loader=loader)
    kappa = denoiser.kappa if is_gradient and (denoiser := getattr(optimizer, "denoiser", None)) else 1
    batches: Iterator[Any] = itertools.chain.from_iterable(itertools.repeat(loader))
    total: dict[str, Tensor] = {}
    before: dict[str, Tensor] = {}
    for _ in range(rounds):
        for batch in itertools.islice(batches, training.steps):

            def backward(batch: Any = batch) -> None:
                optimizer.zero_grad()
                _loss(model, batch, device, training.labelled).backward()

            optimizer.step(backward)
        now = {
            name: (one.grad if is_gradient else start[name] - one.detach()).double().cpu()
            for name, one in parameters.items()
            if one.grad is not None
        }
        for name, update in now.items():
            total[name] = total.get(name, 0) + (update - (1 - kappa) * before.get(name, update)) / kappa / rounds
            parameters[name].data.copy_(start[name])
        before = now
    return total, float(getattr(optimizer, "noise_multiplier", 0))


def _loss(model: nn.Module, batch: Any, device: torch.device, labelled: float | None) -> Tensor:
    """A node's label is its own `y` where it has one, and otherwise its graph's. Each graph counts the same."""
    logits, labels = apply_model(model, batch, device)
    if labelled is None:
        return F.cross_entropy(logits, labels)
    graphs, weights = batch[0], []
    for size in graphs.ptr.diff().tolist():
        count = math.ceil(labelled * size)
        weights.append((torch.randperm(size, generator=torch.Generator().manual_seed(size)) < count) / count)
    labels = labels[graphs.batch] if graphs.y is None else graphs.y.to(device)
    return (F.cross_entropy(logits, labels, reduction="none") * torch.cat(weights).to(device)).sum() / len(weights)
