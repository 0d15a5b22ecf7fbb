"""Keeping pretrained BatchNorm on its stored statistics, where it treats each example alone."""

import copy
import functools
import warnings
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from privacy.errors import PrivacyError

_Model = TypeVar("_Model", bound=nn.Module)


def freeze_batch_norm(model: _Model, frozen: bool = True) -> _Model:
    """Put every BatchNorm layer of `model` in eval mode for good, in place, and return `model`.

    `model.train()` then leaves those layers as they are, in copies of the model too. Their classes and `state_dict`
    keys don't change, and their scale and shift train like any other parameter. The stored statistics are released
    with the model, so they must come from public data. `frozen=False` lets `model.train()` reach them again.
    """
    if not isinstance(model, nn.Module):
        raise PrivacyError(f"freeze_batch_norm takes a torch.nn.Module; got {type(model).__name__}.")
    layers = {name or "the model": layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}
    if not frozen:
        for layer in (layer for layer in layers.values() if isinstance(vars(layer).get("train"), functools.partial)):
            del vars(layer)["train"]
        return model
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
        vars(layer.eval())["train"] = _Train(_stay_in_eval_mode, layer)
    return model


class _Train(functools.partial[nn.Module]):
    """A frozen layer's `train`. Its pickle names nothing of this package, so the model loads wherever torch is."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Train":
        return _Train(self.func, copy.deepcopy(self.args[0], memo))

    def __reduce__(self) -> tuple[Any, ...]:
        # next(calls, mode) calls train(layer, False) whatever the mode, which it takes for a default.
        layer = self.args[0]
        return functools.partial, (next, iter(functools.partial(type(layer).train, layer, False), None))


def _stay_in_eval_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    type(layer).train(layer, mode)  # a subclass may hold other layers, such as dropout
    layer.training = False
    return layer
