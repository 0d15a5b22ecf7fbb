"""Layers and operations that can never be private, found by what they are rather than by probing."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from privacy.errors import PrivacyError
from privacy.ranks import digest

_BATCH_NORM = (
    "normalises by the statistics of the batch, so each example changes the others' gradients. Replace it with "
    "GroupNorm or LayerNorm (opacus.validators.ModuleValidator.fix does), or keep it in eval mode on public statistics."
)
_RUNNING_STATS = "keeps running statistics of the data, which carry no noise. Set track_running_stats=False."
_MAX_NORM = "has max_norm, which rewrites the rows that the data looks up, with no noise. Remove it."
_BY_FREQUENCY = "has scale_grad_by_freq, which counts tokens over the whole batch. Remove it."


def layer_problems(module: nn.Module) -> Iterator[str]:
    for name, layer in module.named_modules():
        if cause := _problem(layer):
            yield f"{f'Layer {name!r}' if name else 'The model'} ({type(layer).__name__}) {cause}"


def _problem(layer: nn.Module) -> str | None:
    if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
        return _BATCH_NORM
    if isinstance(layer, _InstanceNorm) and layer.training and layer.track_running_stats:
        return _RUNNING_STATS
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return _MAX_NORM if layer.max_norm is not None else _BY_FREQUENCY if layer.scale_grad_by_freq else None
    if isinstance(layer, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return (
            "would share unclipped gradients between devices. Pass the module inside it: under torchrun, the engine "
            "itself keeps the ranks in step."
        )
    if any(kind.__name__ in ("FullyShardedDataParallel", "FSDPModule") for kind in type(layer).__mro__):
        return "is sharded, which isn't supported. Keep a whole copy on each rank, and train adapters to save memory."
    if isinstance(layer, torch.jit.ScriptModule):
        return "is compiled to TorchScript, which hides its operations from clipping. Pass the uncompiled module."
    if vars(layer).get("cached") is True and hasattr(layer, "propagate"):
        return "has cached=True, so it would reuse the first batch's edges for every other. Set cached=False."
    if any(nn.parameter.is_lazy(parameter) for parameter in layer._parameters.values() if parameter is not None):
        return "has no weights yet. Give its input size, or run it once on made-up input before building the optimizer."
    return None


def _batch_norm(*_: Any, training: bool = False, **__: Any) -> None:
    if training:
        raise PrivacyError(f"batch_norm in training mode {_BATCH_NORM}")


def _instance_norm(*_: Any, running_mean: Tensor | None = None, use_input_stats: bool = True, **__: Any) -> None:
    if running_mean is not None and use_input_stats:
        raise PrivacyError(f"instance_norm {_RUNNING_STATS}")


def _embedding(*_: Any, max_norm: float | None = None, scale_grad_by_freq: bool = False, **__: Any) -> None:
    if max_norm is not None or scale_grad_by_freq:
        raise PrivacyError(f"An embedding {_BY_FREQUENCY if scale_grad_by_freq else _MAX_NORM}")


# torch.nn.functional hands these options to __torch_function__ by keyword, however they were given.
OPERATION_CHECKS: dict[Callable[..., Any], Callable[..., None]] = {
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    F.embedding: _embedding,
    F.embedding_bag: _embedding,
}


class StateWatch:
    """Notices a forward pass that writes to the module's buffers or parameters, where data would go without noise."""

    def __init__(self, module: nn.Module, *, thorough: bool) -> None:
        self._module, self._thorough = module, thorough
        self._before = self._state()

    def _state(self) -> dict[str, tuple[Any, ...]]:
        if not self._thorough:
            return {name: (id(buffer), _version(buffer)) for name, buffer in self._module.named_buffers()}
        # A write through `.data` shows only in the values.
        held = [*self._module.named_buffers(), *self._module.named_parameters()]
        return {name: (id(tensor), _version(tensor), digest([tensor])) for name, tensor in held}

    def require_unchanged(self) -> None:
        if changed := [name for name, state in self._state().items() if state != self._before.get(name)]:
            raise PrivacyError(
                f"The forward pass changed {', '.join(changed)}, which is saved with the model and gets no noise. "
                "Freeze it, or update it outside the forward pass from public values only. It may now hold private "
                "information: build the model afresh."
            )


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
