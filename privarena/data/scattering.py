"""Scattering features: a fixed wavelet transform that lets a linear model do well on small images.

Two scales and eight angles of Morlet wavelets (Bruna and Mallat, arXiv 1203.1513), as Tramèr and Boneh use them for
private training (arXiv 2011.11660). Each image is transformed by itself, so no privacy is spent.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from privacy.errors import require_choice
from privarena.data.records import Records, Source
from privarena.errors import UsageError

_ANGLES, _SIDE, _BORDER = 8, 32, 2


def features(source: Source, kind: str) -> Source:
    """`source` with each image replaced by its features. "upright_scattering" first takes the slant out of writing."""
    require_choice("data.features", kind, ["scattering", "upright_scattering"])
    if source.records.shape != (1, 28, 28):
        raise UsageError("data.features needs grey images of 28 × 28 pixels.")

    def transformed(records: Records) -> Records:
        found = scatter(upright(records.tensor) if kind == "upright_scattering" else records.tensor)
        for chunk in found.split(256):  # evening out the sizes is what lets one bound and one noise level suit all
            chunk.copy_(F.group_norm(chunk.clamp(min=0).sqrt(), 27, eps=1e-7))
        return replace(records, features=found)

    return replace(source, records=transformed(source.records), test=source.test and transformed(source.test))


def upright(images: Tensor) -> Tensor:
    """Centre each image's ink, and shear it so that its rows and columns are uncorrelated."""
    ink, places = images[:, 0] / images.sum((1, 2, 3)).clamp(min=1e-6)[:, None, None], (torch.arange(28) - 13.5) / 14
    row, column = ink.sum(2) @ places, ink.sum(1) @ places
    slant = ((ink @ places) @ places - row * column) / (ink.sum(2) @ places**2 - row**2).clamp(min=1e-6)
    ones = torch.ones_like(slant)
    moves = torch.stack([ones, slant, column, 0 * ones, ones, row], 1).view(-1, 2, 3)
    return F.grid_sample(images, F.affine_grid(moves, list(images.shape), False), "bicubic", align_corners=False)


def scatter(images: Tensor) -> Tensor:
    """[n, 1, 28, 28] -> [n, 81, 7, 7]: the local mean, 16 wavelet moduli, and 64 moduli of moduli."""
    fine, coarse = _wavelets(0.8), _wavelets(1.6)
    smooth, smooth_halved = _smoothing(1), _smoothing(2)
    found = images.new_empty(len(images), 1 + 2 * _ANGLES + _ANGLES**2, 7, 7)
    for chunk, out in zip(images.split(16), found.split(16), strict=True):
        padded = F.pad(chunk, [_BORDER] * 4)
        first = torch.cat([padded, _modulus(torch.fft.ifft2(torch.fft.fft2(padded) * fine))], 1)
        product = (torch.fft.fft2(first)[:, :, None] * coarse).flatten(1, 2)
        folded = product[..., :16, :] + product[..., 16:, :]  # folding the spectrum keeps every other pixel
        second = _modulus(torch.fft.ifft2(folded[..., :16] + folded[..., 16:])) / 4
        out.copy_(torch.cat([smooth @ first @ smooth.T, smooth_halved @ second @ smooth_halved.T], 1))
    return found


def _modulus(values: Tensor) -> Tensor:
    return values.real.square().addcmul_(values.imag, values.imag).sqrt_()


def _wavelets(width: float) -> Tensor:
    """The spectra of Morlet wavelets at each angle: a wave under a Gaussian, less what makes its mean zero."""
    offsets = torch.fft.fftfreq(_SIDE) * _SIDE
    angles = (torch.arange(_ANGLES) * math.pi / _ANGLES)[:, None, None]
    along = angles.cos() * offsets[:, None] + angles.sin() * offsets
    across = angles.cos() * offsets - angles.sin() * offsets[:, None]
    envelope = torch.exp(-(along**2 + across**2 / 4) / (2 * width**2)) / (4 * math.pi * width**2)
    wave = envelope * torch.exp(0.6j * math.pi / width * along)
    return torch.fft.fft2(wave - envelope * wave.sum((1, 2), keepdim=True) / envelope.sum((1, 2), keepdim=True))


def _smoothing(stride: int) -> Tensor:
    """[7, pixels]: Gaussian weights around every fourth pixel of the image."""
    centres = _BORDER + 1.5 + 4 * torch.arange(7)
    return torch.softmax(-((torch.arange(0, _SIDE, stride) - centres[:, None]) ** 2) / (2 * 1.6**2), 1)
