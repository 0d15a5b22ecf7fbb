"""The ledger and DiSK's state inside an optimizer's `state_dict`.

They ride in the first parameter group, which every torch optimizer restores whole. So they survive being loaded
into the plain optimizer before `make_private`, too.
"""

import warnings
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from privacy.accounting.ledger import Ledger
from privacy.errors import PrivacyError
from privacy.optim.disk import Filter

FORMAT = 1
_KEY = "privacy"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def pack(optimizer: Optimizer, ledger: Ledger, denoiser: Filter | None) -> dict[str, Any]:
    packed = optimizer.state_dict()
    filtered = denoiser and [denoiser.state(parameter) for parameter in parameters_of(optimizer)]
    packed["param_groups"][0][_KEY] = {"format": FORMAT, "ledger": ledger.to_dict(), "disk": filtered}
    return packed


def load(optimizer: Optimizer, packed: dict[str, Any], ledger: Ledger, denoiser: Filter | None) -> None:
    first, *others = packed["param_groups"]
    if _KEY in first:
        ledger.merge(_stored_ledger(first[_KEY]))
    else:
        warnings.warn(
            "This optimizer state has no privacy ledger. If it comes from training on the same private data, "
            "ε doesn't count that training.",
            stacklevel=3,
        )
    optimizer.load_state_dict({**packed, "param_groups": [{k: v for k, v in first.items() if k != _KEY}, *others]})
    _load_filter(optimizer, first.get(_KEY, {}), denoiser)


def adopt(optimizer: Optimizer, ledger: Ledger, denoiser: Filter | None) -> None:
    """Take over what was loaded into `optimizer` while it was still plain."""
    if (stored := optimizer.param_groups[0].get(_KEY)) is not None:
        ledger.merge(_stored_ledger(stored))
        _load_filter(optimizer, stored, denoiser)
        del optimizer.param_groups[0][_KEY]


def _stored_ledger(stored: dict[str, Any]) -> Ledger:
    if stored.get("format") != FORMAT:
        raise PrivacyError(f"The optimizer state has format {stored.get('format')!r}; this version reads {FORMAT}.")
    return Ledger.from_dict(stored.get("ledger"))


def _load_filter(optimizer: Optimizer, stored: dict[str, Any], denoiser: Filter | None) -> None:
    if denoiser:
        denoiser.load(dict(zip(parameters_of(optimizer), stored.get("disk") or [], strict=False)))
