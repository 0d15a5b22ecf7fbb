"""The forward probe: an example's activations must stay as they are when the other examples are replaced.

The backward probe can't see mixing that carries no gradient, such as standardising the input by the batch's mean.
"""

import itertools
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from privacy.core import nested
from privacy.core.factors import precise
from privacy.core.pairs import RaggedSampleIndex
from privacy.core.sample_index import SampleAxis
from privacy.errors import PrivacyError
from privacy.tracing import packed
from privacy.tracing.layouts import Layout
from privacy.tracing.replay import modes_kept, turn_dropout_off
from privacy.tracing.tape import Site

if TYPE_CHECKING:
    from privacy.tracing.recorder import Call

_CLOSE, _LOOSE = 2e-4, 0.1  # the relative changes that rounding can explain, in float32 and in 16 bits
_MOVED = 5e-3  # a kernel may round a row by its place, in TF32 too


@dataclass
class _Seen:
    """Of one forward pass: for each site, each row's norm and a projection of it."""

    sums: dict[Site, Tensor] = field(default_factory=dict)
    tolerance: float = _CLOSE
    is_random: bool = False


class MixingError(PrivacyError):
    """A probe saw one example reach another."""


def mixing(where: str) -> PrivacyError:
    return MixingError(
        f"Examples are mixed at or next to {where}: one example's gradient depends on the others in its batch, so "
        "clipping would not bound its influence. Look for batch statistics, attention or a reshape across the batch, "
        "a loss that compares examples, or one big graph whose nodes are the examples (for that, use privacy.graphs)."
    )


def require_independent(call: "Call", rows: dict[Site, SampleAxis]) -> bool:
    """Returns False where rounding or randomness leaves it undecided."""
    with modes_kept(module := call.recorder.module):
        for layer in module.modules() if call.packs else ():  # masks on packed rows follow the others' lengths
            layer.training = layer.training and not isinstance(layer, nn.RNNBase | nn.Dropout)
        return _probe(call, rows)


def _probe(call: "Call", rows: dict[Site, SampleAxis]) -> bool:
    count, inputs = call.draw.examples.count, _per_example_inputs(call)
    original, changed, is_decided = _observe(call, call.arguments, rows), set(), True
    blind = 0
    for kept in (range(count // 2), range(count // 2, count)):
        altered = _observe(call, nested.replace(call.arguments, partial(_replace_others, inputs, kept)), rows)
        if not (compared := original.sums.keys() & altered.sums.keys()):
            blind += 1
        if blind > call.packs:  # unpacked sequences keep their shape only with the half that holds the longest
            raise PrivacyError(
                "The forward pass runs other operations, or gives other shapes, when part of the batch is replaced, "
                "so there is no telling whether it keeps examples apart. Return one row per example, in order."
            )
        for site in sorted(compared, key=lambda site: site.number):
            index = rows[site].samples.index
            before, after = (one.sums[site][(index >= kept.start) & (index < kept.stop)] for one in (original, altered))
            if _differ(before, after, original.tolerance):
                raise mixing(site.name)
            is_decided &= not _differ(before, after, _CLOSE)
            if _differ(original.sums[site], altered.sums[site], original.tolerance):
                changed.add(site)
    _require_known_order(call, inputs, {site: rows[site] for site in original.sums}, changed)
    return _require_no_places(call, inputs, rows, original) and is_decided


def _require_no_places(
    call: "Call", inputs: dict[int, SampleAxis], rows: dict[Site, SampleAxis], original: _Seen
) -> bool:
    """An example's activations must not depend on its row, since one more record moves all that come after it."""
    count = call.draw.examples.count
    if not inputs or not all(axis.samples.is_even for axis in inputs.values()):
        return True  # graphs and bags are told apart by an index, which would have to be rebuilt

    def rolled(tensor: Tensor) -> Tensor:
        axis = inputs.get(id(tensor))
        return tensor if axis is None else tensor.roll(axis.samples.size // count, axis.dim or 0)

    with modes_kept(call.recorder.module):
        for turn_off in (turn_dropout_off, nn.Module.eval):
            if original.is_random:
                turn_off(call.recorder.module)
                original = _observe(call, call.arguments, rows)
        if original.is_random:
            return False
        try:
            moved = _observe(call, nested.replace(call.arguments, rolled), rows)
        except PrivacyError as error:
            if call.packs and "sorted in decreasing order" in str(error.__cause__):
                return True  # an example's row is fixed by its length
            raise
    for site in original.sums.keys() & moved.sums.keys():
        if not (samples := rows[site].samples).is_even:
            continue
        before, after = (samples.take(one.sums[site], slice(None)) for one in (original, moved))
        before = before.roll(1, 0)
        if site.use is not None:  # inside the model, rows may be sorted or routed by their values
            before, after = (sums[..., :1].flatten(0, 1).sort(0).values for sums in (before, after))
        if _differ(before, after, max(original.tolerance, _MOVED)):
            if _has_unmoved_inputs(call, inputs):
                return False
            raise MixingError(
                f"At or next to {site.name}, an example's result depends on its row in the batch, so one more record "
                "would change the others' gradients. Look for a positional encoding or a mask that is laid along the "
                "batch's dimension, as pe[:x.size(0)] is with batch_first=True. Pass whatever belongs to each example "
                "to forward() as a tensor."
            )
    return True


def _has_unmoved_inputs(call: "Call", inputs: dict[int, SampleAxis]) -> bool:
    """Whether an argument that wasn't known to have rows for each example may have some, as a list of lengths does."""
    count, (args, kwargs) = call.draw.examples.count, call.arguments
    unknown = (one for one in nested.tensors(call.arguments) if id(one) not in inputs and not is_positional(one))
    others = [one for one in (*args, *kwargs.values()) if not isinstance(one, Tensor | int | float | str | None)]
    return any(size % count == 0 for one in unknown for size in one.shape) or not all(map(nested.tensors, others))


def _differ(before: Tensor, after: Tensor, tolerance: float) -> bool:
    finite = before.isfinite().all(-1)
    beyond = (before - after).abs() > tolerance * before[..., :1] + 1e-30
    return bool((finite != after.isfinite().all(-1)).any() or beyond[finite].any())


def _require_known_order(
    call: "Call", inputs: dict[int, SampleAxis], rows: dict[Site, SampleAxis], changed: set[Site]
) -> None:
    """An input with several rows for each example isn't replaced, so the others must show whose its rows are."""
    batch_dim = call.recorder.batch_dim
    others = (one for one in nested.tensors(call.arguments) if id(one) not in inputs)
    lengths = {one.shape[batch_dim] for one in others if one.ndim > batch_dim} - call.widths
    wide = {site for site in rows if rows[site].samples.size in lengths}
    if call.draw.examples.nodes is None and not call.packs and wide and not wide & changed:
        raise PrivacyError(
            "An input of the model has several rows for each example, and nothing shows whose they are. Call the model "
            "once for each augmented view, or pass the views as [batch, views, ...] and join them in forward()."
        )


def _observe(call: "Call", arguments: object, rows: dict[Site, SampleAxis]) -> _Seen:
    """Run the forward pass again, in float32 where only autocast made it less."""
    by_number, seen = {site.number: site for site in rows}, _Seen()
    given = [*nested.tensors(arguments), *call.recorder.module.parameters()]
    keeps_autocast = any(one.is_floating_point() and one.element_size() < 4 for one in given)

    def record(number: int, name: str, tensor: Tensor, inputs: tuple[Tensor, ...]) -> None:
        site = by_number.get(number)
        if tensor.element_size() < 4:
            seen.tolerance = _LOOSE
        if site is not None and (site.name, site.shape) == (name, tensor.shape):
            dim = rows[site].dim or 0  # inputs count too, since a weight of zero hides them from the output
            alike = [one for one in inputs if one.ndim == tensor.ndim and one.shape[dim] == tensor.shape[dim]]
            seen.sums[site] = torch.stack([_summary(one, rows[site]) for one in (tensor, *alike)], dim=1).cpu()

    try:
        seen.is_random = call.recorder.replay(call, arguments, record, autocast=keeps_autocast)
    except PrivacyError:
        raise
    except Exception as error:
        raise PrivacyError(
            "To check that examples don't interact, the forward pass is repeated with some of them replaced by "
            f"copies of another. That raised {type(error).__name__}. It must be repeatable, and accept any examples."
        ) from error
    return seen


def _summary(tensor: Tensor, rows: SampleAxis) -> Tensor:
    flat = precise(rows.lead(tensor.detach())).reshape(rows.samples.size, -1)
    if not flat.sum().isfinite():
        flat = flat.nan_to_num(torch.nan, torch.inf, 0)  # −∞ is a mask
    direction = torch.arange(flat.shape[1], dtype=flat.dtype, device=flat.device).mul(2.4).cos()
    return torch.stack([torch.linalg.vector_norm(flat, dim=1), flat @ direction], dim=1)


def _per_example_inputs(call: "Call") -> dict[int, SampleAxis]:
    """The inputs that have rows for each example, by id."""
    examples, batch_dim = call.draw.examples, call.recorder.batch_dim
    inputs = [tensor for tensor in nested.tensors(call.arguments) if tensor.ndim and tensor.layout == torch.strided]
    found: dict[int, SampleAxis] = {}
    sequences = packed.sequences(call.arguments, examples.count)
    inputs = [tensor for tensor in inputs if not any(tensor is part for one in sequences for part in one)]
    for tensor in inputs:
        if examples.nodes is None:
            fits = tensor.ndim > batch_dim and tensor.shape[batch_dim] in call.widths
            fits = fits and not (tensor.ndim == 2 and is_positional(tensor))
            layouts = [Layout(batch_dim, "blocks")] if fits else []
        elif _is_structure(tensor, examples.edge_index):
            continue
        else:
            layouts = [Layout(0, "nodes"), Layout(0, "edges"), *[Layout(0, "blocks")] * (len(tensor) == examples.count)]
        if rows := next(filter(None, (examples.rows(layout, tensor.shape) for layout in layouts)), None):
            found[id(tensor)] = rows
    for offsets, tokens in itertools.permutations(inputs if examples.nodes is None else (), 2):
        if _are_offsets(offsets, tokens, examples.count):
            owner = torch.searchsorted(offsets.cpu().long(), torch.arange(len(tokens)), right=True) - 1
            found.pop(id(offsets), None)
            found[id(tokens)] = SampleAxis(0, RaggedSampleIndex(examples.count, owner))
    if examples.nodes is None and any(tensor.shape.count(examples.count) > 1 for tensor in inputs):
        # A shared [T, T] mask can have the batch's size by chance. Trust only the loader's tensors, or the first.
        sure = [id(tensor) for tensor in inputs if id(tensor) in found and call.recorder.draws.source(tensor)]
        found = {key: found[key] for key in sure or list(found)[:1]}
    for one in sequences:  # their lengths stay as they are
        found[id(one.data)] = SampleAxis(0, RaggedSampleIndex(examples.count, packed.sample_index(one)))
    return found


def is_positional(tensor: Tensor) -> bool:
    """Whether this is 0, 1, 2, …, or a mask by distance such as a causal one. Either can be as long as the batch."""
    if tensor.layout != torch.strided or tensor.ndim not in (1, 2):
        return False
    if tensor.ndim == 1:
        return tensor.equal(torch.arange(len(tensor)).to(tensor))
    return len(tensor) == tensor.shape[1] and tensor[1:, 1:].equal(tensor[:-1, :-1])


def _are_offsets(offsets: Tensor, tokens: Tensor, count: int) -> bool:
    """Whether these are where each example starts in `tokens`, as `nn.EmbeddingBag` takes them."""
    fits = offsets.shape == (count,) and tokens.ndim == 1 and len(tokens) != count
    return fits and _is_structure(offsets, None) and int(offsets[0]) == 0 < int(offsets[-1]) <= len(tokens)


def _is_structure(tensor: Tensor, edge_index: Tensor | None) -> bool:
    """Whether this is a graph batch's `edge_index`, `batch` or `ptr`, which must stay as they are."""
    if tensor.is_floating_point():
        return False
    ascending = tensor.ndim == 1 and bool((tensor[1:] >= tensor[:-1]).all())
    return ascending or (edge_index is not None and tensor.shape == edge_index.shape)


def _replace_others(inputs: dict[int, SampleAxis], kept: range, tensor: Tensor) -> Tensor:
    """Rows of the other examples become copies of the nearest kept row, which is a valid input whatever its type."""
    if (rows := inputs.get(id(tensor))) is None:
        return tensor
    own = (rows.samples.index >= kept.start) & (rows.samples.index < kept.stop)
    if not own.any():
        return tensor
    nearest = own.nonzero()[-1 if kept.start == 0 else 0]
    return tensor.index_select(rows.dim or 0, torch.arange(len(own)).where(own, nearest).to(tensor.device))
