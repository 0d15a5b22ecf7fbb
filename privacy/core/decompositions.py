"""Operations with no rule of their own, written out in those that have one."""

import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privacy.core.recurrent import OPENED_CELLS

# Attention is written in Python, of operations that have rules, but it hands itself to a mode whole. This copy doesn't.
_ATTENTION: Any = F.multi_head_attention_forward
_open_attention = types.FunctionType(
    _ATTENTION.__code__, vars(F) | {"has_torch_function": lambda _: False}, argdefs=_ATTENTION.__defaults__
)
OPENED: dict[Callable[..., Any], Callable[..., Any]] = {_ATTENTION: _open_attention, **OPENED_CELLS}


def embedding_bag(
    ids: Tensor, weight: Tensor, offsets: Tensor | None = None, *, mode: str, per_sample_weights: Tensor | None,
    include_last_offset: bool, padding_idx: int | None, scale_grad_by_freq: bool, **_: Any,
) -> Tensor | None:  # fmt: skip
    """One unit's bags. None for a case that this doesn't cover, or that torch refuses."""
    is_valid = ids.ndim == (2 if offsets is None else 1) and (per_sample_weights is None or mode == "sum")
    if not is_valid or scale_grad_by_freq or not ids.numel():
        return None
    rows = F.embedding(ids, weight)
    if offsets is None:
        is_member = torch.ones_like(ids, dtype=torch.bool)
    else:
        places = torch.arange(len(ids), device=ids.device)
        edges = offsets if include_last_offset else F.pad(offsets, (0, 1), value=len(ids))
        is_member = (edges[:-1, None] <= places) & (places < edges[1:, None])
    if padding_idx is not None:
        is_member = is_member & (ids != padding_idx % len(weight))
    if mode == "max":
        return rows.where(is_member[..., None], -torch.inf).max(1).values.where(is_member.any(1, keepdim=True), 0)
    shares = is_member.to(rows.dtype) if per_sample_weights is None else is_member * per_sample_weights
    if mode == "mean":
        shares = shares / shares.sum(1, keepdim=True).clamp(min=1)
    return (shares[..., None] * rows).sum(1) if offsets is None else shares @ rows
