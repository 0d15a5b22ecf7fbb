"""Refusals, and the checks on plain arguments that raise them."""

import math
from collections.abc import Collection
from importlib.util import find_spec
from numbers import Integral, Real

ONE_GRAPH = (
    "For the nodes of one graph, use privacy.graphs.fit_edge_private or fit_node_private, or data.task=nodes in a run."
)


class PrivacyError(ValueError):
    """Something was refused because the privacy guarantee would not hold, or a setting makes no sense."""


class BudgetExceededError(PrivacyError):
    """A step was refused because it would spend more than the target ε."""


class UnsupportedModuleError(PrivacyError):
    """A layer of the model can't be trained privately as it is."""


def require_positive(name: str, value: object, *, or_zero: bool = False) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and (number > 0 or (or_zero and number == 0))):
        least = "0 or more" if or_zero else "above 0"
        raise PrivacyError(f"{name} must be a finite number, {least}; got {value!r}.")
    return number


def require_count(name: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise PrivacyError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    return int(value)


def require_probability(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise PrivacyError(f"{name} must lie strictly between 0 and 1; got {value!r}.")
    return float(value)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise PrivacyError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def install(extra: str) -> str:
    """pip finds the installed package under this name, wherever that came from, and adds only the extra."""
    return f"Install it with: pip install 'privarena[{extra}]'"


def require_extra(extra: str, *modules: str) -> None:
    for module in (module for module in modules if find_spec(module) is None):
        raise PrivacyError(f"This needs {module}. {install(extra)}")
