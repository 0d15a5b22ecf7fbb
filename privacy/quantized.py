"""The quantized layers of bitsandbytes, which are known here by their attributes."""

from typing import Any

from torch import Tensor, nn

from privacy.core import sharding
from privacy.errors import PrivacyError


def require_supported(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if getattr(vars(layer).get("state"), "has_fp16_weights", True) is False:
            raise PrivacyError(
                f"Layer {name!r} ({type(layer).__name__}) is in 8 bits, and assigns its own weight in every forward "
                "pass, which a private loss may not do. Load the model with load_in_4bit=True instead."
            )
        if "quant_state" in vars(layer) and sharding.is_sharded(layer.weight):
            raise PrivacyError(
                f"Layer {name!r} ({type(layer).__name__}) is in 4 bits, and fully_shard has parted its weight from its "
                "scales. Keep a whole 4-bit model on each rank, or shard one that isn't quantized."
            )


def settle(module: nn.Module) -> None:
    """Do now, from no data, what a 4-bit layer would do to its own weights in a forward pass, where that is refused.

    It casts its bias to the type that it computes in. And when it is evaluated on some CPUs, it repacks its weight for
    a kernel that has no backward pass, and stays so in training.
    """
    layers: list[Any] = [one for one in module.modules() if "support_avx512bf16_for_cpu" in vars(one)]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = False
        if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
            layer.state_dict()  # which puts the weight back in its usual form
        if layer.bias is not None and layer.compute_dtype is not None:
            layer.bias.data = layer.bias.data.to(layer.compute_dtype)


def take_scales(layer: nn.Module, weight: Tensor, state: dict[str, Any], key: str) -> None:
    """Move a weight's scales from `state` into `layer`, which saves them under `key` and has no way to load them."""
    names = [one for one in state if one.startswith(f"{key}.")]
    if names and (known := getattr(weight, "quant_state", None)) is not None:
        stored = {name.removeprefix(f"{key}."): state.pop(name).clone() for name in names}
        vars(weight)["quant_state"] = vars(layer)["quant_state"] = known.from_dict(stored, weight.device)
