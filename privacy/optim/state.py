"""The ledger and DiSK's state inside an optimizer's `state_dict`.

They ride in the first parameter group, which every torch optimizer restores whole. So they survive being loaded
into the plain optimizer before `make_private`, too.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from privacy.accounting.ledger import Ledger
from privacy.core import sharding
from privacy.errors import PrivacyError
from privacy.optim.adaptive_clipping import AdaptiveBound
from privacy.optim.disk import Filter

FORMAT = 1
_KEY = "privacy"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def pack(optimizer: Optimizer, ledger: Ledger, denoiser: Filter | None, **more: Any) -> dict[str, Any]:
    return add_to(optimizer.state_dict(), optimizer, ledger, denoiser, **more)


def add_to(
    packed: dict[str, Any], optimizer: Optimizer, ledger: Ledger, denoiser: Filter | None, **more: Any
) -> dict[str, Any]:
    filtered = denoiser and [denoiser.state(parameter) for parameter in parameters_of(optimizer)]
    packed["param_groups"][0][_KEY] = {"format": FORMAT, "ledger": ledger.to_dict(), "disk": filtered, **more}
    return packed


def load(optimizer: Optimizer, packed: dict[str, Any], ledger: Ledger, denoiser: Filter | None) -> dict[str, Any]:
    """Returns what `pack` added."""
    first, *others = packed["param_groups"]
    if _KEY in first:
        ledger.merge(_stored_ledger(first[_KEY]))
    else:
        warn_of_no_ledger()
    optimizer.load_state_dict({**packed, "param_groups": [{k: v for k, v in first.items() if k != _KEY}, *others]})
    _load_filter(optimizer, first.get(_KEY, {}), denoiser)
    return first.get(_KEY, {})


def adopt(optimizer: Optimizer, ledger: Ledger, denoiser: Filter | None) -> dict[str, Any]:
    """Take over what was loaded into `optimizer` as into a plain one, and return it."""
    if stored := count_waiting_steps(optimizer, ledger):
        _load_filter(optimizer, stored, denoiser)
        del optimizer.param_groups[0][_KEY]
    return stored


def after_loading(optimizer: Optimizer, then: Callable[[Optimizer], None]) -> Callable[[], Any]:
    """Call `then` after each `load_state_dict`, until the result is called. An optimizer that has its own form of that
    method, as those of bitsandbytes do, may run no hooks."""
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        return optimizer.register_load_state_dict_post_hook(then).remove
    plain = optimizer.load_state_dict

    def load_state_dict(*args: Any, **kwargs: Any) -> None:
        plain(*args, **kwargs)
        then(optimizer)

    vars(optimizer)["load_state_dict"] = load_state_dict
    return lambda: vars(optimizer).pop("load_state_dict", None)


def shard(optimizer: Optimizer) -> None:
    """A checkpoint holds whole tensors, of which each rank keeps its own rows."""
    for parameter, held in optimizer.state.items():
        held.update({name: sharding.placed_like(parameter, values) for name, values in held.items()})


def waiting_in(optimizer: Optimizer) -> dict[str, Any]:
    return optimizer.param_groups[0].get(_KEY) or {}


def count_waiting_steps(optimizer: Optimizer, ledger: Ledger) -> dict[str, Any]:
    """Add the steps that wait in `optimizer` to `ledger`, so that a plan counts them. Returns all that waits there."""
    if stored := waiting_in(optimizer):
        ledger.merge(_stored_ledger(stored))
    return stored


def warn_of_no_ledger() -> None:
    warnings.warn(
        "This optimizer state has no privacy ledger. If it comes from training on the same private data, "
        "ε doesn't count that training.",
        stacklevel=4,
    )


class Schedule:
    """The `noise_multiplier` and `max_grad_norm` of `holder`, which a scheduler or adaptive clipping may move."""

    def __init__(
        self, holder: Any, noise_multiplier: float, max_grad_norm: float, adaptive: AdaptiveBound | None = None
    ) -> None:
        self._holder, self._first = holder, {"noise_multiplier": noise_multiplier, "max_grad_norm": max_grad_norm}
        vars(holder).update(self._first)
        self._adaptive = adaptive
        if adaptive:
            adaptive.holder = holder

    def stored(self) -> dict[str, list[float]]:
        levels = {name: [first, float(getattr(self._holder, name))] for name, first in self._first.items()}
        return levels | ({"floor": [0.0, self._adaptive.floor]} if self._adaptive else {})

    def resume(self, stored: dict[str, Any]) -> None:
        """A run that was given another first value than the stored one keeps its own."""
        for name, (first, now) in stored.get("schedule", {}).items():
            if now != first and math.isclose(first, self._first.get(name, math.nan), rel_tol=2e-3):
                setattr(self._holder, name, now)
            elif name == "floor" and self._adaptive:
                self._adaptive.floor = now


def _stored_ledger(stored: dict[str, Any]) -> Ledger:
    if stored.get("format") != FORMAT:
        raise PrivacyError(f"The optimizer state has format {stored.get('format')!r}; this version reads {FORMAT}.")
    return Ledger.from_dict(stored.get("ledger"))


def _load_filter(optimizer: Optimizer, stored: dict[str, Any], denoiser: Filter | None) -> None:
    if denoiser:
        denoiser.load(dict(zip(parameters_of(optimizer), stored.get("disk") or [], strict=False)))
