"""How much of each deepest neighbourhood the gradient holds.

With a mean or a sum over nodes, the last convolution's gradient is Σ c_t · u_t d_tᵀ over neighbourhoods t: u_t is what
the convolution sums at t's root, and d_t is the loss's gradient carried back to there. Both follow from t alone once
the gradient at the pooling is known, and that lies in a few `directions` which the last layer's gradient gives away.
So the c_t come from one sparse linear regression, with no label and no graph.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import cho_solve, null_space

from attacks.graph.colours import Level, edge_ends
from attacks.graph.limits import Limits


@dataclass(frozen=True)
class Fit:
    groups: list[list[int]]  # neighbourhoods that add the same term, so that only their total is known
    amounts: np.ndarray  # [groups, directions]
    errors: np.ndarray  # [groups], how far noise may have moved each
    outputs: np.ndarray  # [groups, width], what is pooled
    is_exact: bool  # nothing but noise is left over


class _Terms:
    """Term number j·T + t is neighbourhood t in direction j. Each head has its own factors."""

    def __init__(self, level: Level, gradient: np.ndarray, directions: np.ndarray) -> None:
        network, below = level.network, level.below
        assert below is not None
        conv, members = network.convs[below.depth], level.members
        scale = network.folded and network.folded.sent(below.degrees[members], (members >= 0).float())
        with torch.enable_grad():
            last = level.sums[-1].clone().requires_grad_()
            outputs = network.run(level.nodes, level.node, [*level.sums[:-1], last.clone()], scale)
            pulled = [
                torch.autograd.grad(outputs, last, direction.expand_as(outputs), retain_graph=True)[0]
                for direction in torch.from_numpy(directions).float()
            ]
        self.outputs, back = outputs.detach().numpy(), torch.stack(pulled).double().permute(2, 0, 1, 3)
        target = torch.from_numpy(gradient).unflatten(0, (conv.heads, -1))
        if conv.attends:
            side = torch.linalg.qr(conv.side_channels().double())[0]
            target, back = target - side @ (side.mT @ target), back - back @ side[:, None] @ side.mT[:, None]
        self.total, self.size = float(target.square().sum()), target.numel()
        basis, inputs = torch.linalg.qr(below.senders.inputs.double().T)  # fewer columns, and the same products
        self._ahead = conv.gather(below.senders, members, inputs.T.contiguous()).transpose(0, 1).contiguous().numpy()
        self._back = back.contiguous().numpy()  # [heads, directions, T, out]
        seen = self._ahead @ (target @ basis).mT.numpy()
        self.matches = np.einsum("hto,hjto->jt", seen, self._back).ravel()
        self.lengths = np.einsum("ht,hjt->jt", (self._ahead**2).sum(2), np.einsum("hjto,hjto->hjt", *[self._back] * 2))
        self.lengths = self.lengths.ravel()

    def products(self, term: int) -> np.ndarray:
        direction, number = divmod(term, self._ahead.shape[1])
        pairs = zip(self._ahead, self._back, strict=True)
        return sum((ahead @ ahead[number]) * (back @ back[direction, number]) for ahead, back in pairs).ravel()


def fit(level: Level, gradient: np.ndarray, directions: np.ndarray, noise: float, limits: Limits) -> Fit:
    """Orthogonal least squares: add the term that removes the most error, then drop those that noise could explain."""
    assert level.below is not None
    count, width = len(level.stars), len(directions)
    most = min(count, 6 * len(level.below.senders.inputs) + 40, 1000) * width
    limits.check(count * width * (level.network.row_bytes + 8 * most))
    terms = _Terms(level, gradient, directions)
    least = max(4.5 * noise, 1e-6 * terms.total**0.5)
    matches, lengths, factor = terms.matches.copy(), terms.lengths.copy(), np.empty((most, count * width))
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
    root = np.triu(factor[: len(chosen), chosen])
    inverse = cho_solve((root, False), np.eye(len(chosen))) if chosen else root
    amounts = cho_solve((root, False), terms.matches[chosen]) if chosen else np.zeros(0)
    kept = np.ones(len(chosen), bool)
    while kept.any():
        worth = np.where(kept, amounts**2 / np.where(kept, inverse.diagonal(), 1), np.inf)
        if worth[worst := int(worth.argmin())] > (2 * least) ** 2:
            break
        column = inverse[:, worst] / inverse[worst, worst]
        amounts, inverse, kept[worst] = amounts - column * amounts[worst], inverse - np.outer(column, inverse[worst]), 0
    left = terms.total - amounts[kept] @ terms.matches[chosen][kept]
    is_exact = bool(kept.any() and left <= 1e-8 * terms.total + 1.1 * noise**2 * terms.size and left < terms.total / 2)
    basis, amounts = np.array(chosen, int)[kept], amounts[kept]
    errors = max(1.5 * noise, 1e-7 * terms.total**0.5) * inverse.diagonal()[kept] ** 0.5
    if not len(basis):
        return Fit([], np.zeros((0, width)), errors, terms.outputs[:0], False)

    # Other terms in the span of the chosen ones could stand in for them.
    near = np.flatnonzero(lengths <= 1e-9 * terms.lengths) if is_exact else np.arange(len(lengths))
    near = np.union1d(near, basis)
    own = factor[: len(chosen), basis]
    products = own.T @ factor[: len(chosen), near]
    gaps = terms.lengths[near] + terms.lengths[basis, None] - 2 * products
    is_equal = gaps <= 1e-10 * terms.lengths[near]
    totals = np.zeros(len(near))
    totals[np.searchsorted(near, basis)] = amounts
    group_of = np.where(is_equal.any(0), near[is_equal.argmax(1)][is_equal.argmax(0)], near)  # its first equal
    if is_exact and level.network.pooling:
        shares = np.linalg.solve(own.T @ own, products)
        is_within = terms.lengths[near] - (shares * products).sum(0) <= 1e-9 * terms.lengths[near]
        if (is_mix := is_within & ~is_equal.any(0)).any():
            for place in np.flatnonzero(is_mix):  # a mix of several chosen terms, in their proportions, replaces them
                used = abs(shares[:, place]) > 1e-4
                ratios = totals[places := np.searchsorted(near, basis[used])] / shares[used, place]
                if used.sum() > 1 and np.ptp(ratios) < 1e-3 * abs(ratios[0]):
                    totals[places], totals[place] = 0, ratios.mean()
            own = is_within | is_equal.any(0)
            totals[own] = _balanced(level, near[own], shares[:, own], totals[own], group_of[own])

    members: dict[int, set[int]] = defaultdict(set)
    summed: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(width))
    for term, leader, total in zip(near.tolist(), group_of.tolist(), totals, strict=True):
        members[leader % count].add(term % count)
        summed[leader % count][leader // count] += total
    spread = dict.fromkeys(summed, errors.max()) | dict(zip((basis % count).tolist(), errors, strict=True))
    leaders = [one for one, total in summed.items() if np.linalg.norm(total) > 3 * spread[one]]
    return Fit(
        [sorted(members[one]) for one in leaders],
        np.array([summed[one] for one in leaders]),
        np.array([spread[one] for one in leaders]) * width**0.5,
        terms.outputs[leaders],
        is_exact,
    )


def _balanced(level: Level, terms: np.ndarray, shares: np.ndarray, totals: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The amounts with the same sum of terms in which every edge has two ends, moved between groups as little as can be."""
    count = len(level.stars)
    ends = [edge_ends([level.stars[term % count] for term in terms])[0] * (terms // count == j) for j in np.unique(terms // count)]
    free, rows = null_space(shares, rcond=1e-6), np.concatenate(ends)
    moves = np.concatenate([rows, 1e-4 * (groups == np.unique(groups)[:, None])]) @ free
    wanted = np.pad(-rows @ totals, (0, len(moves) - len(rows)))
    return totals + free @ np.linalg.lstsq(moves, wanted, rcond=1e-6)[0]
