"""The application: it pairs a defense with an attack on a data set, and reports the result."""

from typing import TYPE_CHECKING, Any

from privarena import _moved as _moved
from privarena.errors import UsageError

if TYPE_CHECKING:
    from privarena.commands.python import Sweep, run

__all__ = ["Sweep", "UsageError", "run"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'privarena' has no attribute {name!r}")
    from privarena.commands import python  # on first use, so that --help starts at once

    return getattr(python, name)
