"""The application: it pairs a defense with an attack on a data set, and reports the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from privarena import _moved as _moved
from privarena.errors import UsageError

if TYPE_CHECKING:
    from privarena.auditing import audit
    from privarena.commands.python import Sweep, run
    from privarena.deployment import Model, load

__all__ = ["Model", "Sweep", "UsageError", "audit", "load", "run"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'privarena' has no attribute {name!r}")
    home = {"Model": "deployment", "load": "deployment", "audit": "auditing"}.get(name, "commands.python")
    return getattr(import_module(f"privarena.{home}"), name)  # on first use, so that --help starts at once
