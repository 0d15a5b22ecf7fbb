"""The core's rules, and those for the operations that need none under `vmap`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privacy.core import rules
from privacy.core.factors import Lookup, precise
from privacy.core.rules import Contributions, Use, Weight, affine, value_of
from privacy.core.sample_index import ListedSampleIndex, SampleAxis
from privacy.tracing.shared import Shared


def _running_norm(
    function: Callable[..., Tensor], input: Any, running_mean: Any = None, running_var: Any = None,
    weight: Any = None, bias: Any = None, *args: Any, **kwargs: Any,
) -> Use | None:  # fmt: skip
    """Instance norm, and batch norm on fixed statistics."""
    if isinstance(running_mean, Shared) or isinstance(running_var, Shared):
        return None

    def normalise(x: Tensor) -> Tensor:
        return precise(function(x, running_mean, running_var, None, None, *args, **kwargs))

    return affine(input, weight, bias, normalise)


def _embedding_bag(
    input: Any, weight: Any, offsets: Tensor | None = None, *, mode: str = "mean", per_sample_weights: Any = None,
    include_last_offset: bool = False, padding_idx: int | None = None, scale_grad_by_freq: bool = False, **_: Any,
) -> Use | None:  # fmt: skip
    """Each id's row gets its bag's gradient: all of it, its share of a mean, or where it is the largest."""
    if (
        not isinstance(weight, Weight)
        or isinstance(per_sample_weights, Weight)
        or input.is_nested
        or scale_grad_by_freq
    ):
        return None
    table = weight.tensor.detach()

    def contribute(gradient: Tensor, rows: SampleAxis, ids: Tensor, starts: Tensor, *scales: Tensor) -> Contributions:
        ids, places = ids.flatten().long(), torch.arange(ids.numel(), device=ids.device)
        bags = torch.searchsorted(starts.long().contiguous(), places, right=True) - 1
        kept = (bags < len(gradient)) & (ids != (-1 if padding_idx is None else padding_idx % len(table)))
        bags, per_bag = bags.where(kept, len(gradient)), F.pad(precise(gradient), (0, 0, 0, 1))  # and a bag of no one's
        if mode == "mean":
            per_bag = per_bag / bags.new_zeros(len(per_bag)).index_add_(0, bags, kept.long()).clamp(min=1)[:, None]
        values = per_bag.index_select(0, bags)
        if scales:
            values = values * scales[0].reshape(-1, 1)
        if mode == "max":
            values = values.where(_first_largest(table[ids], bags, len(per_bag)), 0)
        sample = F.pad(rows.samples.index_on(ids.device).expand(len(gradient)), (0, 1), value=-1)
        return weight.receive(
            Lookup.summing(ListedSampleIndex(rows.samples.count, sample[bags]), ids, values, len(table))
        )

    if offsets is None:
        offsets = torch.arange(len(input), device=input.device) * input.shape[-1]
    return Use(contribute, (input, offsets, *([] if per_sample_weights is None else [per_sample_weights])), [-1])


def _first_largest(values: Tensor, bags: Tensor, count: int) -> Tensor:
    """For each bag and column, which of the bag's rows of `values` is the first to hold its largest."""
    index, places = bags[:, None].expand_as(values), torch.arange(len(values), device=values.device)[:, None]
    largest = values.new_zeros(count, values.shape[1]).scatter_reduce_(0, index, values, "amax", include_self=False)
    ranks = places.where(values == largest[bags], len(values))
    return ranks == ranks.new_full(largest.shape, len(values) - 1).scatter_reduce_(0, index, ranks, "amin")[bags]


def _add(input: Any, other: Any, *, alpha: float = 1, sign: int = 1) -> Use:
    def contribute(gradient: Tensor, rows: SampleAxis) -> Contributions:
        for operand, weight in ((input_shared, 1), (other_shared, sign * alpha)):
            if operand is not None:
                yield from operand.receive_broadcast(gradient if weight == 1 else gradient * weight, rows)

    # Holding the data operand would keep an activation alive that nothing needs.
    input_shared, other_shared = (operand if isinstance(operand, Shared) else None for operand in (input, other))
    return Use(contribute)


def _multiply(input: Any, other: Any) -> Use:
    shared, data = (input, other) if isinstance(input, Shared) else (other, input)
    return Use(lambda gradient, rows, x: shared.receive_broadcast(precise(gradient) * x, rows), (data,))


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Use | None:
    if isinstance(input, Shared) or rounding_mode is not None:
        return None
    slope = -precise(value_of(other)).pow(-2)
    return Use(lambda gradient, rows, x: other.receive_broadcast(precise(gradient) * x * slope, rows), (input,))


def _cat(tensors: Sequence[Any], dim: int = 0) -> Use | None:
    if len({value_of(part).ndim for part in tensors}) > 1:
        return None
    sizes = [value_of(part).shape[dim] for part in tensors]
    shared = [part if isinstance(part, Shared) else None for part in tensors]

    def contribute(gradient: Tensor, rows: SampleAxis) -> Contributions:
        for part, piece in zip(shared, gradient.split(sizes, dim), strict=True):
            if part is not None:
                yield from part.receive_broadcast(piece, rows)

    return Use(contribute, fixed=[dim])


RULES: dict[Callable[..., Any], Callable[..., Use | None]] = {
    **rules.RULES,
    F.embedding_bag: _embedding_bag,
    F.batch_norm: partial(_running_norm, F.batch_norm),
    F.instance_norm: partial(_running_norm, F.instance_norm),
    **dict.fromkeys([torch.add, Tensor.add], _add),
    **dict.fromkeys([torch.sub, Tensor.sub], partial(_add, sign=-1)),
    **dict.fromkeys([torch.mul, Tensor.mul], _multiply),
    **dict.fromkeys([torch.div, Tensor.div], _divide),
    **dict.fromkeys([torch.cat, torch.concat], _cat),
}
