"""Linear layers in integers. A CPU with VNNI multiplies them about three times as fast as bfloat16, and one with only
AVX2 twice as fast as float32."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

_OUTLIERS = 32
_BLOCK = 64  # rows of weights that are converted at once, so that they stay in the processor's cache
_ZERO = 128  # the fast kernels take unsigned inputs; oneDNN's for signed ones is thousands of times slower


def has_fast_integers() -> bool:
    native = torch.cpu.get_capabilities()
    has_fbgemm = native.get("avx2") and torch.backends.quantized.engine in ("x86", "fbgemm")
    return bool((_has_vnni() or has_fbgemm) and not native.get("amx_bf16"))


def _has_vnni() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_vnni") and torch.backends.mkldnn.is_available())


def _kernel(weights: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that rounds rows of up to ±127, and multiplies them by these [outputs, inputs] integers."""
    ones, zeros = torch.ones(len(weights)), torch.zeros(len(weights), dtype=torch.long)
    if _has_vnni():
        packed = torch.ops.onednn.qlinear_prepack(weights, None)
        return lambda rows: torch.ops.onednn.qlinear_pointwise(
            rows.add_(_ZERO + 0.5).byte(), 1.0, _ZERO, packed, ones, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
    with warnings.catch_warnings():  # FBGEMM takes only a deprecated kind of tensor, but oneDNN repacks at each call
        warnings.simplefilter("ignore")
        packed = torch.ops.quantized.linear_prepack(torch._make_per_tensor_quantized_tensor(weights, 1.0, 0), None)
    return lambda rows: torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32(rows, 1.0, _ZERO, packed)


def _times(rows: Tensor, matrix: Tensor, kernel: Callable[[Tensor], Tensor]) -> Tensor:
    """`rows @ matrix`. Each row has its own scale, and the largest columns stay unrounded (Dettmers et al., arXiv
    2208.07339)."""
    if not len(rows):
        return torch.zeros(0, matrix.shape[1])
    sizes = rows.abs()
    shares = (sizes / sizes.amax(1, keepdim=True).clamp_min(1e-30)).square_().sum(0)
    large = shares.topk(min(_OUTLIERS, len(shares))).indices
    scales = sizes.index_fill_(1, large, 0).amax(1, keepdim=True).float().clamp_min(1e-30) / 127
    outputs = kernel((rows / scales).index_fill_(1, large, 0))
    return outputs.mul_(scales).addmm_(rows[:, large].float(), matrix[large].float())


class _Linear(nn.Module):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        largest = 127 if _has_vnni() else 63  # AVX2 adds pairs of products in 16 bits, which 8-bit weights overflow
        self.bias, self._scales = plain.bias, torch.empty(plain.out_features)
        integers = torch.empty(plain.weight.shape, dtype=torch.int8)
        self._integers = torch.empty(plain.in_features, plain.out_features, dtype=torch.int8)
        for rows in (slice(start, start + _BLOCK) for start in range(0, plain.out_features, _BLOCK)):
            weight = plain.weight.detach()[rows].to(torch.float32, copy=True)
            self._scales[rows] = weight.abs().amax(1).clamp_min(1e-12) / largest
            integers[rows] = weight.div_(self._scales[rows, None]).round_()
            self._integers[:, rows] = integers[rows].T
        self._kernel = _kernel(integers)

    @cached_property
    def _transposed_kernel(self) -> Callable[[Tensor], Tensor]:
        return _kernel(self._integers)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Product.apply(inputs.flatten(0, -2), self)
        return (outputs if self.bias is None else outputs + self.bias).unflatten(0, inputs.shape[:-1])

    def times(self, rows: Tensor) -> Tensor:
        return _times(rows, self._integers, self._kernel).mul_(self._scales).to(rows.dtype)

    def transposed_times(self, rows: Tensor) -> Tensor:
        return _times(rows * self._scales, self._integers.T, self._transposed_kernel).to(rows.dtype)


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
