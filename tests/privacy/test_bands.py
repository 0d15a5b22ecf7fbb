"""Banded noise: its correlation, its sampling and its cost."""

import numpy as np
import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, pld
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, special, stats
from support.loops import Case, Loop, labelled, mlp
from torch import nn

from privacy import BudgetExceededError, DiSK, PrivacyEngine, PrivacyError, Report
from privacy.core.banded_noise import BandedNoise


def toeplitz(bands, steps):
    terms = np.abs(special.binom(-0.5, np.arange(bands)))
    return linalg.toeplitz(np.pad(terms / np.linalg.norm(terms), (0, steps))[:steps], np.zeros(steps))


def silent(count=12):
    return Case(nn.Linear(200, 100).double(), labelled(torch.randn(count, 200)), lambda m, b: (0 * m(b[0])).mean())


@pytest.mark.parametrize("secure", [False, True])
def test_the_matrix_turns_what_was_released_into_white_noise(secure):
    engine = PrivacyEngine(secure_mode=secure)
    loop = Loop.of(silent(), engine=engine, batch_size=3, bands=3, noise_multiplier=1.5, max_grad_norm=2)
    white = toeplitz(3, 12) @ torch.stack(loop.epochs(3)).numpy() / 3
    assert np.abs(np.cov(white) - np.eye(12)).max() < 0.06
    assert stats.kstest(white.ravel(), "norm").pvalue > 1e-7


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(2, 6), st.lists(st.integers(1, 2), min_size=1, max_size=20))
def test_with_any_gaps_a_records_steps_move_disjoint_rows_by_at_most_one(bands, strides):
    turns, noise, key = np.cumsum(strides), BandedNoise(bands), torch.zeros(1)
    rows = [
        noise.correlate(key, row, int(turn)) for row, turn in zip(torch.eye(len(turns)).double(), turns, strict=True)
    ]
    matrix = np.linalg.inv(torch.stack(rows).numpy())
    assert np.linalg.norm(matrix, axis=0).max() <= 1 + 1e-9
    for group in range(bands):
        assert (np.abs(matrix[:, turns % bands == group]) > 1e-9).sum(1).max() <= 1


def test_a_record_is_drawn_only_on_its_turn_even_when_passes_are_cut_short():
    case = mlp(200)
    case.records = [(torch.full((5,), index).double(), y) for index, (_, y) in enumerate(case.records)]
    loop, joined = Loop.of(case, batch_size=20, bands=4, noise_multiplier=1.0), []
    for length in [10, 3, 1, 7] * 10:
        for _, batch in zip(range(length), loop.loader, strict=False):
            loop.step(batch)
            joined.append(np.bincount(batch[0][:, 0].long(), minlength=200))
        next(iter(loop.loader))  # looked at, and not stepped on
    by_turn = np.stack([np.sum(joined[turn::4], 0) for turn in range(4)])
    assert ((by_turn > 0).sum(0) == 1).all()
    assert stats.binomtest(int(by_turn.sum()), 200 * 210 // 4, 0.4).pvalue > 1e-7
    peer = pld.PLDAccountant().compose(PoissonSampledDpEvent(0.4, GaussianDpEvent(1.0)), 53)
    assert loop.engine.get_epsilon(1e-5) == pytest.approx(peer.get_epsilon(1e-5), rel=0.005)


def test_a_batch_whose_turn_has_passed_is_refused():
    loop = Loop.of(mlp(), batch_size=4, bands=2)
    first, second = next(iter(loop.loader)), next(iter(loop.loader))
    loop.step(second)
    with pytest.raises(PrivacyError, match=r"turn has passed|no fresh batch"):
        loop.step(first)


@pytest.mark.parametrize("terms", [[3.0, 1.0, 2.0], [0.01, 0.004]])
def test_stated_coefficients_are_scaled_so_that_the_charge_holds(terms):
    loop = Loop.of(silent(), batch_size=3, bands=terms, noise_multiplier=1.0)
    matrix = linalg.toeplitz(np.pad(terms / np.linalg.norm(terms), (0, 8 - len(terms))), np.zeros(8))
    assert np.abs(np.cov(matrix @ torch.stack(loop.epochs(2)).numpy()) - np.eye(8)).max() < 0.06


def planned():
    return Loop.of(mlp(40), batch_size=8, bands=3, denoiser=DiSK(), target_epsilon=2, target_delta=1e-5, epochs=2)


def test_a_plan_meets_its_target_and_its_report_is_recomputed():
    loop = planned()
    assert len([loop.step(batch) for batch in loop.loader.remaining()]) == 10
    report = loop.engine.report(1e-5)
    assert 1.96 <= Report.recomputed(report.to_dict()).epsilon == report.epsilon <= 2
    assert "4 Poisson steps at rate 0.6" in " ".join(str(report).split())
    with pytest.raises(PrivacyError, match="group"):
        loop.engine.report(1e-5, group_size=2)
    with pytest.raises(BudgetExceededError):
        loop.epochs(1)


def test_a_resumed_run_pays_for_a_new_round_and_stores_no_noise():
    first, second = planned(), planned()
    for _ in range(4):
        first.step()
    state = first.optimizer.state_dict()
    assert {key for one in state["param_groups"][0]["privacy"]["disk"] for key in one} == {"estimate", "previous"}
    second.optimizer.load_state_dict(state)
    assert len([second.step(batch) for batch in second.loader.remaining()]) == 6
    assert 1.96 <= second.engine.get_epsilon(1e-5) <= 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"bands": 4}, "at most 3 bands"), ({"bands": 0}, "bands"), ({"bands": 2, "poisson_sampling": False}, "poisson")],
)
def test_bad_settings(options, cause):
    with pytest.raises(PrivacyError, match=cause):
        Loop.of(mlp(), batch_size=4, **options)
