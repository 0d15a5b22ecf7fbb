"""Other neighbours, groups, tuning and hard settings, against dp-accounting's own accountant and closed forms."""

import math

import dp_accounting as peer
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.stats import binom

from privacy import PrivacyError
from privacy.accounting import accountant
from privacy.accounting.events import Analysis, Event, Tuning
from privacy.accounting.risk import Risk

RUNNING = [Event(0.01, 1, 1000)]


def ours(events, delta=1e-5, **analysis):
    return accountant.epsilon(events, delta, Analysis(**analysis)).epsilon


def at_our_grid(events, described, relation=peer.NeighboringRelation.ADD_OR_REMOVE_ONE, **analysis):
    bound = accountant.epsilon(events, 1e-5, Analysis(**analysis))
    grid = 2.0 ** int(bound.accountant.rpartition("^")[2])
    return bound.epsilon, peer.pld.PLDAccountant(relation, grid).compose(described).get_epsilon(1e-5)


@given(rate=st.floats(0.01, 0.9), sigma=st.floats(0.6, 20), steps=st.integers(1, 500), replace=st.booleans())
def test_agrees_with_the_stock_accountant(rate, sigma, steps, replace):
    described = peer.SelfComposedDpEvent(peer.PoissonSampledDpEvent(rate, peer.GaussianDpEvent(sigma)), steps)
    relation = peer.NeighboringRelation["REPLACE_ONE" if replace else "ADD_OR_REMOVE_ONE"]
    found, expected = at_our_grid([Event(rate, sigma, steps)], described, relation, replace=replace)
    assume(found < 600)  # past that, the stock accountant underflows
    assert found == pytest.approx(expected, rel=1e-5)


@given(rate=st.floats(0.1, 0.9), sigma=st.floats(3, 10), size=st.integers(2, 5))
@settings(max_examples=3)
def test_groups_agree_with_the_stock_accountant(rate, sigma, size):
    step = peer.dp_event.MixtureOfGaussiansDpEvent(sigma, range(size + 1), binom.pmf(range(size + 1), size, rate))
    found, expected = at_our_grid([Event(rate, sigma, 20)], peer.SelfComposedDpEvent(step, 20), group_size=size)
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("events", "analysis", "expected"),
    [
        (RUNNING, {"replace": True}, 2.843),
        (RUNNING, {"group_size": 2}, 3.98),
        (RUNNING, {"group_size": 4}, 8.90),
        ([Event(1, 1, 10)], {}, 17.86),
        ([Event(1, 1, 10)], {"replace": True}, 46.21),
        ([Event(1, 3, 10)], {"group_size": 3}, 17.86),
        (RUNNING, {"tuning": Tuning(10)}, 3.52),
        (RUNNING, {"tuning": Tuning(10, "geometric")}, 4.10),
        (RUNNING, {"tuning": Tuning(10, "poisson")}, 4.33),
        (RUNNING, {"tuning": Tuning(100)}, 4.30),
        (RUNNING * 10, {}, 6.19),
        (RUNNING * 100, {}, 25.57),
    ],
)
def test_reference_values(events, analysis, expected):
    assert ours(events, **analysis) == pytest.approx(expected, rel=0.003)


@pytest.mark.parametrize(
    ("event", "delta", "low", "high"),
    [
        (Event(0.01, 50, 100), 1e-5, 0.0043, 0.0046),
        (Event(1e-4, 0.8, 10**6), 1e-7, 0.903, 0.933),
        (Event(0.1, 0.5, 1000), 1e-5, 126.1, 127),
        (Event(0.5, 0.3, 1000), 1e-5, 2690, 2725),
        (Event(0.01, 0, 10), 1e-5, math.inf, math.inf),
        (Event(0.001, 10, 1), 0.1, 0, 0),
        (Event(1, 0.05, 1), 1e-5, 284.3, 295),
        (Event(1e-5, 1e5, 10**12), 1e-14, 6e-4, 1),
        (Event(1e-6, 100, 10**9), 1e-9, 0.001, 0.03),
    ],
)
def test_hard_settings(event, delta, low, high):
    assert low <= ours([event], delta) <= high


def test_rdp_bounds_lie_above():
    for analysis in ({}, {"replace": True}, {"group_size": 3}):
        assert ours(RUNNING, method="rdp", **analysis) > ours(RUNNING, **analysis)
    assert ours(RUNNING, method="rdp") == pytest.approx(2.1014, rel=1e-3)


def test_laplace_releases_compose_with_the_rest():
    assert ours([Event(1, 2, 1, "laplace")], 1e-9) == pytest.approx(0.5, abs=0.005)
    assert ours([Event(1, 2, 1, "laplace")], 1e-9, group_size=3) == pytest.approx(1.5, abs=0.02)
    assert 1.83 < ours([*RUNNING, Event(1, 2, 1, "laplace")]) < 2.34


def test_thousands_of_noise_levels_are_rounded_against_the_user():
    events = [Event(0.01, 2 + step * 1e-6, 1) for step in range(3000)]
    assert ours([Event(0.01, 2, 3000)]) * 0.998 <= ours(events) <= ours([Event(0.01, 2, 3000)]) * 1.01


def test_replacing_a_sampled_group_is_refused():
    with pytest.raises(PrivacyError, match="not both"):
        ours(RUNNING, replace=True, group_size=2)


@pytest.mark.parametrize(
    ("events", "mu", "regret"), [(RUNNING, 0.474, 0.02), ([Event(0.328, 9.4, 2000)], 1.568, 0.0015)]
)
def test_gaussian_dp(events, mu, regret):
    found = Risk.of(events).gaussian()
    assert found[0] == pytest.approx(mu, rel=0.003)
    assert 0 < found[1] < regret


@pytest.mark.parametrize("distribution", ["logarithmic", "geometric", "poisson"])
def test_the_number_of_tuning_runs_has_the_mean_that_is_charged(distribution):
    random = np.random.default_rng(0)
    assert np.mean([Tuning(5, distribution).draw(random) for _ in range(5000)]) == pytest.approx(5, rel=0.06)
