import numpy as np
import pytest
import torch

from attacks.membership import score_membership
from attacks.synthetic import nearest_attack, shadow_attack
from generative import ImageSchema, PFGuard


def copying(x, y):
    return x + 0.01 * torch.randn_like(x), y


def overfitting(x, y, epsilon=None):
    generator = PFGuard(
        ImageSchema((1, 6, 6), 2), epsilon=epsilon, form="record", components=20, insecure_noise_seed=len(x)
    )
    return generator.fit(x, y).sample(1000, seed=0)[:2]


def private(x, y):
    return overfitting(x, y, epsilon=0.3)


def ignoring(x, y):
    return torch.rand(100, 1, 6, 6), torch.arange(100) % 2


@pytest.mark.parametrize(
    ("generator", "low", "high"),
    [(copying, 0.99, 1), (overfitting, 0.75, 1), (private, 0.35, 0.66), (ignoring, 0.35, 0.65)],
)
def test_both_win_against_a_generator_that_copies_or_overfits_and_against_no_other(generator, low, high):
    x, y, inside = torch.rand(160, 1, 6, 6), torch.arange(160) % 2, np.arange(160) < 80
    released = generator(x[inside], y[inside])
    for scores in (
        nearest_attack(released, (x, y)),
        nearest_attack(released, (x, y), reference=ignoring(x, y)),
        shadow_attack(released, (x, y), lambda own: generator(x[own], y[own]), shadows=6),
    ):
        assert low <= score_membership(scores, inside).auc <= high


def test_records_of_another_shape_are_refused():
    with pytest.raises(ValueError, match="same shape"):
        nearest_attack((torch.ones(2, 3), torch.zeros(2)), (torch.ones(2, 4), torch.zeros(2)))
