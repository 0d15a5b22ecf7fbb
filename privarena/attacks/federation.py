"""What a server sees of one client: the updates that leave the defense's own optimizer."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privarena.api import SharedGradient
from privarena.data.records import Records, apply_model


def observed(
    sharing: SharedGradient, records: Records, rounds: int, device: torch.device
) -> tuple[dict[str, Tensor], float]:
    """The mean of the client's gradients over `rounds`, with DiSK's filter undone; and their noise multiplier.

    The server sends the same weights each round and the client uses all its records, which is the server's best case.
    """
    model, loader = copy.deepcopy(sharing.model).eval(), records.loader(len(records))
    parameters = {name: one for name, one in model.named_parameters() if one.requires_grad}
    optimizer: Any = torch.optim.SGD(parameters.values(), lr=0)
    if sharing.make_private is not None:
        model, optimizer, *_, loader = sharing.make_private(module=model, optimizer=optimizer, data_loader=loader)
    kappa = denoiser.kappa if (denoiser := getattr(optimizer, "denoiser", None)) else 1
    total: dict[str, Tensor] = {}
    before: dict[str, Tensor] = {}
    for batch in (batch for _ in range(rounds) for batch in loader):

        def backward(batch: Any = batch) -> None:
            optimizer.zero_grad()
            F.cross_entropy(*apply_model(model, batch, device)).backward()

        optimizer.step(backward)
        now = {name: one.grad.double().cpu() for name, one in parameters.items() if one.grad is not None}
        for name, update in now.items():
            total[name] = total.get(name, 0) + (update - (1 - kappa) * before.get(name, update)) / kappa / rounds
        before = now
    return total, float(getattr(optimizer, "noise_multiplier", 0))
