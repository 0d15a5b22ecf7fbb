"""Keeping pretrained BatchNorm on its stored statistics, where it treats each example alone."""

import functools
import warnings
from typing import TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from privacy.errors import PrivacyError

_Model = TypeVar("_Model", bound=nn.Module)


def freeze_batch_norm(model: _Model) -> _Model:
    """Put every BatchNorm layer of `model` in eval mode for good, in place, and return `model`.

    `model.train()` then leaves those layers as they are, in copies of the model too. Their classes and `state_dict`
    keys don't change, and their scale and shift train like any other parameter. The stored statistics are released
    with the model, so they must come from public data. A pickle of the whole model needs this package to load, unless
    you first end the freeze with `del layer.train` on each of those layers.
    """
    if not isinstance(model, nn.Module):
        raise PrivacyError(f"freeze_batch_norm takes a torch.nn.Module; got {type(model).__name__}.")
    layers = {name or "the model": layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}
    blank = []
    for name, layer in layers.items():
        mean, variance = layer.running_mean, layer.running_var
        if mean is None or variance is None or nn.parameter.is_lazy(mean):
            raise PrivacyError(
                f"{name} ({type(layer).__name__}) has no stored statistics to freeze. Replace it with GroupNorm after "
                "a convolution, or LayerNorm after a linear layer."
            )
        if not mean.is_meta and not mean.any() and (variance == 1).all():
            blank.append(name)
    if blank:
        warnings.warn(
            f"The statistics of {', '.join(blank)} are still the initial ones, so nothing will be normalised there. "
            "Load pretrained weights, or use GroupNorm.",
            stacklevel=2,
        )
    for layer in layers.values():
        vars(layer.eval())["train"] = functools.partial(_stay_in_eval_mode, layer)
    return model


def _stay_in_eval_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    type(layer).train(layer, mode)  # a subclass may hold other layers, such as dropout
    layer.training = False
    return layer
