"""The operations that take ragged tensors. Each gives every unit what the ordinary one would give it alone.

Four things could let units meet, and each has one home. A dimension that holds all units' rows is reduced only by
`_reduce_rows`. An index reaches another tensor's rows only through `_shifted`. Rows are paired only where `_same` has
found that each unit has equally many of both. And `_view_or_copy` forbids writes to memory that units may share, or
that is shared only at some sizes.

A case that isn't covered raises `Regroup`, going by shapes and types alone. An error in one unit's values is an
ordinary exception, after which each unit is tried by itself. That brings new draws, so values that may follow a draw
must fail only where the ordinary operation would.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import debug_unwrap

from privacy.core import nested
from privacy.core.guard import written_by
from privacy.core.ragged.tensors import Ragged, RaggedSize, Units
from privacy.core.vectorized import Regroup, name_of

_ALL = slice(None)
_RANDOM = {"dropout", "rand", "randn", "rand_like", "randn_like"}
_REDUCTIONS = {"sum": "sum", "mean": "mean", "max": "amax", "amax": "amax", "min": "amin", "amin": "amin"}


def require(is_covered: Any) -> None:
    if not is_covered:
        raise Regroup("It uses a graph's tensors in a way that has no batched form.")


def _same(first: RaggedSize, *others: RaggedSize) -> RaggedSize:
    if not all(first.lengths.equal(other.lengths) for other in others):
        raise RuntimeError("The sizes of a graph's tensors don't match.")
    return first


def _is_shared(tensor: Tensor) -> bool:
    return not isinstance(tensor, Ragged) and debug_unwrap(tensor) is tensor


def _result(rows: Tensor, along: int, length: RaggedSize) -> Tensor:
    if length.constant is None:
        return Ragged(rows, along, length)
    return length.units.mapped(rows.unflatten(along, (length.units.count, length.constant)).movedim(along, 0))


def _ragged(units: Units, tensor: Any, dim: int) -> Ragged:
    """`tensor`, which may be an ordinary one, with the units' rows along `dim`."""
    require(isinstance(tensor, Tensor) and tensor.ndim > dim)
    if isinstance(tensor, Ragged):
        require(tensor.along == dim)
        return tensor
    length = RaggedSize(units, torch.full((units.count,), tensor.shape[dim], device="cpu"))
    length.constant = tensor.shape[dim]
    return Ragged(units.outside(lambda values: values.movedim(0, dim).flatten(dim, dim + 1), tensor), dim, length)


def _broadcast(tensor: Tensor, length: RaggedSize, dim: int) -> Tensor:
    """What stands for `tensor` beside rows of this `length`, which lie along the negative `dim`."""
    if isinstance(tensor, Ragged):
        require(tensor.along - tensor.ndim == dim)
        _same(length, tensor.length)
        return tensor.rows
    require(tensor.ndim < -dim or tensor.shape[dim] == 1)
    if _is_shared(tensor):
        return tensor
    values = length.units.outside(lambda values: values, tensor[(None,) * (-dim - tensor.ndim) or ...])
    return values.index_select(0, length.samples.index_on(values.device)).transpose(0, dim).squeeze(0)


def _shifted(index: Ragged, within: RaggedSize, *, wraps: bool = False) -> Tensor:
    """Each unit's `index` into its own rows, as an index into all units' rows. If it `wraps`, -1 is the last."""
    require(index.dtype in (torch.int64, torch.int32))
    rows, samples = index.rows, index.length.samples
    repeats = [dim != index.along and stride == 0 for dim, stride in enumerate(rows.stride())]
    own = rows[tuple(slice(1) if is_repeated else _ALL for is_repeated in repeats)].movedim(index.along, -1)
    starts, lengths = torch.stack([within.starts, within.lengths]).to(own.device)[:, samples.index_on(own.device)]
    if ((own < 0) | (own >= lengths)).any():
        if not wraps or ((own < -lengths) | (own >= lengths)).any():
            raise IndexError("An index lies outside its graph.")
        own = own % lengths
    return (own + starts).movedim(-1, index.along).expand(rows.shape)


def _called(units: Units, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if name_of(func) not in _RANDOM:
        return func(*args, **kwargs)
    return units.outside(lambda: (torch.rand(()), func(*args, **kwargs))[1])  # it counts as a draw even with no rows


def _elementwise(units: Units, func: Any, *args: Any, **kwargs: Any) -> Any:
    operands = nested.operands((*args, *kwargs.values()))
    if any(isinstance(one, RaggedSize) for one in args):
        args = nested.replace(args, lambda size: units.mapped(size.lengths.to(operands[0].device)), RaggedSize)
    if (first := next((one for one in operands if isinstance(one, Ragged)), None)) is None:
        return func(*args, **kwargs)
    require(all(one is first for one in written_by(func, args, kwargs)) and (func is not torch.where or args[1:]))
    dim = first.along - first.ndim
    result = _called(units, func, *nested.replace((args, kwargs), lambda one: _broadcast(one, first.length, dim)))
    return first if result is first.rows else Ragged(result, result.ndim + dim, first.length)


def _view_or_copy(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For an operation whose result may share its operand's memory where a unit's alone would not, or the reverse."""

    def apply(units: Units, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        units.forbid_writes(tensor, result := operation(units, func, tensor, *args, **kwargs))
        return result

    return apply


def _converted(units: Units, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Any other tensor gives only its type and its device."""
    require("memory_format" not in kwargs)
    args, kwargs = nested.replace((args, kwargs), lambda one: torch.empty(0, dtype=one.dtype, device=one.device))
    if not isinstance(tensor, Ragged):
        return func(tensor, *args, **kwargs)
    rows = func(tensor.rows, *args, **kwargs)
    return tensor if rows is tensor.rows else Ragged(rows, tensor.along, tensor.length)


def _shape_in(args: Sequence[Any]) -> list[Any]:
    """From `f(2, 3)`, `f((2, 3))` or `f_as(tensor)`."""
    if isinstance(args[0], Tensor):
        return [*(args[0].sizes if isinstance(args[0], Ragged) else args[0].shape)]
    return [*(args[0] if isinstance(args[0], list | tuple) else args)]


def _ragged_dim(shape: list[Any]) -> int | None:
    found = [dim for dim, size in enumerate(shape) if type(size) is not int]
    require(len(found) <= 1 and all(isinstance(shape[dim], RaggedSize) for dim in found))
    return found[0] if found else None


def _new(units: Units, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    like = [torch.empty(0, dtype=one.dtype, device=one.device) for one in args[:1] if isinstance(one, Tensor)]
    given = args[len(like) :]
    shape, rest = _shape_in(given), given[1:] if isinstance(given[0], list | tuple) else ()
    require(not nested.operands((*given, *kwargs.values())) and not kwargs.get("requires_grad"))
    if (dim := _ragged_dim(shape)) is None:
        return units.mapped(func(*like, [units.count, *shape], *rest, **kwargs))
    length, shape[dim] = shape[dim], shape[dim].samples.size
    return Ragged(_called(units, func, (*like, shape, *rest), kwargs), dim, length)


def _arange(units: Units, func: Any, *args: Any, dtype: Any = None, device: Any = None) -> Tensor:
    *start, length = args
    require(isinstance(length, RaggedSize) and all(type(one) is int for one in start) and start in ([], [0]))
    places = torch.arange(length.samples.size, device="cpu") - length.starts[length.samples.index]
    return Ragged(places.to(device or torch.get_default_device(), dtype), 0, length)


def _reshape(units: Units, func: Any, tensor: Ragged, *args: Any) -> Tensor:
    """A row stays a row if the sizes before it have the same product, and so do those after it."""
    shape, own = _shape_in(args), tensor.rows.shape
    before, after = math.prod(own[: tensor.along]), math.prod(own[tensor.along + 1 :])
    if (dim := _ragged_dim(shape)) is None:
        require(-1 in shape)
        dim = shape.index(-1)
    else:
        _same(tensor.length, shape[dim])
    others = math.prod(shape[:dim] + shape[dim + 1 :])
    shape = [before * after // -others if at != dim and size == -1 else size for at, size in enumerate(shape)]
    require(after and (math.prod(shape[:dim]), math.prod(shape[dim + 1 :])) == (before, after))
    shape[dim] = own[tensor.along]
    return Ragged((Tensor.view if "view" in name_of(func) else Tensor.reshape)(tensor.rows, shape), dim, tensor.length)


def _flatten(units: Units, func: Any, tensor: Ragged, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, end, sizes = start_dim % tensor.ndim, end_dim % tensor.ndim + 1, tensor.sizes
    return _reshape(units, Tensor.reshape, tensor, [*sizes[:start], -1, *sizes[end:]])


def _unsqueeze(units: Units, func: Any, tensor: Ragged, dim: int) -> Tensor:
    return Ragged(tensor.rows.unsqueeze(dim), tensor.along + (dim % (tensor.ndim + 1) <= tensor.along), tensor.length)


def _expand(units: Units, func: Any, tensor: Tensor, *args: Any) -> Tensor:
    shape = _shape_in(args)
    if (dim := _ragged_dim(shape)) is None:
        require(isinstance(tensor, Ragged) and shape[tensor.along - tensor.ndim] == -1)
        dim = len(shape) + tensor.along - tensor.ndim  # type: ignore[attr-defined]
        shape[dim] = tensor.length  # type: ignore[attr-defined]
    length, shape[dim] = shape[dim], shape[dim].samples.size
    return Ragged(_broadcast(tensor, length, dim - len(shape)).expand(shape), dim, length)


def _repeat(units: Units, func: Any, tensor: Ragged, *args: Any) -> Tensor:
    times, dim = _shape_in(args), tensor.along - tensor.ndim
    require(_ragged_dim(times) is None and times[dim] == 1)
    return Ragged(tensor.rows.repeat(times), len(times) + dim, tensor.length)


def _transpose(units: Units, func: Any, tensor: Ragged, dim0: int = 0, dim1: int = -1) -> Tensor:
    require(name_of(func) == "transpose" or tensor.ndim <= 2)
    swap = {dim0 % tensor.ndim: dim1 % tensor.ndim, dim1 % tensor.ndim: dim0 % tensor.ndim}
    return Ragged(tensor.rows.transpose(dim0, dim1), swap.get(tensor.along, tensor.along), tensor.length)


def _along_dims(position: int, default: int | None = None) -> Callable[..., Any]:
    """For an operation that works along the dimensions that its argument at `position` names, and may drop those."""

    def apply(units: Units, func: Any, tensor: Ragged, *args: Any, **kwargs: Any) -> Any:
        given = args[position - 1] if len(args) >= position else kwargs.get("dim", default)
        named = range(tensor.ndim) if given is None else given if isinstance(given, list | tuple) else [given]
        require(named and all(type(dim) is int for dim in named) and "axis" not in kwargs)
        require(not nested.operands((*args, *kwargs.values())))
        if tensor.along in (dims := {dim % tensor.ndim for dim in named}):
            name = name_of(func)
            require(name in _REDUCTIONS and (given is None or name not in ("max", "min")))  # those would add indices
            return func(_reduce_rows(tensor, _REDUCTIONS[name]), *args, **kwargs)

        def ragged(rows: Tensor) -> Tensor:
            gone = [dim for dim in dims if name_of(func) != "squeeze" or tensor.rows.shape[dim] == 1]
            dropped = sum(dim < tensor.along for dim in gone) if rows.ndim < tensor.ndim else 0
            return Ragged(rows, tensor.along - dropped, tensor.length)

        return nested.replace(func(tensor.rows, *args, **kwargs), ragged)

    return apply


def _reduce_rows(tensor: Ragged, reduction: str) -> Tensor:
    """Each unit's rows become one."""
    length, rows = tensor.length, tensor.rows.movedim(tensor.along, 0)
    if reduction != "sum" and not length.lengths.all():
        raise RuntimeError("A graph has no rows to reduce.")
    if reduction in ("sum", "mean"):
        wide = torch.promote_types(rows.dtype, torch.float32 if rows.is_floating_point() else torch.int64)
        reduced = length.samples.total(rows.to(wide))
        if reduction == "mean":
            require(rows.is_floating_point())
            reduced = (reduced.movedim(0, -1) / length.lengths.to(rows.device)).movedim(-1, 0)
        reduced = reduced.to(rows.dtype) if rows.is_floating_point() else reduced
    else:
        index = length.samples.index_on(rows.device).view(-1, *[1] * (rows.ndim - 1)).expand_as(rows)
        start = rows.new_zeros(length.units.count, *rows.shape[1:])
        reduced = start.scatter_reduce(0, index, rows, reduction, include_self=False)
    return length.units.mapped(reduced).unsqueeze(tensor.along)


def _cat(units: Units, func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    first = next(one for one in tensors if isinstance(one, Ragged))
    require(all(one.ndim == first.ndim for one in tensors))
    parts = [_ragged(units, one, first.along) for one in tensors]
    rows = func([one.rows for one in parts], dim)
    if func is torch.stack or dim % first.ndim != first.along:
        along = first.along + (func is torch.stack and dim % rows.ndim <= first.along)
        return Ragged(rows, along, _same(first.length, *(one.length for one in parts)))
    order = torch.cat([one.length.samples.index for one in parts]).argsort(stable=True).to(rows.device)
    length = units.size(torch.stack([one.length.lengths for one in parts]).sum(0))
    return Ragged(rows.index_select(first.along, order), first.along, length)


def _index_select(units: Units, func: Any, tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    require(isinstance(index, Tensor) and index.ndim == 1)
    require(index.dtype in (torch.int64, torch.int32))
    dim, picks, wraps = dim % tensor.ndim, _ragged(units, index, 0), func is Tensor.__getitem__
    if _is_shared(tensor):
        rows = tensor[(_ALL,) * dim + (picks.rows,)] if wraps else tensor.index_select(dim, picks.rows)
        return _result(rows, dim, picks.length)
    source = _ragged(units, tensor, dim)
    return _result(source.rows.index_select(dim, _shifted(picks, source.length, wraps=wraps)), dim, picks.length)


def _getitem(units: Units, func: Any, tensor: Tensor, index: Any) -> Tensor:
    items = [*index] if isinstance(index, tuple) else [index]
    items += [] if any(one is ... for one in items) else [...]
    at, named = [one is ... for one in items].index(True), sum(one is not None for one in items) - 1
    items[at : at + 1] = [_ALL] * (tensor.ndim - named)
    slices = [one for one in items if isinstance(one, slice)]
    require(all(type(end) in (int, type(None)) for one in slices for end in (one.start, one.stop, one.step)))
    if picks := [dim for dim, one in enumerate(items) if isinstance(one, Tensor)]:
        require(slices == [_ALL] * (len(items) - 1) and len(items) == tensor.ndim)
        if (picked := items[picks[0]]).dtype != torch.bool:
            return _index_select(units, func, tensor, picks[0], picked)
        return _masked(_ragged(units, tensor, picks[0]), picked)
    assert isinstance(tensor, Ragged)
    require(all(one is None or type(one) in (int, slice) for one in items))
    at = [place for place, one in enumerate(items) if one is not None][tensor.along]
    require(items[at] == _ALL)
    return Ragged(tensor.rows[tuple(items)], sum(type(one) is not int for one in items[:at]), tensor.length)


def _masked(tensor: Ragged, mask: Tensor) -> Tensor:
    units = tensor.length.units
    require(isinstance(mask, Ragged) and mask.ndim == 1)
    assert isinstance(mask, Ragged)
    units.require_no_draw_behind(mask)
    samples, kept = _same(tensor.length, mask.length).samples, mask.rows.nonzero()[:, 0]
    length = units.size(samples.index[kept.cpu()].bincount(minlength=units.count))
    return Ragged(tensor.rows.index_select(tensor.along, kept.to(tensor.device)), tensor.along, length)


def _setitem(units: Units, func: Any, tensor: Tensor, index: Any, values: Any) -> None:
    require(all(isinstance(one, Ragged) for one in (tensor, index, values)) and index.ndim == 1)
    require(values.ndim == tensor.ndim and values.along == 0)
    _same(index.length, values.length)
    target = _ragged(units, tensor, 0)
    target.rows[_shifted(index, target.length, wraps=True)] = values.rows


def _scatter(units: Units, func: Any, tensor: Tensor, dim: int, index: Any, src: Any, *args: Any, **kwargs: Any) -> Any:
    dim, is_in_place = dim % tensor.ndim, bool(written_by(func, [tensor], {}))
    target, values = _ragged(units, tensor, dim), _ragged(units, src, dim)
    places = _ragged(units, index, 0 if name_of(func) == "index_add" else dim)
    require(not nested.operands((*args, *kwargs.values())))
    _same(places.length, values.length)
    rows = target.rows if target is tensor else target.rows.clone()
    rows = func(rows, dim, _shifted(places, target.length), values.rows, *args, **kwargs)
    if is_in_place:
        return tensor if target is tensor else tensor.copy_(_result(rows, dim, target.length))
    return _result(rows, dim, target.length)


def _cross_entropy(units: Units, func: Any, logits: Any, target: Any, *, reduction: str, **options: Any) -> Tensor:
    """Over a graph's nodes."""
    require(isinstance(logits, Ragged) and (logits.along, logits.ndim, target.ndim) == (0, 2, 1))
    target = _ragged(units, target, 0)
    require(all(options[name] is None for name in ("weight", "size_average", "reduce")))
    length = _same(logits.length, target.length)
    losses = Ragged(func(logits.rows, target.rows, reduction="none", **options), 0, length)
    if reduction != "mean":
        require(reduction in ("none", "sum"))
        return losses if reduction == "none" else _reduce_rows(losses, "sum")[0]
    counted = _reduce_rows(Ragged(target.rows != options["ignore_index"], 0, length), "sum")
    return (_reduce_rows(losses, "sum") / counted)[0]


def _each(names: str, operation: Callable[..., Any], *, in_place: bool = False) -> dict[Any, Callable[..., Any]]:
    """The functions and methods of these names, and if asked their forms that work in place."""
    spellings = [name + ending for name in names.split() for ending in ("", "_")[: 1 + in_place]]
    found = (getattr(owner, spelling, None) for owner in (torch, Tensor, F) for spelling in spellings)
    return dict.fromkeys(filter(callable, found), operation)


OPERATIONS: dict[Any, Callable[..., Any]] = {
    **_each(
        """add sub mul div neg pow square sqrt rsqrt reciprocal abs exp log log1p sin cos eq ne lt le gt ge logical_and
        logical_or logical_not isnan isinf isfinite nan_to_num where masked_fill clamp clamp_min clamp_max maximum
        minimum lerp relu leaky_relu elu selu gelu silu softplus sigmoid tanh dropout""",
        _elementwise,
        in_place=True,
    ),
    **_each(
        """clone detach float double half bfloat16 long int bool zeros_like ones_like full_like rand_like
        randn_like __eq__ __ne__ __and__ __or__ __xor__ __iand__ __ior__ __invert__ __rsub__ __rdiv__ __pow__
        __rpow__""",
        _elementwise,
    ),
    **_each("to type_as", _converted),
    **_each("zeros ones full rand randn new_zeros new_ones new_full", _new),
    **_each("sum mean max min amax amin argmax softmax log_softmax", _along_dims(1)),
    **_each("view view_as", _reshape),
    **_each("reshape reshape_as", _view_or_copy(_reshape)),
    **_each("flatten", _view_or_copy(_flatten)),
    **_each("contiguous", _view_or_copy(_elementwise)),
    **_each("expand expand_as", _view_or_copy(_expand)),
    **_each("cat concat stack", _cat),
    **_each("scatter scatter_add scatter_reduce index_add", _scatter, in_place=True),
    **_each("norm normalize", _along_dims(2)),
    **_each("squeeze", _along_dims(1)),
    **_each("unbind", _along_dims(1, 0)),
    **_each("chunk split", _along_dims(2, 0)),
    **_each("t transpose", _transpose),
    **_each("cross_entropy nll_loss", _cross_entropy),
    **_each("index_select", _index_select),
    **_each("unsqueeze", _unsqueeze),
    **_each("repeat", _repeat),
    **_each("arange", _arange),
    **_each("__getitem__", _getitem),
    **_each("__setitem__", _setitem),
}
