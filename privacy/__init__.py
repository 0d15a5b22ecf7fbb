"""Private training for PyTorch, and its accounting."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from privacy import _moved as _moved
from privacy import _opacus_names
from privacy.errors import BudgetExceededError, PrivacyError, UnsupportedModuleError

if TYPE_CHECKING:
    from privacy.batch_norm import freeze_batch_norm
    from privacy.engine import PrivacyEngine
    from privacy.ledger_file import LedgerFile
    from privacy.noisy_means import NoisyMean
    from privacy.optim.adaptive_clipping import AdaptiveClipping
    from privacy.optim.disk import DiSK
    from privacy.reporting.report import Report
    from privacy.tracing.attachment import to_standard_module
    from privacy.tracing.loader import BatchMemoryManager

__all__ = [
    "AdaptiveClipping",
    "BatchMemoryManager",
    "BudgetExceededError",
    "DiSK",
    "LedgerFile",
    "NoisyMean",
    "PrivacyEngine",
    "PrivacyError",
    "Report",
    "UnsupportedModuleError",
    "freeze_batch_norm",
    "to_standard_module",
]

# Loaded on first use, so that accounting needs no torch.
_HOMES = {
    "AdaptiveClipping": "optim.adaptive_clipping",
    "BatchMemoryManager": "tracing.loader",
    "DiSK": "optim.disk",
    "LedgerFile": "ledger_file",
    "NoisyMean": "noisy_means",
    "PrivacyEngine": "engine",
    "Report": "reporting.report",
    "freeze_batch_norm": "batch_norm",
    "to_standard_module": "tracing.attachment",
}


def __getattr__(name: str) -> Any:
    if name in _opacus_names.IMPORTS:  # `from privacy import` would drop the message of an AttributeError
        raise ImportError(_opacus_names.replacement(_opacus_names.IMPORTS, name))
    if name not in _HOMES:
        raise AttributeError(f"module 'privacy' has no attribute {name!r}")
    return getattr(import_module(f"privacy.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
