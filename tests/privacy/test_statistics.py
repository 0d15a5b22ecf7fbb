"""Adaptive clipping and noisy means: what they measure, the noise that they get, and what the ledger is charged."""

import math

import numpy as np
import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, pld
from hypothesis import given, settings
from hypothesis import strategies as st
from support.loops import Case, Loop, Steps, classify, mlp
from support.neighbours import PATHS
from torch import nn

from privacy import AdaptiveClipping, LedgerFile, NoisyMean, PrivacyEngine, PrivacyError, Report
from privacy.core.clipping import ClippedTotal, Clipping
from privacy.optim.adaptive_clipping import AdaptiveBound

both_paths = pytest.mark.parametrize("kind", PATHS.values(), ids=PATHS)


def with_norms(norms, width=1):
    """Record i's gradient has the norm norms[i]."""
    records = [(torch.full((width,), float(norm) / width**0.5).double(),) for norm in norms]
    return Case(nn.Linear(width, 1, bias=False).double(), records, lambda model, batch: model(batch[0]).mean())


def holder(run):
    return run.steps if isinstance(run, Steps) else run.optimizer


def means_of(run):
    if isinstance(run, Steps):
        return next(run.steps).means
    run.step()
    return run.optimizer.means


def first_value(model, batch):
    return batch[0][0, 0]


@both_paths
@pytest.mark.parametrize("quantile", [0.3, 0.8])
def test_the_bound_finds_the_quantile(kind, quantile):
    norms = np.geomspace(0.01, 100, 400)
    run = kind.of(with_norms(norms), batch_size=200, clipping=AdaptiveClipping(quantile), insecure_noise_seed=0)
    bounds = [holder(run).max_grad_norm for _ in range(250) if run.step() is not None]
    assert np.median(bounds[150:]) == pytest.approx(np.quantile(norms, quantile), rel=0.25)


@both_paths
@pytest.mark.parametrize("bands", [1, 2])
def test_the_noises_that_are_seen_add_up_to_the_noise_that_is_charged(kind, bands):
    options = {"clipping": AdaptiveClipping(0.5, count_noise=2.0), "noise_multiplier": 1.5, "insecure_noise_seed": 0}
    means = {"zero": NoisyMean(-1, 1, first_value, share=0.3, window=1)}
    run, seen = kind.of(with_norms([0] * 20, 50), batch_size=10, bands=bands, noisy_means=means, **options), []
    for _ in range(400):
        holder(run).max_grad_norm = 2.0
        mean = means_of(run)["zero"]
        count = -math.log(holder(run).max_grad_norm / 2) / 0.2 * 10  # in which one record weighs ½
        seen.append([2 * count, 10 * mean, *(run.model.weight.grad[0] * 10 / 2).tolist()])
    seen, terms = np.array(seen), holder(run).band_coefficients
    white = sum(term * np.roll(seen[:, 2:], lag, 0) for lag, term in enumerate(terms))[1:]
    deviations = np.array([seen[:, 0].std(), seen[:, 1].std(), white.std()])
    assert (deviations**-2).sum() ** -0.5 == pytest.approx(1.5, rel=0.04)
    assert abs(np.corrcoef(seen[:, :3].T) - np.eye(3)).max() < 0.15
    peer = pld.PLDAccountant().compose(PoissonSampledDpEvent(0.5 * bands, GaussianDpEvent(1.5)), 400 // bands)
    if kind is Loop:  # which has no plan to be charged for
        assert run.engine.get_epsilon(1e-5) == pytest.approx(peer.get_epsilon(1e-5), rel=0.01)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.floats(0, allow_nan=False) | st.just(math.nan), min_size=1, max_size=8), st.floats(0.01, 0.99))
def test_a_record_moves_the_count_by_its_own_vote_of_at_most_one(norms, quantile):
    def votes(norms):
        total = ClippedTotal(Clipping.parse("flat", 1.0, [torch.zeros(1)])[0])
        total.bound, total.norms = 1.0, [(torch.tensor(norms, dtype=torch.float64), None)]
        return float(AdaptiveBound(AdaptiveClipping(quantile), 8).values(total).sum())

    assert votes(norms) - votes(norms[1:]) == pytest.approx(votes(norms[:1]), abs=1e-9)
    assert abs(votes(norms[:1])) <= 1


@both_paths
def test_opacus_names_and_the_report(kind):
    names = {"target_unclipped_quantile": 0.5, "clipbound_learning_rate": 0.2, "unclipped_num_std": 3.0}
    run = kind.of(
        with_norms([50] * 30), clipping="adaptive", noise_multiplier=1.0, min_clipbound=0.5, max_clipbound=2, **names
    )
    for _ in range(30):
        run.step()
    assert holder(run).max_grad_norm == 2
    report = run.engine.report(1e-5)
    assert "count of unclipped records" in " ".join(str(report).split())
    assert Report.recomputed(report.to_dict()).to_dict() == report.to_dict()


@both_paths
def test_impossible_settings_get_one_message_and_cost_nothing(kind):
    engine = PrivacyEngine()
    with pytest.raises(PrivacyError, match="too little noise for this ε"):
        kind.of(mlp(), engine=engine, noise_multiplier=3.0, clipping="adaptive", unclipped_num_std=1.0)
    with pytest.raises(PrivacyError, match="share of each NoisyMean"):
        kind.of(mlp(), engine=engine, noise_multiplier=1.0, noisy_means={"a": NoisyMean(0, 1, classify, 0.95)})
    with pytest.raises(PrivacyError, match='goes with clipping="adaptive"'):
        kind.of(mlp(), engine=engine, min_clipbound=1.0)
    assert engine.get_epsilon(1e-5) == 0


@both_paths
def test_a_held_bound_does_not_follow_the_norms_down_also_after_a_resume(kind):
    def started(norm):
        clipping = AdaptiveClipping(hold_at=1.0)
        return kind.of(with_norms([norm] * 100), clipping=clipping, insecure_noise_seed=0)

    first, second = started(0.1), started(1e-4)
    for _ in range(40):
        first.step()
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    for _ in range(40):
        second.step()
    assert 0.1 <= holder(second).max_grad_norm <= 0.4


@both_paths
@pytest.mark.parametrize("user_ids", [None, [0, 0, 1, 2]])
def test_a_mean_is_of_each_unit_alone_and_clamped(kind, user_ids):
    def largest(model, batch):
        return batch[0].max()

    case, size = with_norms([1, 2, 50, math.nan]), 3 if user_ids else 4
    run = kind.of(case, batch_size=size, user_ids=user_ids, noisy_means={"x": NoisyMean(0, 10, largest)})
    assert means_of(run)["x"] == pytest.approx(np.mean([2, 10, 5] if user_ids else [1, 2, 10, 5]))


def test_by_default_it_is_the_mean_loss():
    case = mlp()
    expected = float(classify(case.model, case.collate(case.records)).detach())
    run = Steps.of(case, noisy_means={"loss": NoisyMean(0, 9)}, max_physical_batch_size=5)
    assert next(run.steps).means == {"loss": pytest.approx(expected)}
    with pytest.raises(PrivacyError, match="Give each NoisyMean a function"):
        Loop.of(mlp(), noisy_means={"loss": NoisyMean(0, 9)})


@both_paths
@pytest.mark.parametrize("on_file", [False, True])
def test_stopping_early_saves_no_epsilon_and_resuming_costs_none(kind, on_file, tmp_path):
    def started():
        engine = PrivacyEngine(ledger=LedgerFile(tmp_path / "l.json", budget=2.01, delta=1e-5) if on_file else None)
        plan = {"target_epsilon": 2, "target_delta": 1e-5, "steps": 12, "noisy_means": {"x": NoisyMean(0, 5, classify)}}
        return kind.of(mlp(), batch_size=4, engine=engine, **plan)

    first = started()
    for _ in range(3):
        first.step()
    assert 1.96 < first.engine.get_epsilon(1e-5) <= 2
    assert Report.recomputed(first.engine.report(1e-5).to_dict()).epsilon > 1.96
    state = first.optimizer.state_dict()
    del first
    second = started()
    second.optimizer.load_state_dict(state)
    for _ in range(9):
        second.step()
        assert 1.96 < second.engine.get_epsilon(1e-5) <= 2
    assert "weren't taken" not in str(second.engine.report(1e-5))


WATCHING = {"batch_size": 3, "noisy_means": {"x": NoisyMean(0, 5, classify)}}


def take(run, count):
    for _ in range(count):
        run.step()


@both_paths
@pytest.mark.parametrize("lengths", [(10, 10), (10, 5)])
def test_no_other_run_cancels_a_plan(kind, lengths):
    engine = PrivacyEngine()
    for run in [kind.of(mlp(), engine=engine, noise_multiplier=2.0, steps=steps, **WATCHING) for steps in lengths]:
        take(run, 5)
    peer = pld.PLDAccountant().compose(PoissonSampledDpEvent(0.25, GaussianDpEvent(2.0)), sum(lengths))
    assert engine.get_epsilon(1e-5) == pytest.approx(peer.get_epsilon(1e-5), rel=0.005)
    assert sum(uses for *_, uses in engine.accountant.history) == sum(lengths)


@both_paths
def test_a_charged_plan_counts_against_later_targets_and_keeps_its_noise(kind):
    plan = {"target_epsilon": 3, "target_delta": 1e-5, "steps": 10}
    take(run := kind.of(mlp(), **plan, **WATCHING), 2)
    with pytest.raises(PrivacyError, match="keeps its whole plan charged"):
        kind.of(mlp(), engine=run.engine, **plan)
    holder(run).noise_multiplier *= 2
    with pytest.raises(PrivacyError, match="can't change"):
        run.step()
    assert 2.9 < run.engine.get_epsilon(1e-5) <= 3


@both_paths
def test_a_function_that_reads_other_records_is_refused(kind):
    seen = []

    def loss(model, batch):
        seen.append(len(seen))
        return classify(model, batch)

    def meter(model, batch):
        return loss(model, batch) + seen[-1]

    def loops_own(model, batch):
        return torch.tensor(float(len(seen)))

    for function in [meter, loops_own] if kind is Loop else [meter]:
        case = mlp()
        case.loss = loss if function is loops_own else classify
        run = kind.of(case, noise_multiplier=1.0, noisy_means={"x": NoisyMean(0, 99, function)})
        with pytest.raises(PrivacyError, match="two different values"):
            take(run, 2)
        assert run.engine.get_epsilon(1e-5) in (0, math.inf)


def test_the_floor_is_found_even_while_the_norms_are_falling():
    case = with_norms([0.5] * 100)
    case.loss = lambda model, batch: fading * model(batch[0]).mean()
    run = Steps.of(case, clipping=AdaptiveClipping(0.4, hold_at=1.0), insecure_noise_seed=0)
    for step in range(60):
        fading = 0.7**step
        run.step()
    assert run.steps.max_grad_norm >= 0.25


@both_paths
def test_loading_its_own_state_joins_no_other_plan(kind):
    engine = PrivacyEngine()
    for _ in range(2):
        run = kind.of(mlp(), engine=engine, noise_multiplier=2.0, steps=10, **WATCHING)
        run.optimizer.load_state_dict(run.optimizer.state_dict())
        take(run, 2)
    assert sum(uses for *_, uses in engine.accountant.history) == 20


@both_paths
def test_copies_of_a_run_together_take_no_more_steps_than_were_paid_for(kind, tmp_path):
    one, other = (
        kind.of(mlp(), engine=PrivacyEngine(ledger=tmp_path / "l.json"), noise_multiplier=2.0, steps=10, **WATCHING)
        for _ in range(2)
    )
    take(one, 3)
    paid = one.engine.get_epsilon(1e-5)
    other.optimizer.load_state_dict(one.optimizer.state_dict())
    take(other, 4)
    take(one, 3)
    with pytest.raises(PrivacyError, match="ends with its plan"):
        one.step()
    assert other.engine.get_epsilon(1e-5) == paid
