"""Each trap of a teacher ensemble's accounting is a test here, or in tests/generative."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare, norm

from privacy import BudgetExceededError, LedgerFile, PrivacyError
from privacy.teachers import Aggregator, Resampler, Shards, pate_labels


def exact():
    return Aggregator(None, 1e-5, insecure_noise_seed=0)


def seeded(epsilon=1, **options):
    return Aggregator(epsilon, 1e-5, insecure_noise_seed=0, **options)


@pytest.mark.parametrize(("epsilon", "mu"), [(10, 2.0004), (1, 0.26805)])
def test_the_budget_is_that_of_the_closed_form(epsilon, mu):
    aggregator = seeded(epsilon)
    own = 1 / aggregator.noise_multiplier
    assert own == pytest.approx(mu, rel=1e-3)
    assert norm.cdf(own / 2 - epsilon / own) - math.exp(epsilon) * norm.cdf(-own / 2 - epsilon / own) <= 1e-5
    assert 0.99 * epsilon < aggregator.report().epsilon <= epsilon


def releases(aggregator, shards):
    """Each kind of release, of nothing at all, with the sensitivity that it must have."""
    block, zeros, ones = (np.zeros(1, int), 1), torch.zeros(1, 150), np.zeros(1)
    return [
        (aggregator.gradients(torch.zeros(3, 100, 200), 0.25).numpy(), 2),
        (aggregator.histograms(shards, [(block[0], 20_000)], ones, 0.25)[0], 2**0.5 if shards.has_teachers else 1),
        (aggregator.moments(shards, (block[0], 150), zeros, ones, 0.25, anchor=1)[1].numpy(), 1 + shards.has_teachers),
        (
            aggregator.moments(shards, block, zeros, ones, 0.25, anchor=1, second=True)[1].numpy(),
            2**0.5 if shards.has_teachers else 1,
        ),
    ]


@pytest.mark.parametrize("teachers", [None, 5])
@pytest.mark.parametrize("secure", [False, True])
def test_the_noise_is_what_was_charged_and_no_more_can_be_spent(teachers, secure):
    aggregator = Aggregator(1, 1e-5, secure_mode=secure)
    for noise, sensitivity in releases(aggregator, aggregator.shards(1, teachers)):
        assert noise.std() == pytest.approx(sensitivity / 0.26805 / 0.25**0.5, rel=0.04)
    with pytest.raises(BudgetExceededError):
        aggregator.gradients(torch.zeros(1, 1, 1), 1e-6)
    with pytest.raises(PrivacyError, match="twice"):
        copy.deepcopy(aggregator)


@given(st.integers(0, 10**6), st.sampled_from([None, 1, 3]), st.booleans())
def test_no_neighbour_moves_a_sum_by_more_than_its_sensitivity(seed, teachers, by_person):
    rng = np.random.default_rng(seed)
    ids = rng.integers(4, size=12) if by_person else np.arange(12)
    owner = ids if teachers is None else rng.integers(teachers, size=12)[ids]
    vectors = torch.from_numpy(rng.normal(size=(12, 3)) * 10.0 ** rng.integers(-3, 4, size=(12, 1)))
    vectors[rng.integers(12)] = rng.choice([math.nan, math.inf, 1e200, 0])
    cells, found = rng.integers(3, size=12), []
    for kept in (ids >= 0, ids != ids[0]):
        shards, aggregator = (
            Shards(owner[kept], 12, teachers is not None, by_person),
            Aggregator(None, 1e-5, by_person=by_person),
        )
        weights, blocks = shards.balanced(cells[kept]), (cells[kept], 3)
        sums = [np.concatenate(aggregator.histograms(shards, [blocks, (cells[kept] % 2, 2)], weights, 0.3))]
        for second in (False, True):
            mass, total = aggregator.moments(shards, blocks, vectors[kept], weights, 0.3, anchor=0.5, second=second)
            sums.append(np.append(0.5 * mass, total))
        found.append(sums)
    bounds = [1, 1, 1] if teachers is None else [2**0.5, 2, 2**0.5]
    assert all(np.linalg.norm(a - b) <= bound + 1e-9 for a, b, bound in zip(*found, bounds, strict=True))


def test_moments_against_a_loop():
    vectors, block = torch.randn(9, 2).double(), np.arange(9) % 2
    aggregator = exact()
    mass, total = aggregator.moments(
        aggregator.shards(9, None), (block, 2), vectors, np.ones(9), 1, anchor=2, second=True
    )
    scales = [1 / math.hypot(2, one @ one) for one in vectors]
    assert float(mass[0]) == pytest.approx(sum(scales[::2]))
    assert torch.allclose(total[1], sum(s * v.outer(v) for s, v in zip(scales[1::2], vectors[1::2], strict=True)))


@pytest.mark.parametrize("top_k", [None, 2])
def test_trap_1_a_steps_samples_are_one_release(top_k):
    """A teacher that flips its advice on all 32 samples moves the whole release by 2, and not by 2 for each."""
    advice = 1e6 * torch.ones(1, 32, 8)
    assert float(
        (exact().gradients(advice, 1, top_k=top_k) - exact().gradients(-advice, 1, top_k=top_k)).norm()
    ) == pytest.approx(2)


def test_trap_2_no_gain_from_sampling_is_claimed():
    (entry,) = seeded().report().to_dict()["ledger"]["entries"]
    assert (entry["sample_rate"], entry["neighbours"]) == (1, "add_remove")


def test_trap_3_removing_a_record_moves_no_other():
    ids = np.arange(12_000)
    whole, fewer = (seeded(by_person=True).shards(len(own), 1000, own).owner for own in (ids, ids[1:]))
    assert (whole[1:] == fewer).all()
    for owner in (whole, seeded().shards(12_000, 1000).owner):
        sizes = np.bincount(owner, minlength=1000)
        assert chisquare(sizes).pvalue > 1e-3
        assert 10 < sizes.var() < 14  # as independent draws give; equal slices would give 0
    assert (Aggregator(1, 1e-5).shards(99, 9).owner != Aggregator(1, 1e-5).shards(99, 9).owner).any()


def test_trap_3_an_empty_shard_draws_no_record():
    shards = Shards(np.array([2, 0, 2]), 4, True, False)
    drawn = Resampler(shards, np.ones(3), leave_one_out=True).draw(50, exact().source())
    assert [set(row) for row in drawn.tolist()] == [{1}, {3}, {0, 2}, {3}]


def test_trap_4_weights_and_draws_depend_on_no_other_shard():
    shards, groups = Shards(np.arange(40) % 4, 4, True, False), np.arange(40) // 30
    changed = groups.copy()
    changed[0] = 5
    first, second = (Resampler(shards, shards.balanced(own)).draw(200, exact().source()) for own in (groups, changed))
    assert (first != second).any(1).tolist() == [True, False, False, False]


@pytest.mark.parametrize(("kind", "share"), [("local", 0.43), ("public", 0.45), ("leave_one_out", 0.49)])
def test_balance_in_shards_of_ten(kind, share):
    groups, aggregator = (np.arange(100_000) % 5 == 0).astype(int), exact()
    shards = aggregator.shards(100_000, 10_000)
    weights = shards.balanced(groups) if kind == "local" else 1 + 3.0 * groups
    drawn = Resampler(shards, weights, leave_one_out=kind == "leave_one_out").draw(8, aggregator.source())
    assert groups[drawn[drawn < 100_000]].mean() == pytest.approx(share, abs=0.02)


def test_trap_5_a_persons_records_and_their_variants_share_a_teacher():
    aggregator = seeded(by_person=True)
    owner = aggregator.shards(6, 10**6, [7, 7.0, "7 ", "7", "Ann", "Ann"]).owner
    assert (len(set(owner[:4])), len(set(owner[4:])), len(set(owner))) == (1, 1, 2)
    assert "all the records of any one person" in str(aggregator.report())
    with pytest.raises(PrivacyError, match="no id"):
        aggregator.shards(2, 5, [1, math.nan])
    for ids in (["aB", "Ab"], ["007", 7], ["a b", "a  b"]):
        with pytest.raises(PrivacyError, match="one person or two"):
            aggregator.shards(2, None, ids)
    with pytest.raises(PrivacyError, match="claim would be wrong"):
        aggregator.shards(2, 5)


def test_trap_6_the_cost_is_the_same_whether_the_teachers_agree_or_not():
    wins = []
    for votes in (np.zeros((400, 50)), np.arange(400)[:, None] % 2 * np.ones(50)):
        aggregator = seeded(5)
        wins.append((aggregator.argmax(votes, 2, 1) == 0).mean())
        assert aggregator.report().epsilon == seeded(5).report().epsilon
    assert wins[0] == 1
    assert 0.3 < wins[1] < 0.7


def test_the_noisy_vote_flips_as_often_as_its_noise_says():
    aggregator, votes = seeded(10), np.zeros((100, 20_000))
    expected = norm.cdf(-100 / (2**0.5 * math.sqrt(2 * 20_000) / 2.0004))
    assert aggregator.argmax(votes, 2, 1).mean() == pytest.approx(expected, abs=0.01)


def test_trap_8_a_report_that_is_not_finite_counts_as_zero():
    reports = torch.randn(3, 4, 5) / 100
    reports[1, 0, 0] = math.nan
    assert torch.allclose(exact().gradients(reports, 1).float(), reports[0] + reports[2])


def test_the_ledger_is_charged_first_and_keeps_people_apart_from_records(tmp_path):
    file = LedgerFile(tmp_path / "ledger.json", budget=1.2)
    seeded(ledger=file).gradients(torch.zeros(1, 1, 1), 0.01)
    assert file.get_epsilon(1e-5) == pytest.approx(1, abs=0.01)
    assert "void against anyone who knows it" in str(file.report(1e-5))
    with pytest.raises(BudgetExceededError):
        seeded(ledger=file).gradients(torch.zeros(1, 1, 1), 0.01)
    with pytest.raises(PrivacyError, match="don't compose"):
        seeded(0.1, ledger=file, by_person=True).gradients(torch.zeros(1, 1, 1), 0.01)


def test_pate_gives_each_record_to_one_teacher_and_learns():
    x, queries, seen = np.random.default_rng(0).normal(size=2000), np.linspace(-2, 2, 20), []

    def teach(indices):
        seen.extend(indices)
        return queries > x[indices].mean()

    labels = pate_labels(teach, seeded(3), records=2000, teachers=200, queries=20, classes=2)
    assert sorted(seen) == list(range(2000))
    assert (labels == (queries > 0)).mean() >= 0.95


def test_trap_8_no_global_generator_carries_a_shard_to_the_next_teacher_or_the_student():
    draws = (random.random, np.random.random, lambda: torch.rand(1).item())
    found = []
    for records in (40, 41):
        for reseed in (random.seed, np.random.seed, torch.manual_seed):
            reseed(0)
        found.append(seen := [])

        def teach(indices, seen=seen):
            seen.append([[draw() for _ in indices][0] for draw in draws])  # noqa: RUF015
            return [0]

        pate_labels(teach, seeded(), records=records, teachers=3, queries=1, classes=2)
        seen.append([draw() for draw in draws])
    assert found[0] == found[1]
