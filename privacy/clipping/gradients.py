"""One parameter's per-example gradients, over all of its uses in a step."""

import torch
from torch import Tensor

from privacy.clipping.factors import Dense, Factor, Lookup, Patches, Product
from privacy.clipping.rows import Chunk, ListedOwners

# Where the terms of a squared norm cancel to less than this share of their size, float32 has lost too many digits.
_CANCELLED = 1e-2


class Gradients:
    """Keeps factors while they are smaller than the gradients that they stand for, and the gradients otherwise.

    A layer called twice, tied weights and DiSK's two points are all just more factors. Their cross terms count.
    """

    def __init__(self) -> None:
        self._dense: Dense | None = None
        self._lookup: Lookup | None = None
        self._products: list[Product] = []

    def add(self, factor: Factor) -> None:
        if isinstance(factor, Dense):
            self._absorb(factor)
        elif isinstance(factor, Lookup):
            self._lookup = factor if self._lookup is None else self._lookup.joined(factor)
        else:
            self._products.append(factor)
        if self._dense is not None or self._outgrown():
            for held in (*self._products, self._lookup):
                if held is not None:
                    self._absorb(held.dense())
            self._lookup, self._products = None, []

    def _absorb(self, dense: Dense) -> None:
        self._dense = dense if self._dense is None else Dense(self._dense.values + dense.values)

    def _outgrown(self) -> bool:
        if not self._products:
            return False
        last = self._products[-1]
        if isinstance(last, Patches) and last.window.groups > 1:
            return True
        terms = sum(product.terms for product in self._products)
        return terms * (last.p + last.q) > last.owners.count * last.p * last.q

    def squared_norms(self) -> Tensor:
        """[examples], in float64. Up to rounding, never less than the norm of what `add_to` adds."""
        if not self._products:
            held = self._dense or self._lookup
            assert held is not None
            return held.squared_norms()
        first = self._products[0]
        if len(self._products) == 1 and self._lookup is None and _one_term_each(first):
            left, right = (torch.linalg.vector_norm(block, dim=(1, 2)).double() for block in first.blocks(slice(None)))
            return (left * right).square()
        guide = next((product for product in self._products if isinstance(product.owners, ListedOwners)), first)
        parts = [(chunk, self._from_grams(chunk)) for chunk in guide.chunks(len(self._products))]
        norms = parts[0][1].new_empty(first.owners.count)
        for chunk, part in parts:
            norms[chunk] = part
        return norms

    def _from_grams(self, chunk: Chunk) -> Tensor:
        """‖Σ_r l_r ⊗ r_r‖² = Σ_rs (l_r · l_s)(r_r · r_s), plus the embedding rows that are tied to this weight."""
        lefts, rights = zip(*(product.blocks(chunk) for product in self._products), strict=True)
        blocks = [sides[0] if len(sides) == 1 else torch.cat(sides, dim=1) for sides in (lefts, rights)]
        if self._lookup is not None:
            blocks += [self._lookup.owners.take(rows, chunk) for rows in (self._lookup.ids, self._lookup.values)]
        total, size = _gram_sums(*blocks)
        if not (cancelled := total < _CANCELLED * size).any():
            return total
        exact = [block[cancelled].double() if block.is_floating_point() else block[cancelled] for block in blocks]
        # The clipped sum will round these large terms too, so the norm must cover that error.
        rounding = 2 * torch.finfo(blocks[0].dtype).eps * (blocks[0].shape[1] * size[cancelled]).sqrt()
        total[cancelled] = (_gram_sums(*exact)[0].clamp(min=0).sqrt() + rounding).square()
        return total

    def add_to(self, out: Tensor, scale: Tensor, clean: bool) -> None:
        """out += Σ_i scale_i · gradient_i. Unless `clean`, examples with scale 0 may hold NaN or infinity."""
        for factor in (self._dense, self._lookup, *self._products):
            if factor is not None:
                factor.add_to(out, scale, clean)


def _one_term_each(product: Product) -> bool:
    return product.terms == product.owners.count and not isinstance(product.owners, ListedOwners)


def _gram_sums(left: Tensor, right: Tensor, *lookup: Tensor) -> tuple[Tensor, Tensor]:
    """Each example's squared norm, and the sum of the absolute values of its terms."""
    parts = [(left @ left.mT).mul_(right @ right.mT)]
    if lookup:
        ids, values = lookup
        picked = left.gather(2, ids[:, None, :].expand(-1, left.shape[1], -1))
        parts += [2 * picked * (right @ values.mT), values.square()]
    totals = torch.stack([part.sum((1, 2)) for part in parts]).double().sum(0)
    return totals, torch.stack([part.abs_().sum((1, 2)) for part in parts]).double().sum(0)
