"""Scattering features, against Kymatio's."""

import pytest
import torch
import torch.nn.functional as F
from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D
from sklearn.datasets import load_digits

from privarena.data.records import Records, Source
from privarena.data.scattering import features, scatter, upright
from privarena.errors import UsageError


def digits(count):
    images = torch.tensor(load_digits().images[:count] / 16).float()[:, None]
    return F.pad(F.interpolate(images, 20, mode="bilinear"), [4] * 4)


def test_each_channel_follows_one_of_kymatios_of_the_same_order():
    images = digits(200)
    ours, theirs = scatter(images).mean((2, 3)), ScatteringTorch2D(2, (28, 28))(images)[:, 0].mean((2, 3))
    for order in (slice(0, 1), slice(1, 9), slice(9, 17), slice(17, 81)):
        size = order.stop - order.start
        match = torch.corrcoef(torch.cat([ours[:, order], theirs[:, order]], 1).T)[:size, size:].max(1)
        assert match.values.min() > 0.97  # the borders are treated differently
        assert len(match.indices.unique()) == size


def test_an_image_is_transformed_by_itself_and_a_blank_one_stays_finite():
    images = torch.cat([digits(40), torch.zeros(1, 1, 28, 28)])
    whole, alone = (
        features(Source(Records(part, torch.zeros(len(part))), 10), "upright_scattering").records.tensor
        for part in (images, images[20:21])
    )
    torch.testing.assert_close(whole[20:21], alone, atol=1e-3, rtol=0)
    assert whole.isfinite().all()


def test_a_slanted_stroke_comes_out_upright():
    stroke = upright(F.pad(torch.eye(12), [3, 13, 8, 8])[None, None])[0, 0]
    assert stroke[:, 13:15].sum() > 0.95 * stroke.sum()


def test_other_records_are_refused():
    with pytest.raises(UsageError, match="28"):
        features(Source(Records(torch.zeros(3, 64), torch.zeros(3)), 10), "scattering")
