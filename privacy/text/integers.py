"""Reading long inputs in 8-bit integers, which a CPU with VNNI multiplies twice as fast as bfloat16."""

import torch
from torch import Tensor, nn

_FEWEST_ROWS = 48  # with fewer, loading the weights is the whole cost
_OUTLIERS = 32


class _Linear(nn.Module):
    """Each row has its own scale, and the largest columns stay unrounded (Dettmers et al., arXiv 2208.07339)."""

    weight: Tensor

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias
        self._scales = plain.weight.abs().amax(1).float().clamp_min(1e-12) / 127
        self._integers = (plain.weight / self._scales[:, None]).round_().to(torch.int8).T.contiguous()

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        if inputs.requires_grad or len(rows) < _FEWEST_ROWS:
            return nn.functional.linear(inputs, self.weight, self.bias)
        sizes = rows.abs()
        large = (
            (sizes / sizes.amax(1, keepdim=True).clamp_min(1e-12))
            .square_()
            .sum(0)
            .topk(min(_OUTLIERS, sizes.shape[1]))
            .indices
        )
        scales = sizes.index_fill_(1, large, 0).amax(1, keepdim=True).float().clamp_min(1e-12) / 127
        integers = (rows / scales).index_fill_(1, large, 0).round_().to(torch.int8)
        outputs = torch._int_mm(integers, self._integers).float().mul_(scales)
        outputs = (
            outputs.addmm_(rows[:, large].float(), self._integers[large].float()).mul_(self._scales).to(rows.dtype)
        )
        return (outputs if self.bias is None else outputs + self.bias).unflatten(0, inputs.shape[:-1])


def quicken(network: nn.Module) -> None:
    """Passes that need a gradient keep their precision."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, _Linear(child))
