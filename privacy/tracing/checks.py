"""Layers and operations that couple the examples of a batch, found by what they are rather than by probing."""

from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from privacy.core import guard, model_state
from privacy.errors import PrivacyError

_BATCH_NORM = (
    "normalises by the statistics of the batch, so each example changes the others' gradients. "
    "Replace it with GroupNorm after a convolution and LayerNorm after a linear layer. If its statistics come from "
    "public data, call privacy.freeze_batch_norm(model)."
)
_BY_FREQUENCY = "has scale_grad_by_freq, which counts tokens over the whole batch. Remove it."


def layer_problems(module: nn.Module) -> Iterator[str]:
    return model_state.layer_problems(module, _problem)


def _problem(layer: nn.Module) -> str | None:
    if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
        return _BATCH_NORM
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.scale_grad_by_freq:
        return _BY_FREQUENCY
    return model_state.layer_problem(layer)


def check_operation(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    if function is F.batch_norm and kwargs["training"]:
        raise PrivacyError(f"batch_norm in training mode {_BATCH_NORM}")
    if kwargs.get("scale_grad_by_freq"):
        raise PrivacyError(f"An embedding {_BY_FREQUENCY}")
    guard.require_no_hidden_write(function, args, kwargs)
