"""How much of each deepest neighbourhood the gradient holds.

With a mean or a sum over nodes, the last convolution's gradient is Σ c_t · u_t d_tᵀ over neighbourhoods t: u_t is what
the convolution sums at t's root, and d_t is the loss's gradient carried back to there. Both follow from t alone once
the gradient at the pooling is known, and that lies in a few `directions` which the last layer's gradient gives away.
So the c_t come from one sparse linear regression, with no label and no graph.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import torch
from scipy.linalg import cho_solve, null_space

from attacks.graph.limits import Limits
from attacks.graph.neighbourhoods.colours import Level, edge_ends
from attacks.graph.reading.convolutions import KIND

_MOST_SWAPPED = 800


@dataclass(frozen=True)
class Fit:
    groups: list[list[int]]  # neighbourhoods that add the same term, so that only their total is known
    amounts: np.ndarray  # [groups, directions]
    errors: np.ndarray  # [groups], how far noise may have moved each
    outputs: np.ndarray  # [groups, width], what is pooled
    is_exact: bool  # nothing but noise is left over
    swaps: Callable[[], np.ndarray | None] = lambda: None  # [T, k]: changes to the counts that change no gradient
    parallels: list[list[int]] = field(default_factory=list)  # each group, with those that add a multiple of its term


@dataclass(frozen=True)
class Terms:
    """The factors of each neighbourhood's term. Each head has its own."""

    ahead: np.ndarray  # [heads, T, rank]: u, in the coordinates of `basis`
    back: np.ndarray  # [heads, directions × T, out]: d
    outputs: np.ndarray  # [T, width], what is pooled
    inputs: np.ndarray  # [senders, rank], in those coordinates
    basis: np.ndarray  # [in, rank], orthonormal
    sides: np.ndarray  # [heads, out, k], orthonormal: what attention adds to, and is left out of the fit

    @classmethod
    def of(cls, level: Level, directions: np.ndarray, basis: np.ndarray | None = None) -> "Terms":
        network, below = level.network, level.below
        assert below is not None
        conv, members, scale = network.convs[below.depth], level.members, None
        if network.folded:
            scale = network.folded.sent(below.degrees[members.clamp(min=0) % KIND], (members >= 0).float())
        with torch.enable_grad():
            last = level.sums[-1].clone().requires_grad_()
            outputs = network.run(level.nodes, level.node, [*level.sums[:-1], last.clone()], scale)
            pulled = [
                torch.autograd.grad(outputs, last, direction.expand_as(outputs), retain_graph=True)[0]
                for direction in torch.from_numpy(directions).float()
            ]
        back, sides = torch.cat(pulled).double().transpose(0, 1), conv.side_channels().double()
        if conv.attends:
            sides = torch.linalg.qr(sides)[0]
            back = back - back @ sides @ sides.mT
        inputs = below.senders.inputs.double()
        own = torch.linalg.qr(inputs.T)[0] if basis is None else torch.from_numpy(basis)  # fewer columns will do
        ahead = conv.gather(below.senders, members, inputs := inputs @ own).transpose(0, 1)
        return cls(*(one.detach().contiguous().numpy() for one in (ahead, back, outputs, inputs, own, sides)))

    @classmethod
    def along(cls, path: Sequence[tuple[Level, np.ndarray]]) -> "Terms":
        """With each factor's mean over several levels, each with its directions."""
        middle = cls.of(*path[len(path) // 2])
        each = [cls.of(*point, middle.basis) for point in path] if len(path) > 1 else [middle]
        return replace(middle, ahead=np.mean([t.ahead for t in each], 0), back=np.mean([t.back for t in each], 0))

    def without_sides(self, gradient: np.ndarray) -> np.ndarray:
        heads = gradient.reshape(len(self.sides), -1, gradient.shape[1])
        return heads - self.sides @ (self.sides.mT @ heads)

    def target(self, gradient: np.ndarray) -> np.ndarray:
        """[heads, out, rank]."""
        return self.without_sides(gradient) @ self.basis


class _Regressors:
    """Term number j·T + t is neighbourhood t in direction j."""

    def __init__(self, level: Level, gradient: np.ndarray, directions: np.ndarray) -> None:
        terms = Terms.of(level, directions)
        self.outputs, self._ahead = terms.outputs, terms.ahead
        self._back = terms.back.reshape(len(terms.back), len(directions), len(level.stars), -1)
        self.total, self.size = float(np.square(terms.without_sides(gradient)).sum()), gradient.size
        self.matches = np.einsum("hto,hjto->jt", self._ahead @ terms.target(gradient).mT, self._back).ravel()
        self.lengths = np.einsum("ht,hjt->jt", (self._ahead**2).sum(2), np.einsum("hjto,hjto->hjt", *[self._back] * 2))
        self.lengths = self.lengths.ravel()

    def products(self, term: int) -> np.ndarray:
        direction, number = divmod(term, self._ahead.shape[1])
        pairs = zip(self._ahead, self._back, strict=True)
        return np.ravel(sum((ahead @ ahead[number]) * (back @ back[direction, number]) for ahead, back in pairs))

    def swaps(self) -> np.ndarray | None:
        """Training makes many neighbourhoods switch on the same units, and then only sums of them are seen."""
        if self._back.shape[1] > 1 or len(self.lengths) > _MOST_SWAPPED:
            return None
        scales = np.sqrt(self.lengths + 1e-12 * self.lengths.max())
        gram = sum(
            (ahead @ ahead.T) * (back[0] @ back[0].T) for ahead, back in zip(self._ahead, self._back, strict=True)
        )
        values, vectors = np.linalg.eigh(gram / np.outer(scales, scales))
        return np.linalg.qr(vectors[:, values < 1e-11] / scales[:, None])[0]


def fit(level: Level, gradient: np.ndarray, directions: np.ndarray, noise: float, limits: Limits) -> Fit:
    """`gradient` is the last convolution's, and `noise` the deviation of its entries."""
    assert level.below is not None
    count, width = len(level.stars), len(directions)
    most = min(count, 6 * len(level.below.node) + 40, 1000) * width
    limits.check(count * width * (level.network.row_bytes + 8 * most))
    terms = _Regressors(level, gradient, directions)
    least = max(4.5 * noise, 1e-6 * terms.total**0.5)
    chosen, factor = _select(terms, most, least, limits)
    basis, amounts, variances = _significant(chosen, factor[:, chosen], terms.matches[chosen], 2 * least)
    if not len(basis):
        return Fit([], np.zeros((0, width)), variances, terms.outputs[:0], False)
    left = terms.total - amounts @ terms.matches[basis]
    is_exact = bool(left <= 1e-8 * terms.total + 1.1 * noise**2 * terms.size and left < terms.total / 2)
    errors = max(1.5 * noise, 1e-7 * terms.total**0.5) * variances**0.5

    members: dict[int, set[int]] = defaultdict(set)
    summed: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(width))
    for term, leader, total in _shared(level, terms, factor, basis, amounts, is_exact):
        members[leader % count].add(term % count)
        summed[leader % count][leader // count] += total
    spread = dict.fromkeys(summed, errors.max()) | dict(zip((basis % count).tolist(), errors, strict=True))
    leaders = [one for one, total in summed.items() if np.linalg.norm(total) > 3 * spread[one]]
    groups, spreads = [sorted(members[one]) for one in leaders], np.array([spread[one] for one in leaders])
    totals = np.array([summed[one] for one in leaders])
    is_parallel = (factor[:, basis].T @ factor) ** 2 > (1 - 1e-9) * np.outer(terms.lengths[basis], terms.lengths)
    alike = (np.flatnonzero(is_parallel[np.isin(basis % count, group)].any(0)) % count for group in groups)
    parallels = [np.union1d(group, own).astype(int).tolist() for group, own in zip(groups, alike, strict=True)]
    return Fit(groups, totals, spreads * width**0.5, terms.outputs[leaders], is_exact, cache(terms.swaps), parallels)


def _select(terms: _Regressors, most: int, least: float, limits: Limits) -> tuple[np.ndarray, np.ndarray]:
    """Orthogonal least squares. Returns the chosen terms, and every term's coordinates in their orthonormal basis."""
    matches, lengths, factor = terms.matches, terms.lengths, np.empty((most, len(terms.lengths)))
    chosen: list[int] = []
    while len(chosen) < most:
        limits.check()
        gains = np.where(lengths > 1e-9 * terms.lengths, matches**2 / np.maximum(lengths, 1e-300), 0)
        if gains[best := int(gains.argmax())] <= least**2:
            break
        done = factor[: len(chosen)]
        row = factor[len(chosen)] = (terms.products(best) - done[:, best] @ done) / lengths[best] ** 0.5
        matches, lengths = matches - row * matches[best] / lengths[best] ** 0.5, lengths - row**2
        chosen.append(best)
    return np.array(chosen, int), factor[: len(chosen)]


def _significant(chosen: np.ndarray, root: np.ndarray, matches: np.ndarray, least: float) -> tuple[np.ndarray, ...]:
    """Drops, weakest first, the terms that noise could explain. Returns the rest, their amounts and their variances."""
    inverse, amounts = (cho_solve((root, False), wanted) for wanted in (np.eye(len(chosen)), matches))
    kept = np.ones(len(chosen), bool)
    while kept.any():
        worth = np.where(kept, amounts**2 / np.where(kept, inverse.diagonal(), 1), np.inf)
        if worth[worst := int(worth.argmin())] > least**2:
            break
        column = inverse[:, worst] / inverse[worst, worst]
        amounts, inverse, kept[worst] = amounts - column * amounts[worst], inverse - np.outer(column, inverse[worst]), 0
    return chosen[kept], amounts[kept], inverse.diagonal()[kept]


def _shared(
    level: Level, terms: _Regressors, factor: np.ndarray, basis: np.ndarray, amounts: np.ndarray, is_exact: bool
) -> Iterator[tuple[int, int, float]]:
    """Each term that could stand in for those of the `basis`, with the first of its equals and its amount."""
    near = np.union1d(np.flatnonzero(terms.lengths - (factor**2).sum(0) <= 1e-9 * terms.lengths), basis)
    own, lengths, places = factor[:, basis], terms.lengths[near], np.searchsorted(near, basis)
    products, totals = own.T @ factor[:, near], np.zeros(len(near))
    is_equal, totals[places] = lengths + terms.lengths[basis, None] - 2 * products <= 1e-10 * lengths, amounts
    leaders = np.where(is_equal.any(0), near[is_equal.argmax(1)][is_equal.argmax(0)], near)
    if is_exact and level.network.pooling and not level.network.open:
        shares = np.linalg.solve(own.T @ own, products)
        is_mix = (lengths - (shares * products).sum(0) <= 1e-9 * lengths) & ~is_equal.any(0)
        for place in np.flatnonzero(is_mix):  # a mix of several chosen terms, in their proportions, replaces them
            used = abs(shares[:, place]) > 1e-4
            ratios = totals[places[used]] / shares[used, place]
            if used.sum() > 1 and np.ptp(ratios) < 1e-3 * abs(ratios[0]):
                totals[places[used]], totals[place] = 0, ratios.mean()
        if is_mix.any():
            free = is_mix | is_equal.any(0)
            totals[free] = _balanced(level, near[free], shares[:, free], totals[free], leaders[free])
    return zip(near.tolist(), leaders.tolist(), totals, strict=True)


def _balanced(
    level: Level, terms: np.ndarray, shares: np.ndarray, totals: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Amounts with the same sum of terms in which every edge has two ends. They change groups as little as they can."""
    directions, numbers = np.divmod(terms, len(level.stars))
    ends = edge_ends([level.stars[number] for number in numbers])[0]
    free, rows = null_space(shares, rcond=1e-6), np.concatenate([ends * (directions == one) for one in set(directions)])
    moves = np.concatenate([rows, 1e-4 * (groups == np.unique(groups)[:, None])]) @ free
    wanted = np.pad(-rows @ totals, (0, len(moves) - len(rows)))
    return totals + free @ np.linalg.lstsq(moves, wanted, rcond=1e-6)[0]
