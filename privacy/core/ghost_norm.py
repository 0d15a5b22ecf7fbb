"""Ghost norms: the norms of per-sample gradients, from their factors alone.

‖Σ_r l_r ⊗ r_r‖² = Σ_rs (l_r · l_s)(r_r · r_s), over the rows r and s of one sample. See Goodfellow 2015 (arXiv
1510.01799), Li et al. 2022 (arXiv 2110.05679, section 4) and, for the clipped sum from the same factors, Bu et al. 2023
(arXiv 2210.00038).
"""

import itertools
import math

import torch
from torch import Tensor

from privacy.core.factors import Lookup, Patches, Product, overflowing, precise
from privacy.core.sample_index import Chunk, ListedSampleIndex

# Where the terms of a squared norm cancel to less than this share of their size, float32 has lost too many digits.
CANCELLED = 1e-2
_LEAST_ROWS = 32  # in a piece of an example's rows

_Blocks = list[tuple[Tensor, Tensor]]


def squared_norms(products: list[Product], lookup: Lookup | None) -> Tensor:
    """Of the sum of `products` and of the embedding rows that are tied to the same weight. [examples], in float64.

    One whose terms cancel or overflow is −∞, which no clipping can take for a small norm. It needs `in_float64`.
    """
    first = products[0]
    if lookup is None and len(products) == 1 and first.terms == first.samples.count and first.samples.is_even:
        left, right = (torch.linalg.vector_norm(block, dim=(1, 2)).double() for block in first.blocks(slice(None)))
        return (left * right).square()
    total, size = _total_and_size(products, lookup)
    return total.where(CANCELLED * overflowing(size, first.left.dtype) - total <= 0, -math.inf)  # false for NaN


def in_float64(products: list[Product], lookup: Lookup | None, examples: Tensor) -> Tensor:
    """The squared norms of `examples`. The clipped sum will round their large terms too, so these cover that error."""
    found = []
    for chunk in examples.split(max(1, products[0].samples.count // len(_chunks(products)))):
        blocks, tied = _blocks(products, lookup, chunk)
        total, size = _sums(
            [(left.double(), right.double()) for left, right in blocks], [(ids, rows.double()) for ids, rows in tied]
        )
        rounding = 2 * torch.finfo(blocks[0][0].dtype).eps * (sum(left.shape[1] for left, _ in blocks) * size).sqrt()
        found.append((total.clamp(min=0).sqrt() + rounding).square())
    return overflowing(torch.cat(found), products[0].left.dtype)


def _total_and_size(products: list[Product], lookup: Lookup | None) -> Tensor:
    """[2, examples]: each one's squared norm, and the sum of the absolute values of its terms."""
    first = products[0]
    if lookup is None and (found := first.samples.sums_over_pairs(products)) is not None:
        return found
    if lookup is None and len(products) == 1 and isinstance(first, Patches) and first.slides:
        chunks = first.samples.chunks(2 * (first.terms // first.samples.count) ** 2, first.left.device)
        return torch.cat([_from_shifts(first, chunk) for chunk in chunks], 1)
    chunks = _chunks(products)
    found = torch.cat([_sums(*_blocks(products, lookup, chunk)) for chunk in chunks], 1)
    order = [chunk for chunk in chunks if isinstance(chunk, Tensor)]
    return found[:, torch.cat(order).argsort()] if order else found


def _chunks(products: list[Product]) -> list[Chunk]:
    return next((one for one in products if isinstance(one.samples, ListedSampleIndex)), products[0]).chunks()


def _from_shifts(patches: Patches, chunk: Chunk) -> Tensor:
    """Without cutting patches: the product of two is the sum, over the kernel, of products of single pixels."""
    window, dims = patches.window, len(patches.window.kernel)
    left, right = (_pixel_products(side[chunk]) for side in (patches.left, patches.image))
    for dim, (width, padding, gap) in enumerate(zip(window.kernel, window.padding, window.dilation, strict=True)):
        pixels, shape = right, list(right.shape)
        shape[dim] = shape[dims + dim] = left.shape[dim]
        shifts = [*range(-padding, gap * width - padding, gap)]
        if is_centred := 0 in shifts and shape == [*pixels.shape]:
            shifts.remove(0)
        right = pixels.clone() if is_centred else pixels.new_zeros(shape)
        for shift in shifts:
            start = max(0, -shift)
            if (length := min(left.shape[dim], pixels.shape[dim] - shift) - start) > 0:
                moved = pixels.narrow(dim, start + shift, length).narrow(dims + dim, start + shift, length)
                right.narrow(dim, start, length).narrow(dims + dim, start, length).add_(moved)
    terms = right.mul_(left).flatten(0, -2)
    return torch.stack([terms.sum(0), terms.abs_().sum(0)]).double()


def _pixel_products(maps: Tensor) -> Tensor:
    """[examples, channels, *places] -> [*places, *places, examples], so that a shift moves long runs of memory."""
    flat = precise(maps).flatten(2)
    return (flat.mT @ flat).flatten(1).T.contiguous().view(*maps.shape[2:], *maps.shape[2:], len(maps))


def _blocks(products: list[Product], lookup: Lookup | None, chunk: Chunk) -> tuple[_Blocks, _Blocks]:
    blocks = [product.blocks(chunk) for product in products]
    tied = (
        [] if lookup is None else [(lookup.samples.take(lookup.ids, chunk), lookup.samples.take(lookup.values, chunk))]
    )
    if len(blocks) > 3:  # a recurrent cell, say: one product of all its rows beats one for each pair of uses
        blocks = [(torch.cat([left for left, _ in blocks], 1), torch.cat([right for _, right in blocks], 1))]
    return blocks, tied


def _sums(blocks: _Blocks, tied: _Blocks) -> Tensor:
    if len(blocks) == 1 and blocks[0][0].is_cpu and (rows := blocks[0][0].shape[1]) >= 2 * _LEAST_ROWS:
        # The products are symmetric, so in pieces nearly half of them need not be computed.
        blocks = [*zip(*(side.chunk(min(4, rows // _LEAST_ROWS), 1) for side in blocks[0]), strict=True)]
    parts = [(left @ left.mT).mul_(right @ right.mT) for left, right in blocks]
    parts += [(one[0] @ two[0].mT).mul_(one[1] @ two[1].mT).mul_(2) for one, two in itertools.combinations(blocks, 2)]
    for ids, values in tied:
        parts.append(values.square())
        for left, right in blocks:
            parts.append(2 * left.gather(2, ids[:, None, :].expand(-1, left.shape[1], -1)) * (right @ values.mT))
    sums = torch.stack([one for part in parts for one in (part.sum((1, 2)), part.abs_().sum((1, 2)))])
    return sums.view(len(parts), 2, -1).sum(0, dtype=torch.float64)
