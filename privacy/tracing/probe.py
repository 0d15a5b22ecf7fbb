"""The backward probe: finding each row's owner by backpropagating from some examples at a time.

Each example takes part in a different half of a few passes. A row gets a gradient in exactly its owner's passes, so
those name the owner, and a row that gets one in more than half belongs to several examples.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from privacy.core.pairs import RaggedSampleIndex
from privacy.core.sample_index import SampleAxis
from privacy.errors import PrivacyError
from privacy.tracing.graph import Graph, edge_shape, inputs_of, is_linear
from privacy.tracing.independence import MixingError, mixing
from privacy.tracing.layouts import Examples, Layout
from privacy.tracing.tape import LOSS_ROWS, Site

Seeds = dict[GradientEdge, SampleAxis]
_MOST_GUESSES = 12


@dataclass(frozen=True)
class Finding:
    """What one probe showed of one site."""

    rows: SampleAxis
    layouts: list[Layout]  # those that agree with every row that was reached
    examples_seen: int


def guesses(edges: list[GradientEdge], examples: Examples, batch_dim: int) -> Iterator[Seeds]:
    """The ways in which the frontier's rows could be owned, likeliest first. The probes then confirm one."""
    options = []
    for edge in edges:
        shape, site = edge_shape(edge), getattr(edge.node, "site", None)
        dims = sorted(site.dims if site else range(len(shape)), key=lambda dim: dim != batch_dim)
        distinct: list[SampleAxis] = []
        for layout in examples.layouts(shape, tuple(dims)):
            if (rows := examples.rows(layout, shape)) and not any(rows.same(other) for other in distinct):
                distinct.append(rows)
        if not distinct:
            raise no_rows(site.name if site else "the loss", scalar=not shape)
        options.append(distinct)
    for choice in itertools.islice(itertools.product(*options), _MOST_GUESSES):
        yield dict(zip(edges, choice, strict=True))


def no_rows(name: str, *, scalar: bool = False) -> PrivacyError:
    if scalar:
        return PrivacyError(
            f"{name} meets a value of the whole batch, such as its mean loss, so it can't be clipped for each example. "
            "Apply it to each example's term, before the mean. A penalty on the weights may only be added."
        )
    remedy = "Keep one row, or equally many, for each example, in the batch's order."
    if name == LOSS_ROWS:
        remedy = "A mean over rows picked from the whole batch couples examples: keep them all, and use ignore_index."
    return PrivacyError(f"The rows of {name} can't be assigned to the examples of the batch. {remedy}")


def find_owners(sites: list[Site], seeds: Seeds, examples: Examples, anchor: Tensor) -> dict[Site, Finding]:
    passes = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= examples.count)
    halves = itertools.islice(itertools.combinations(range(passes), passes // 2), examples.count)
    codes = torch.tensor([sum(1 << bit for bit in half) for half in halves])
    reached: dict[Site, dict[int | None, Tensor]] = {site: {} for site in sites}

    def record(site: Site, bit: int, gradient: Tensor, *_: Tensor) -> None:
        size = gradient.abs()
        if fixed := [dim for dim in range(size.ndim) if dim not in site.dims]:
            size = size.amax(fixed, keepdim=True)
        for dim in (*site.dims, None):
            others = [other for other in range(size.ndim) if other != dim]
            largest = (size.amax(others) if others else size).flatten().cpu()
            flags = torch.where(largest.isfinite(), (largest != 0) * (1 << bit), -1)  # -1 sets every bit, for good
            reached[site][dim] = reached[site].get(dim, 0) | flags

    cotangents = [random_like(edge) for edge in seeds]
    for bit in range(passes):
        for site in sites:
            site.sink = partial(record, site, bit)
        parts = [masked(one, rows, (codes >> bit) & 1) for one, rows in zip(cotangents, seeds.values(), strict=True)]
        torch.autograd.grad(list(seeds), [anchor], parts, retain_graph=True, allow_unused=True)
    owner_of = torch.full((1 << passes,), -1).index_copy_(0, codes, torch.arange(examples.count))
    return {site: _decode(site, reached[site], owner_of, passes, examples) for site in sites}


def _decode(
    site: Site, reached: dict[int | None, Tensor], owner_of: Tensor, passes: int, examples: Examples
) -> Finding:
    """A row that holds a NaN, or that no pass reached, gets no owner and rules out no layout."""
    owners, mixed = {}, False
    for dim, flags in reached.items():
        flags = flags.clamp(min=0)
        if (sum((flags >> bit) & 1 for bit in range(passes)) > passes // 2).any():  # type: ignore[union-attr]
            mixed = True
        elif (flags > 0).any():
            owners[dim] = owner_of[flags]
    if not owners:
        if mixed:
            raise mixing(site.name)
        nobody = SampleAxis(None, RaggedSampleIndex(examples.count, torch.tensor([-1])))
        return Finding(nobody, examples.layouts(site.shape, site.dims), 0)
    seen = {dim: len(found[found >= 0].unique()) for dim, found in owners.items()}
    best = max(seen, key=seen.__getitem__)
    fitting = {}
    for layout in examples.layouts(site.shape, tuple(dim for dim in owners if dim is not None)):
        rows, found = examples.rows(layout, site.shape), owners[layout.dim]
        if rows and ((found == rows.samples.index) | (found < 0)).all():
            fitting[layout] = rows
    first = next(iter(fitting.values()), None)
    if first is None or not all(first.same(other) for other in fitting.values()):
        first = SampleAxis(best, RaggedSampleIndex(examples.count, owners[best]))
    return Finding(first, list(fitting), seen[best])


def require_separable(graph: Graph, gradient: Tensor | None, seeds: Seeds, count: int) -> None:
    """Refuse a loss whose gradient for one example depends on another's output: its Hessian must be block-diagonal."""
    for site in graph.sites:
        site.sink = lambda *_: None
    chosen = torch.arange(count) % 2
    try:
        with torch.enable_grad():
            slopes = torch.autograd.grad(graph.loss, list(seeds), gradient, create_graph=True, allow_unused=True)
        curved = [
            (slope, edge) for slope, edge in zip(slopes, seeds, strict=True) if slope is not None and slope.grad_fn
        ]
        if not curved:
            return
        cotangents = [masked(random_like(edge), seeds[edge], chosen) for _, edge in curved]
        outputs = [slope for slope, _ in curved]
        changes = torch.autograd.grad(outputs, list(seeds), cotangents, retain_graph=True, allow_unused=True)
    except RuntimeError:  # no second derivative; the loss stays unchecked until `validate` has run
        return
    for change, rows in zip(changes, seeds.values(), strict=True):
        if change is not None and masked(change, rows, 1 - chosen).nan_to_num(0, 0, 0).any():
            raise MixingError(
                "The loss couples examples: its gradient for one depends on the outputs of others, as with a "
                "contrastive loss, or a root or logarithm taken after the batch's mean. Use a mean or a sum of "
                "terms that each depend on one example."
            )


def require_linear_after_pooling(after: set[Any], seeds: Seeds, count: int) -> None:
    """Refuse anything but a linear step on a value that pools several examples. At a kink, as in flooding or free bits,
    the Hessian is zero, and one record can still switch every other's gradient."""
    inputs = {(edge, type(node).__name__) for node in after if not is_linear(node) for edge in inputs_of(node)}
    for edge, name in inputs:
        if edge in seeds or not (cotangent := random_like(edge)).numel():
            continue
        one_value = torch.zeros_like(cotangent).flatten().index_fill_(0, cotangent.argmax(), 1).view_as(cotangent)
        slopes = torch.autograd.grad([edge], list(seeds), [one_value], retain_graph=True, allow_unused=True)
        reached = torch.zeros(count)
        for slope, rows in zip(slopes, seeds.values(), strict=True):
            if slope is not None:
                sizes = rows.lead(slope.nan_to_num(0, 0, 0) != 0).reshape(rows.samples.size, -1).any(1)
                reached += rows.samples.total(sizes.float()).cpu()
        if reached.count_nonzero() > 1:
            raise MixingError(
                f"The loss couples examples: it applies {name.partition('Backward')[0].lower()} to a value that pools "
                "several of them, such as the batch's mean, so one record can change every other's gradient. Apply it "
                "to each example's term, before the mean."
            )


def require_no_pairs(edges: list[GradientEdge], after: set[Any], count: int) -> None:
    """Refuse a loss that spreads the outputs over all pairs of examples. A hinge on those has no Hessian to show it."""
    if count < 4 or any(edge_shape(edge).count(count) > 1 for edge in edges):
        return
    if any(tuple(like.shape[:2]) == (count, count) for node in after for like in node._input_metadata):
        raise MixingError(
            f"The loss couples examples: it has a term for each pair of them, in a tensor of shape [{count}, {count}]. "
            "If it isn't meant to compare them, look for outputs of shape [n, 1] broadcast against targets of [n]."
        )


def random_like(edge: GradientEdge) -> Tensor:
    like = edge.node._input_metadata[edge.output_nr]
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like.device, like.dtype)


def masked(tensor: Tensor, rows: SampleAxis, chosen: Tensor) -> Tensor:
    return tensor.where(rows.spread(chosen, tensor.ndim).bool().to(tensor.device), 0)
