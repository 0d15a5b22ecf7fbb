"""The stars behind the first convolution's gradient, where only linear maps follow the second.

The second's gradient then holds a few sums over the nodes, and no span. But every node is handed the loss's gradient
from the same few `directions` q, so the first's is Σ c_t · (m_t ⊙ q) u_tᵀ over stars t: u_t is the features that the
convolution sums, and m_t the slope of the activation there. Each star decides both, and few stars explain it all.
"""

import numpy as np
import torch
from torch import Tensor

from attacks.graph.neighbourhoods.climbing import Climber, Score
from attacks.graph.neighbourhoods.colours import Star, padded
from attacks.graph.neighbourhoods.regression import EXACT, StarRegression
from attacks.graph.reading.spans import ROUNDING

_WEAKEST = 0.03  # a direction of x that is weaker than this share of the strongest isn't raised any further


class TermRegression(StarRegression):
    """Both sides of the gradient are rescaled, so that each unit and each direction of x counts about the same."""

    significance = 0.01

    def __init__(self, climber: Climber, gradient: np.ndarray, directions: np.ndarray, noise: float) -> None:
        level = climber.level
        super().__init__(climber, 0)
        self._conv = conv = level.network.convs[0]
        self.width, heads = len(directions), conv.heads
        sizes = np.linalg.norm(directions, axis=0)
        scales = 1 / np.hypot(sizes, 0.1 * sizes.mean())
        self._directions = torch.from_numpy(directions * scales).unflatten(1, (heads, -1)).transpose(0, 1)
        self._sizes = self._directions.square().sum(1).sqrt().float()  # [heads, out]
        sides = conv.side_channels().double() * torch.from_numpy(scales).view(heads, -1, 1)
        self._sides = torch.linalg.qr(sides)[0] if conv.attends else sides
        basis, inputs = torch.linalg.qr(level.senders.inputs[:, level.senders.inputs.any(0)].double().T)
        target = torch.from_numpy(gradient * scales[:, None])[:, level.senders.inputs.any(0)] @ basis
        target = self._without_sides(target.unflatten(0, (heads, -1)))
        _, values, turn = torch.linalg.svd(target.flatten(0, 1), full_matrices=False)
        self._most = min(600, len(gradient) * int((values > 1e-5 * values[0]).sum()) // 4)  # or anything would fit
        whitening = turn.T / torch.hypot(values, _WEAKEST * values[0])
        self._target = self._missing = (target @ whitening) / (length := (target @ whitening).norm())
        self._inputs = (inputs.T @ whitening).contiguous()
        expected = (noise**2 + ROUNDING**2 * np.square(gradient).mean()) * np.square(scales).sum()
        self.floor = EXACT + 1.3 * expected * float(whitening.square().sum() / length**2)
        self._terms = self._known = torch.zeros(heads, 0, inputs.shape[0]), torch.zeros(heads, 0, self._sizes.shape[1])

    def _without_sides(self, columns: Tensor) -> Tensor:
        """[heads, out, k], less what the attention's own gradient may have added."""
        return columns - self._sides @ (self._sides.mT @ columns)

    def _factors(self, stars: np.ndarray, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each star's u and m, as [heads, stars, ...]."""
        level, members = self.climber.level, torch.from_numpy(stars)
        slopes = level.network.slopes(level.nodes, members[:, 0], self._conv.gather(level.senders, members))
        return self._conv.gather(level.senders, members, inputs).transpose(0, 1), slopes.transpose(0, 1)

    def _regressors(self, stars: list[Star]) -> tuple[np.ndarray, np.ndarray]:
        self._terms = ahead, slopes = self._factors(padded(stars), self._inputs)
        self._back = self._without_sides((slopes[:, :, None] * self._directions[:, None]).flatten(1, 2).mT).mT
        products = (self._back @ self._back.mT).view(len(ahead), len(stars), self.width, len(stars), self.width)
        gram = products.mul_((ahead @ ahead.mT)[:, :, None, :, None]).sum(0).flatten(2).flatten(0, 1)
        matches = ((self._back @ self._target) * ahead.repeat_interleave(self.width, 1)).sum((0, 2))
        return gram.numpy(), matches.numpy()[:, None]

    def _keep(self, chosen: np.ndarray, coefficients: np.ndarray) -> None:
        (ahead, slopes), own = self._terms, np.unique(chosen // self.width)
        fitted = (self._back[:, chosen] * torch.from_numpy(coefficients)).mT @ ahead[:, chosen // self.width]
        self._missing, self._known = self._target - fitted, (ahead[:, own], slopes[:, own])

    def _score(self) -> Score:
        """A star's terms for all directions are taken to overlap the known ones as much as one mean term does."""
        inputs, sizes, (ahead, slopes) = self._inputs.float(), self._sizes[:, None], self._known
        back = (slopes * sizes).double()
        gram = ((ahead @ ahead.mT) * (back @ back.mT)).sum(0)
        root = torch.linalg.cholesky(gram + 1e-7 * gram.diag().diag() + 1e-30 * torch.eye(len(gram)))
        unmix = torch.linalg.solve_triangular(root, torch.eye(len(gram)).double(), upper=False).T.float()
        ahead, back = ahead.float().mT, (back * sizes).float().mT
        missing, directions = (self._missing / self._missing.norm()).float().mT, self._directions.float().mT

        def score(stars: np.ndarray) -> Tensor:
            u, m = self._factors(stars, inputs)
            matches = ((u @ missing).mul_(m) @ directions).sum(0)
            known = (((u @ ahead) * (m @ back)).sum(0) @ unmix).square_().sum(1)
            lengths = (u.square().sum(2) * (m.square_() @ sizes.square().mT)[..., 0]).sum(0)
            return matches.square_().sum(1) / ((lengths - known).clamp_(min=0) + 1e-4 * lengths + 1e-20)

        return score
