"""The forward probe: an example's activations must stay as they are when the other examples are replaced.

The backward probe can't see mixing that carries no gradient, such as standardising the input by the batch's mean.
"""

import itertools
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from privacy.clipping import nested
from privacy.clipping.factors import precise
from privacy.clipping.rows import Layout, ListedOwners, Rows
from privacy.clipping.tape import Site
from privacy.errors import PrivacyError

if TYPE_CHECKING:
    from privacy.clipping.recorder import Call


class MixingError(PrivacyError):
    """A probe saw one example reach another."""


def mixing(where: str) -> PrivacyError:
    return MixingError(
        f"Examples are mixed at or next to {where}: one example's gradient depends on the others in its batch, so "
        "clipping would not bound its influence. Look for batch statistics, attention or a reshape across the batch, "
        "a loss that compares examples, or one big graph whose nodes are the examples (the unit must be a whole graph)."
    )


def require_independent(call: "Call", rows: dict[Site, Rows]) -> None:
    count, inputs = call.draw.examples.count, _per_example_inputs(call)
    original, changed = _observe(call, call.arguments, rows), set()
    for kept in (range(count // 2), range(count // 2, count)):
        altered = _observe(call, nested.replace(call.arguments, partial(_replace_others, inputs, kept)), rows)
        compared = [site for site in original if site in altered]
        if not compared:
            raise PrivacyError(
                "The forward pass runs other operations, or gives other shapes, when part of the batch is replaced, "
                "so there is no telling whether it keeps examples apart. Return one row per example, in order."
            )
        for site in compared:
            owner = rows[site].owners.index
            before, after = (
                sums[site][0].cpu()[(owner >= kept.start) & (owner < kept.stop)] for sums in (original, altered)
            )
            finite = before.isfinite().all(-1)
            tolerance = original[site][1] * before[..., :1] + 1e-30
            if (finite != after.isfinite().all(-1)).any() or ((before - after).abs() > tolerance)[finite].any():
                raise mixing(site.name)
            if ((original[site][0] - altered[site][0]).abs() > original[site][1] * original[site][0][..., :1]).any():
                changed.add(site)
    _require_known_order(call, inputs, {site: rows[site] for site in original}, changed)


def _require_known_order(call: "Call", inputs: dict[int, Rows], rows: dict[Site, Rows], changed: set[Site]) -> None:
    """An input with several rows for each example isn't replaced, so the others must show whose its rows are."""
    batch_dim = call.recorder.batch_dim
    others = (one for one in nested.tensors(call.arguments) if id(one) not in inputs)
    lengths = {one.shape[batch_dim] for one in others if one.ndim > batch_dim} - call.widths
    wide = {site for site in rows if rows[site].owners.size in lengths}
    if call.draw.examples.nodes is None and wide and not wide & changed:
        raise PrivacyError(
            "An input of the model has several rows for each example, and nothing shows whose they are. Call the model "
            "once for each augmented view, or pass the views as [batch, views, ...] and join them in forward()."
        )


def _observe(call: "Call", arguments: object, rows: dict[Site, Rows]) -> dict[Site, tuple[Tensor, float]]:
    """Run the forward pass again. For each site, each row's norm and a projection of it, and their precision."""
    by_number, seen = {site.number: site for site in rows}, {}

    def record(number: int, name: str, tensor: Tensor, inputs: tuple[Tensor, ...]) -> None:
        site = by_number.get(number)
        if site is not None and (site.name, site.shape) == (name, tensor.shape):
            dim = rows[site].dim or 0  # inputs count too, since a weight of zero hides them from the output
            alike = [one for one in inputs if one.ndim == tensor.ndim and one.shape[dim] == tensor.shape[dim]]
            sums = torch.stack([_summary(one, rows[site]) for one in (tensor, *alike)], dim=1)
            seen[site] = (sums, 2e-4 if tensor.element_size() >= 4 and call.conditions.autocast is None else 0.1)

    try:
        call.recorder.replay(call, arguments, record)
    except PrivacyError:
        raise
    except Exception as error:
        raise PrivacyError(
            "To check that examples don't interact, the forward pass is repeated with some of them replaced by "
            f"copies of another. That raised {type(error).__name__}. It must be repeatable, and accept any examples."
        ) from error
    return seen


def _summary(tensor: Tensor, rows: Rows) -> Tensor:
    flat = precise(rows.lead(tensor.detach())).reshape(rows.owners.size, -1)
    if not flat.sum().isfinite():
        flat = flat.nan_to_num(torch.nan, torch.inf, 0)  # −∞ is a mask
    direction = torch.arange(flat.shape[1], dtype=flat.dtype, device=flat.device).mul(2.4).cos()
    return torch.stack([torch.linalg.vector_norm(flat, dim=1), flat @ direction], dim=1)


def _per_example_inputs(call: "Call") -> dict[int, Rows]:
    """The inputs that have rows for each example, by id."""
    examples, batch_dim = call.draw.examples, call.recorder.batch_dim
    inputs = [tensor for tensor in nested.tensors(call.arguments) if tensor.ndim and tensor.layout == torch.strided]
    found: dict[int, Rows] = {}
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
            found[id(tokens)] = Rows(0, ListedOwners(examples.count, owner))
    if examples.nodes is None and any(tensor.shape.count(examples.count) > 1 for tensor in inputs):
        # A shared [T, T] mask can have the batch's size by chance. Trust only the loader's tensors, or the first.
        sure = [id(tensor) for tensor in inputs if id(tensor) in found and call.recorder.draws.source(tensor)]
        return {key: found[key] for key in sure or list(found)[:1]}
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


def _replace_others(inputs: dict[int, Rows], kept: range, tensor: Tensor) -> Tensor:
    """Rows of the other examples become copies of the nearest kept row, which is a valid input whatever its type."""
    if (rows := inputs.get(id(tensor))) is None:
        return tensor
    own = (rows.owners.index >= kept.start) & (rows.owners.index < kept.stop)
    if not own.any():
        return tensor
    nearest = own.nonzero()[-1 if kept.start == 0 else 0]
    return tensor.index_select(rows.dim or 0, torch.arange(len(own)).where(own, nearest).to(tensor.device))
