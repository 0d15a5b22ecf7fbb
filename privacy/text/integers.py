"""Linear layers in 8-bit integers, which a CPU with VNNI multiplies about three times as fast as bfloat16."""

from typing import Any

import torch
from torch import Tensor, nn

_OUTLIERS = 32
_BLOCK = 64  # rows of weights that are converted at once, so that they stay in the processor's cache
_ZERO = 128  # oneDNN's fast kernel takes unsigned inputs; its kernel for signed ones is thousands of times slower


def has_fast_integers() -> bool:
    native = torch.cpu.get_capabilities()
    return bool(native.get("avx512_vnni") and not native.get("amx_bf16") and torch.backends.mkldnn.is_available())


class _Linear(nn.Module):
    """Each row has its own scale, and the largest columns stay unrounded (Dettmers et al., arXiv 2208.07339)."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.bias, self._scales = plain.bias, torch.empty(plain.out_features)
        integers = torch.empty(plain.weight.shape, dtype=torch.int8)
        self._integers = torch.empty(plain.in_features, plain.out_features, dtype=torch.int8)
        for rows in (slice(start, start + _BLOCK) for start in range(0, plain.out_features, _BLOCK)):
            weight = plain.weight.detach()[rows].to(torch.float32, copy=True)
            self._scales[rows] = weight.abs().amax(1).clamp_min(1e-12) / 127
            integers[rows] = weight.div_(self._scales[rows, None]).round_()
            self._integers[:, rows] = integers[rows].T
        self._packed = torch.ops.onednn.qlinear_prepack(integers, None)
        self._zeros = torch.zeros(len(integers), dtype=torch.long)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Product.apply(inputs.flatten(0, -2), self)
        return (outputs if self.bias is None else outputs + self.bias).unflatten(0, inputs.shape[:-1])

    def times(self, rows: Tensor) -> Tensor:
        if not len(rows):
            return rows.new_zeros(0, len(self._scales))
        sizes = rows.abs()
        shares = (sizes / sizes.amax(1, keepdim=True).clamp_min(1e-12)).square_().sum(0)
        large = shares.topk(min(_OUTLIERS, len(shares))).indices
        scales = sizes.index_fill_(1, large, 0).amax(1, keepdim=True).float().clamp_min(1e-12) / 127
        integers = (rows / scales).index_fill_(1, large, 0).add_(_ZERO + 0.5).to(torch.uint8)
        outputs = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, _ZERO, self._packed, self._scales, self._zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        exact = self._integers[large] * self._scales
        return outputs.mul_(scales).addmm_(rows[:, large].float(), exact).to(rows.dtype)

    def transposed_times(self, rows: Tensor) -> Tensor:
        scaled = (rows * self._scales).to(rows.dtype)
        return torch.cat([nn.functional.linear(scaled, own.to(rows.dtype)) for own in self._integers.split(256)], 1)


class _Product(torch.autograd.Function):
    """The gradient passes straight through the rounding of the inputs."""

    @staticmethod
    def forward(context: Any, rows: Tensor, layer: _Linear) -> Tensor:
        context.layer = layer
        return layer.times(rows)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.layer.transposed_times(gradients[0]), None


def quicken(network: nn.Module) -> None:
    """Replace each linear layer. Its weights can no longer be trained, but gradients still reach its inputs."""
    for parent in [one for one in network.modules() if type(one) is not nn.Linear]:  # so each is freed in turn
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, _Linear(child))
    for parameter in network.parameters():  # or the few that are left would keep the whole file mapped in memory
        parameter.data = parameter.data.clone()
