"""ε against published values and closed forms, calibration, the budget, the ledger and the report."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.stats import norm
from support.loops import Loop, mlp

from privacy import BudgetExceededError, DiSK, PrivacyEngine, PrivacyError
from privacy.accounting import accountant
from privacy.accounting.events import Event
from privacy.accounting.ledger import Ledger
from privacy.accounting.risk import Risk
from privacy.accounting.rounding import round_up

# sample rate, σ, steps, δ, Opacus's PRV lower bound, dp-accounting's PLD
REFERENCE = [
    (1, 1, 1, 1e-5, 4.372, 4.3772),
    (1, 10, 400, 1e-6, 10.986, 10.9972),
    (0.01, 4, 10000, 1e-5, 0.942, 0.9470),
    (0.01, 4, 40000, 1e-5, 2.028, 2.0334),
    (256 / 60000, 1.3, 3516, 1e-5, 0.860, 0.8646),
    (256 / 60000, 1.1, 14063, 1e-5, 2.377, 2.3818),
    (256 / 60000, 0.7, 10547, 1e-5, 5.629, 5.6397),
    (0.328, 9.4, 2000, 1e-5, 7.422, 7.4331),
    (0.01, 1, 1000, 1e-5, 1.824, 1.8282),
    (0.05, 2, 500, 1e-5, 2.527, 2.5320),
    (0.001, 0.6, 10000, 1e-6, 3.147, 3.1522),
    (0.001, 0.4, 10, 1e-5, 3.331, 3.3359),
]


def gaussian_epsilon(mu, delta):
    return brentq(lambda e: norm.cdf(mu / 2 - e / mu) - math.exp(e) * norm.cdf(-mu / 2 - e / mu) - delta, 0, 300)


def prv_bounds(history, delta, error=0.005):
    from opacus.accountants import PRVAccountant

    peer = PRVAccountant()
    peer.history = history
    upper = peer.get_epsilon(delta, eps_error=error)
    return upper - 2.02 * error, upper


def planned(epsilon=2.0, epochs=2, **options):
    return Loop.of(mlp(40), batch_size=8, target_epsilon=epsilon, target_delta=1e-5, epochs=epochs, **options)


@pytest.mark.parametrize(("rate", "sigma", "steps", "delta", "lower", "pld"), REFERENCE)
def test_reference_values(rate, sigma, steps, delta, lower, pld):
    assert lower <= accountant.epsilon([Event(rate, sigma, steps)], delta).epsilon <= 1.01 * pld


@given(sigma=st.floats(0.8, 30), steps=st.integers(1, 50))
@settings(max_examples=8)
def test_full_batches_match_the_closed_form(sigma, steps):
    exact = gaussian_epsilon(steps**0.5 / sigma, 1e-5)
    assert exact * (1 - 1e-6) <= accountant.epsilon([Event(1, sigma, steps)], 1e-5).epsilon <= 1.01 * exact


def test_a_delta_below_the_reach_of_pld_falls_back_to_rdp():
    bound = accountant.epsilon([Event(0.01, 1, 1000)], 1e-16)
    assert bound.accountant == "RDP"
    assert bound.epsilon == pytest.approx(5.591, rel=0.01)


@pytest.mark.parametrize("mu", [0.4, 2.5])
@pytest.mark.parametrize("delta", [1e-11, 1e-12, 1e-13])
def test_rounding_in_a_long_composition_never_understates_epsilon(mu, delta):
    """A rate just under 1 has the Gaussian's closed form, but is composed step by step."""
    exact = gaussian_epsilon(mu, delta)
    assert exact <= accountant.epsilon([Event(1 - 1e-9, 100 / mu, 10_000)], delta).epsilon <= 1.05 * exact


def test_attack_risk_of_the_running_example():
    risk = Risk.of([Event(0.01, 1, 1000)])
    assert risk.tpr([0.001, 0.01, 0.1]) == pytest.approx([0.0041, 0.029, 0.194], rel=0.02)
    assert risk.advantage == pytest.approx(0.161, abs=0.001)


def test_attack_risk_of_a_gaussian_is_its_roc_curve_from_above():
    risk = Risk.of([Event(1, 1, 1)])
    for fpr in (0.001, 0.05, 0.5):
        assert 0 <= risk.tpr(fpr) - norm.cdf(norm.ppf(fpr) + 1) < 2e-3
    assert 0 <= risk.auc - norm.cdf(2**-0.5) < 2e-3


@pytest.mark.parametrize("denoiser", [None, DiSK(), DiSK(0.3), DiSK(0.5, 0.5), DiSK(0.7, 0.2), DiSK(0.7, 3.0)], ids=str)
def test_planned_epochs_spend_the_target_for_every_kappa_and_gamma(denoiser):
    loop = planned(denoiser=denoiser)
    for _ in range(2):
        for batch in loop.loader:
            loop.optimizer.step(lambda batch=batch: loop.case.loss(loop.model, batch).backward())
    assert 1.96 <= loop.engine.get_epsilon(1e-5) <= 2
    lower, upper = prv_bounds([(loop.optimizer.noise_multiplier, 0.2, 10)], 1e-5)
    assert lower <= 2 <= upper + 0.01


@pytest.mark.parametrize("target", [0.05, 1, 30])
@pytest.mark.parametrize("poisson", [True, False])
def test_calibration_is_tight_at_any_target(target, poisson):
    loop = planned(target, poisson_sampling=poisson)
    loop.epochs(2)
    assert 0.98 * target <= loop.engine.get_epsilon(1e-5) <= target


@pytest.mark.parametrize("poisson", [True, False])
def test_a_step_past_the_budget_is_refused_and_changes_nothing(poisson):
    loop = planned(poisson_sampling=poisson)
    loop.epochs(2)
    weights, spent = loop.weights, loop.engine.get_epsilon(1e-5)
    with pytest.raises(BudgetExceededError, match="target_epsilon=2"):
        loop.step()
    assert loop.weights.equal(weights)
    assert loop.engine.get_epsilon(1e-5) == spent
    assert all(parameter.grad is None for parameter in loop.model.parameters())


def test_the_budget_can_be_waived():
    loop = planned(enforce_budget=False)
    loop.epochs(3)
    assert loop.engine.get_epsilon(1e-5) > 2.2


def test_lowering_the_noise_meets_the_budget_sooner():
    loop = planned()
    loop.step()
    loop.optimizer.noise_multiplier *= 0.7
    with pytest.raises(BudgetExceededError):
        loop.epochs(1)
    assert loop.engine.get_epsilon(1e-5) <= 2


def test_one_target_covers_all_of_an_engines_training():
    first = Loop.of(mlp(40), batch_size=8, noise_multiplier=3.0)
    first.epochs(1)
    second = planned(engine=first.engine)
    second.epochs(2)
    assert second.optimizer.noise_multiplier > planned().optimizer.noise_multiplier
    assert 1.96 <= first.engine.get_epsilon(1e-5) <= 2
    with pytest.raises(PrivacyError, match="already spent"):
        planned(engine=first.engine)


def test_opacus_schedulers_are_applied_and_charged():
    from opacus.schedulers import ExponentialGradClip, ExponentialNoise

    loop = Loop.of(mlp(40), batch_size=8, noise_multiplier=2.0)
    schedulers = [ExponentialNoise(loop.optimizer, gamma=0.8), ExponentialGradClip(loop.optimizer, gamma=0.5)]
    for _ in range(2):
        loop.epochs(1)
        for scheduler in schedulers:
            scheduler.step()
    lower, upper = prv_bounds([(2.0, 0.2, 5), (1.6, 0.2, 5)], 1e-5)
    assert lower <= loop.engine.get_epsilon(1e-5) <= upper
    assert "norm 0.5 to 1" in str(loop.engine.report(1e-5))


def test_a_long_schedule_is_rounded_against_the_user():
    history = [(2 * 0.995**step, 0.02, 3) for step in range(50)]
    lower, upper = prv_bounds(history, 1e-5, 0.01)
    found = accountant.epsilon([Event(rate, sigma, steps) for sigma, rate, steps in history], 1e-5).epsilon
    assert lower <= found <= 1.02 * upper


def test_shuffled_batches_get_no_amplification():
    loop = Loop.of(mlp(40), batch_size=8, noise_multiplier=2.0, poisson_sampling=False)
    loop.epochs(3)
    assert loop.engine.get_epsilon(1e-5) == pytest.approx(gaussian_epsilon(3**0.5 / 2, 1e-5), rel=1e-3)
    loop.step()  # one batch of a new shuffle can hold any record
    assert loop.engine.get_epsilon(1e-5) == pytest.approx(gaussian_epsilon(1, 1e-5), rel=1e-3)


def test_different_neighbour_relations_do_not_compose():
    loop = Loop.of(mlp(), noise_multiplier=1.0)
    loop.step()
    with pytest.raises(PrivacyError, match="don't compose"):
        Loop.of(mlp(), engine=loop.engine, poisson_sampling=False)


def test_no_steps_cost_nothing_and_no_noise_proves_nothing():
    loop = Loop.of(mlp())
    assert loop.engine.get_epsilon(1e-5) == 0
    loop.step()
    assert loop.engine.get_epsilon(1e-5) == math.inf
    assert "No privacy guarantee" in str(loop.engine.report(1e-5))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda stored: stored.update(format=99), "format 99"),
        (lambda stored: stored.pop("entries"), "lacks 'entries'"),
        (lambda stored: stored["entries"][0].update(kind="other"), "kind"),
        (lambda stored: stored["entries"][0]["segments"][0].update(steps=-1), "steps"),
        (lambda stored: stored["entries"][0]["segments"][0].update(noise_multiplier=math.nan), "noise_multiplier"),
    ],
)
def test_a_damaged_ledger_is_refused(damage, cause):
    loop = Loop.of(mlp(), noise_multiplier=1.0)
    loop.step()
    stored = loop.optimizer.state_dict()["param_groups"][0]["privacy"]["ledger"]
    assert Ledger.from_dict(stored).steps == 1
    damage(stored)
    with pytest.raises(PrivacyError, match=cause):
        Ledger.from_dict(stored)


def test_the_report_in_every_format(tmp_path):
    loop = planned(denoiser=DiSK())
    loop.epochs(1)
    report = loop.engine.report(1e-5)
    assert 0 <= report.epsilon - loop.engine.get_epsilon(1e-5) < 1e-3
    for suffix in ("html", "md", "txt"):
        report.save(tmp_path / f"privacy.{suffix}")
        assert f"ε = {report.epsilon:g}" in (tmp_path / f"privacy.{suffix}").read_text()
    report.save(tmp_path / "privacy.json")
    assert json.loads((tmp_path / "privacy.json").read_text())["epsilon"] == report.epsilon
    with pytest.raises(PrivacyError, match=r"privacy\.pdf"):
        report.save(tmp_path / "privacy.pdf")


def test_the_report_warns_of_a_large_delta():
    loop = Loop.of(mlp(), noise_multiplier=1.0)
    loop.step()
    assert "δ is not" in str(loop.engine.report(0.1))
    assert "δ is not" not in str(loop.engine.report(1e-5))


@given(st.floats(0, 1e6))
def test_rounding_is_upwards(value):
    assert value <= round_up(value) <= value + 1.0001e-3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target_epsilon": 0}, "target_epsilon"),
        ({"target_epsilon": math.inf}, "target_epsilon"),
        ({"target_delta": 1}, "target_delta"),
        ({"epochs": 1.5}, "epochs"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"max_grad_norm": [1, 2]}, "per_layer"),
        ({"clipping": "soft"}, "clipping"),
        ({"batch_size": 13}, "larger than the data set"),
        ({"denoiser": "disk"}, "denoiser"),
    ],
)
def test_bad_settings_are_refused_before_the_model_changes(options, cause):
    case = mlp()
    with pytest.raises(PrivacyError, match=cause):
        Loop.of(case, **{"target_epsilon": 1, "target_delta": 1e-5, "epochs": 1} | options)
    case.model(torch.zeros(1, 5).double()).sum().backward()
    assert case.model[0].bias.grad is not None


def test_an_unknown_argument_or_accountant_is_an_error():
    with pytest.raises(TypeError, match="max_grad_nrom"):
        Loop.of(mlp(), max_grad_nrom=1)
    with pytest.raises(PrivacyError, match="understate"):
        PrivacyEngine(accountant="gdp")
