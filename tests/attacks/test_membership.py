import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve
from torch import nn

from attacks.membership import loss_attack, score_membership


def test_the_loss_attack_wins_against_no_defense_and_not_against_an_untrained_model():
    x, y, is_member = torch.randn(400, 20), torch.randint(10, (400,)), np.arange(400) < 200
    model = nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 10))
    low, high = score_membership(loss_attack(model(x), y), is_member).auc_interval
    assert low < 0.5 < high
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(model(x[:200]), y[:200]).backward()
        optimizer.step()
    assert score_membership(loss_attack(model(x), y), is_member).auc > 0.97


def test_scores_rank_as_the_loss_does_and_never_saturate():
    logits, labels = torch.randn(50, 4), torch.randint(4, (50,))
    order = F.cross_entropy(logits, labels, reduction="none").argsort(descending=True)
    assert loss_attack(logits, labels).argsort().tolist() == order.tolist()
    assert loss_attack(torch.tensor([[200.0, 0], [300, 0]]), torch.tensor([0, 0])).tolist() == [200, 300]


def test_a_broken_model_is_an_error_rather_than_a_failed_attack():
    with pytest.raises(ValueError, match="finite"):
        loss_attack(torch.full((3, 2), torch.nan), torch.zeros(3))
    with pytest.raises(ValueError, match="non-members"):
        score_membership([1, 2, 3], [True] * 3)


@given(seed=st.integers(0, 999), levels=st.sampled_from([1, 3, 1000]), members=st.integers(2, 300))
def test_agrees_with_scikit_learn_with_ties(seed, levels, members):
    truth = np.arange(members + 1000) < members
    scores = np.round((np.random.default_rng(seed).normal(size=len(truth)) + truth) * levels)
    found, (fpr, tpr, _) = score_membership(scores, truth), roc_curve(truth, scores, drop_intermediate=False)
    assert found.auc == pytest.approx(roc_auc_score(truth, scores))
    assert found.tpr_at_fpr == pytest.approx({"0.001": None, "0.01": tpr[fpr <= 0.01][-1], "0.1": tpr[fpr <= 0.1][-1]})


def test_the_interval_covers_the_truth_about_95_times_in_100():
    random, truth = np.random.default_rng(0), np.arange(200) < 100
    intervals = [score_membership(random.normal(size=200) + truth, truth).auc_interval for _ in range(400)]
    assert 0.92 < np.mean([low < 0.76025 < high for low, high in intervals]) < 0.98  # Φ(1/√2)
