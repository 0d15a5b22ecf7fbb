"""One parameter's per-example gradients, over all of its uses in a step."""

from torch import Tensor

from privacy.core import ghost_norm
from privacy.core.factors import Dense, Factor, Lookup, Patches, Product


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

    @property
    def factors(self) -> list[Factor]:
        return [factor for factor in (self._dense, self._lookup, *self._products) if factor is not None]

    def _absorb(self, dense: Dense) -> None:
        self._dense = dense if self._dense is None else Dense(self._dense.values + dense.values)

    def _outgrown(self) -> bool:
        if not self._products:
            return False
        last = self._products[-1]
        if isinstance(last, Patches) and last.window.groups > 1:
            return True
        if isinstance(last, Patches) and last.slides and len(self._products) == 1:
            return 4 * (last.terms // last.samples.count) ** 2 > last.p * last.q  # where the two times cross
        terms = sum(product.terms for product in self._products)
        # Patches kept as factors are gone through twice, for the norms and for the sum.
        cost = terms * (last.p + last.q) * (1.25 if isinstance(last, Patches) else 1)
        return cost > last.samples.count * last.p * last.q

    def squared_norms(self) -> Tensor:
        """[examples], in float64. Up to rounding, never less than the norm of what `add_to` adds."""
        return self.completed(self.quick_squared_norms())

    def quick_squared_norms(self) -> Tensor:
        """The same without a read from the device, but −∞ wherever float32 has lost too many digits."""
        if not self._products:
            held = self._dense or self._lookup
            assert held is not None
            return held.squared_norms()
        return ghost_norm.squared_norms(self._products, self._lookup)

    def completed(self, quick: Tensor) -> Tensor:
        """`quick`, with each −∞ replaced by the squared norm."""
        if self._products and len(examples := quick.isneginf().nonzero()[:, 0]):
            quick[examples] = ghost_norm.in_float64(self._products, self._lookup, examples.cpu())
        return quick

    def add_to(self, out: Tensor, scale: Tensor, clean: bool) -> None:
        """out += Σ_i scale_i · gradient_i. Unless `clean`, examples with scale 0 may hold NaN or infinity."""
        for factor in self.factors:
            factor.add_to(out, scale, clean)
