"""A public basis for images: the cosine transform, from the lowest frequency up."""

import numpy as np
import torch
from scipy.fft import dctn, idctn
from torch import Tensor


class Frequencies:
    """The first `most` coordinates of images [n, channels, height, width] with pixels from 0 to 1."""

    def __init__(self, shape: tuple[int, ...], most: int) -> None:
        self._shape = shape
        channel, row, column = np.indices(shape).reshape(3, -1)
        levels = np.hypot(row / shape[1], column / shape[2]) * max(shape[1:]) * (1 + channel) + channel
        self._order = np.argsort(levels, kind="stable")[:most]
        self.spreads = torch.from_numpy(1 / (2 + levels[self._order])).float()  # as in most pictures

    def encode(self, images: Tensor) -> Tensor:
        parts = (dctn(part.numpy(), axes=(1, 2, 3), norm="ortho").reshape(len(part), -1) for part in images.split(4096))
        return torch.cat([torch.from_numpy(part[:, self._order]) for part in parts])

    def decode(self, coordinates: Tensor) -> Tensor:
        whole = np.zeros((len(coordinates), int(np.prod(self._shape))), np.float32)
        whole[:, self._order[: coordinates.shape[1]]] = coordinates.numpy()
        return torch.from_numpy(idctn(whole.reshape(-1, *self._shape), axes=(1, 2, 3), norm="ortho"))


def usual_radius(coordinates: int) -> float:
    """Roughly how far a picture lies from its class's mean. It only tunes how reports are weighted."""
    return 0.18 * coordinates**0.5
