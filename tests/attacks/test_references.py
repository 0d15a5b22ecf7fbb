"""LiRA and RMIA beside direct, slow forms of their formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import beta, norm

from attacks.membership import lira_attack, loss_attack, reference_splits, rmia_attack, score_membership


def case(models, seed=0, size=30):
    random, inside = np.random.default_rng(seed), reference_splits(size, models, seed)
    labels, references = random.integers(4, size=size), random.normal(size=(models, size, 4))
    references[:, np.arange(size), labels] += 2 * inside
    return random.normal(size=(size, 4)), labels, references, inside


def chance(logits, label):
    return softmax(logits)[label]


@pytest.mark.parametrize("models", [4, 16, 64])
@pytest.mark.parametrize("online", [True, False])
def test_lira_is_its_formula(models, online):
    logits, labels, references, inside = given_case = case(models)

    def odds(row, label):
        return np.log(chance(row, label) / (1 - chance(row, label)))

    def normal(n, side):
        samples = [
            [odds(references[m, k], labels[k]) for m in range(models) if inside[m, k] == side] for k in range(30)
        ]
        variances = [np.var(one, ddof=1) for one in samples]
        return np.mean(samples[n]), np.sqrt(variances[n] if models >= 64 else np.mean(variances))

    for n, found in list(enumerate(lira_attack(*given_case, online=online)))[:5]:
        own, (mean, deviation) = odds(logits[n], labels[n]), normal(n, False)
        ratio = norm.logpdf(own, *normal(n, True)) - norm.logpdf(own, mean, deviation)
        assert found == pytest.approx(ratio if online else (own - mean) / deviation)


@given(st.sampled_from([2, 6]), st.booleans(), st.sampled_from([1, 2]), st.floats(0, 1), st.integers(0, 99))
def test_rmia_is_its_formula(models, online, gamma, slope, seed):
    logits, labels, references, inside = given_case = case(models, seed)

    def ratio(n):
        mean = np.mean([chance(references[m, n], labels[n]) for m in range(models) if online or not inside[m, n]])
        return chance(logits[n], labels[n]) / (mean if online else ((1 + slope) * mean + 1 - slope) / 2)

    ratios = [ratio(n) for n in range(30)]
    found = rmia_attack(*given_case, online=online, slope=slope, gamma=gamma, population=np.arange(30) >= 10)
    assert found.tolist() == [np.mean([own / other > gamma for other in ratios[10:]]) for own in ratios]


def test_both_beat_the_loss_where_records_differ_in_hardness():
    random, inside = np.random.default_rng(0), reference_splits(4000, 18)
    margins = random.normal(0, 2, 4000) + inside + random.normal(0, 0.3, inside.shape)
    logits, labels = np.stack([margins, np.zeros_like(margins)], 2), np.zeros(4000, int)
    loss, *stronger = (
        score_membership(scores, inside[0]).tpr_at_fpr["0.01"]
        for scores in (
            loss_attack(logits[0], labels),
            lira_attack(logits[0], labels, logits[2:], inside[2:]),
            lira_attack(logits[0], labels, logits[2:], inside[2:], online=False),
            rmia_attack(logits[0], labels, logits[2:4], inside[2:4]),
        )
    )
    assert min(stronger) > 3 * loss


@given(st.integers(2, 50), st.integers(1, 5))
def test_each_candidate_is_in_half_the_references_and_more_extend_fewer(size, pairs):
    inside = reference_splits(size, 2 * pairs)
    assert (inside.sum(0) == pairs).all()
    assert (reference_splits(size, 2 * pairs + 2)[:-2] == inside).all()


def test_references_that_cannot_serve_are_refused():
    logits, labels, references, inside = case(2)
    for attack, used, cause in [
        (lira_attack, inside, "4 reference models"),
        (rmia_attack, inside | True, "left out"),
        (rmia_attack, inside & False, "give the slope"),
        (rmia_attack, inside.T, "Expected inside"),
    ]:
        with pytest.raises(ValueError, match=cause):
            attack(logits, labels, references, used)


def test_with_a_sure_threshold_the_interval_of_a_rate_is_clopper_and_pearsons():
    found = score_membership([5] * 30 + [0] * 170 + [1] * 1000, np.arange(1200) < 200)
    assert found.tpr_interval["0.01"] == pytest.approx([beta.ppf(0.025, 30, 171), beta.ppf(0.975, 31, 170)])
    assert found.tpr_interval["0.001"] is None
