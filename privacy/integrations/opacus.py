"""Taking the objects that a script for Opacus has made, and raising the errors that it catches."""

import functools
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from privacy._moved import forwarder
from privacy.errors import PrivacyError, UnsupportedModuleError

_WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "pin_memory_device", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)
_ON_PARAMETERS = ("grad_sample", "summed_grad", "_forward_counter", "_current_grad_sample", "_norm_sample")


def plain_module(module: Any) -> Any:
    """The model inside a `GradSampleModule`. It keeps Opacus's hooks until `remove_hooks`."""
    return module._module if _is_a(module, "AbstractGradSampleHooks") else module


def remove_hooks(given: Any) -> None:
    """They would form per-example gradients that nothing clips or clears. `given` may be the wrapper or the model."""
    module = plain_module(given)
    if given is not module:
        given.remove_hooks()
    for layer in module.modules():
        for handle in vars(layer).pop("autograd_grad_sample_hooks", ()):
            handle.remove()
    for parameter in module.parameters():
        for name in _ON_PARAMETERS:
            vars(parameter).pop(name, None)


def plain_optimizer(optimizer: Any) -> Any:
    return optimizer.original_optimizer if _is_a(optimizer, "DPOptimizer") else optimizer


def plain_loader(loader: Any) -> Any:
    """For a `DPDataLoader`, a plain one over the same records, whose batch size is the nearest to its expected one."""
    if not _is_a(loader, "DPDataLoader"):
        return loader
    if type(loader).__name__ != "DPDataLoader":
        raise PrivacyError(f"{type(loader).__name__} may sample in its own way. Pass a plain DataLoader.")
    records = len(loader.dataset)
    size = min(records, max(1, round(loader.sample_rate * records)))
    options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
    collate = loader.collate_fn.wrapped_collator_fn
    return DataLoader(loader.dataset, size, collate_fn=collate, drop_last=records // size >= len(loader), **options)


def compatible_module(module: nn.Module) -> nn.Module:
    """Opacus's own repair, so that a script's model and checkpoints keep their layers."""
    if find_spec("opacus") is None:
        raise PrivacyError(
            "get_compatible_module needs Opacus. Without it, replace each BatchNorm with GroupNorm, or for pretrained "
            "ones call privacy.freeze_batch_norm(model). No other layer has to change."
        )
    validator = import_module("opacus.validators").ModuleValidator
    validator.validate(fixed := validator.fix(module), strict=True)
    return fixed


def require_supported(problems: Iterable[str]) -> None:
    """The error is also Opacus's own `UnsupportedModuleError`, if the script has imported Opacus."""
    if message := "\n".join(problems):
        errors = sys.modules.get("opacus.validators.errors")
        raise (_both(errors.UnsupportedModuleError) if errors else UnsupportedModuleError)(message)


def require_same_parameters(module: nn.Module, optimizer: Any) -> None:
    held = [one for group in getattr(optimizer, "param_groups", ()) for one in group["params"]]
    if held and set(module.parameters()).isdisjoint(held):
        raise PrivacyError(
            "The optimizer's parameters are not in the module. Build the optimizer after anything that copies the "
            "model, as ModuleValidator.fix does."
        )


@functools.cache
def _both(theirs: type[Exception]) -> type[Exception]:
    members = {"__module__": "privacy.errors", "__reduce__": lambda error: (UnsupportedModuleError, error.args)}
    return type("UnsupportedModuleError", (UnsupportedModuleError, theirs), members)


def _is_a(value: Any, name: str) -> bool:
    """Told without importing Opacus."""
    return any(kind.__name__ == name and kind.__module__.startswith("opacus.") for kind in type(value).__mro__)


__getattr__ = forwarder(__name__)
