"""Private training for PyTorch, and its accounting."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from privacy.errors import BudgetExceededError, PrivacyError

if TYPE_CHECKING:
    from privacy.engine import PrivacyEngine
    from privacy.optim.disk import DiSK
    from privacy.sampling.loader import BatchMemoryManager

__all__ = ["BatchMemoryManager", "BudgetExceededError", "DiSK", "PrivacyEngine", "PrivacyError"]

# Loaded on first use, so that `privacy.accounting` can be imported without torch.
_HOMES = {"BatchMemoryManager": "sampling.loader", "DiSK": "optim.disk", "PrivacyEngine": "engine"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'privacy' has no attribute {name!r}")
    return getattr(import_module(f"privacy.{_HOMES[name]}"), name)
