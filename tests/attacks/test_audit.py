"""The audits' formulas against published values, and their power against planted faults."""

from functools import partial

import numpy as np
import pytest
import torch
from support.loops import Case, Loop, mlp
from torch import nn

from attacks.audit import canary_audit, one_run_audit
from privacy import DiSK, PrivacyEngine, PrivacyError
from privacy.accounting import audit_bounds
from privacy.core import clipping, ghost_norm, noise
from privacy.core.factors import Lookup
from privacy.core.gradients import Gradients
from privacy.core.randomness import Randomness, Source
from privacy.core.sampler import Sampler


@pytest.mark.parametrize(
    ("counts", "delta", "epsilon", "mu", "gaussian"),
    [
        ((100, 100, 75), 1e-4, 0.699, 0.404, 1.332),
        ((1000, 100, 75), 1e-4, 0.673, 0.269, 0.842),
        ((100000, 1510, 1439), 1e-5, 2.676, 0.784, 3.309),
        ((1000, 1000, 1000), 1e-5, 5.782, 2.368, 12.33),
    ],
)
def test_one_run_reference_values(counts, delta, epsilon, mu, gaussian):
    found = audit_bounds.one_run_mu(*counts)
    assert (audit_bounds.one_run_epsilon(*counts, delta), found) == pytest.approx((epsilon, mu), abs=1e-3)
    assert audit_bounds.gaussian_epsilon(found, delta) == pytest.approx(gaussian, rel=1e-3)


def test_threshold_reference_values():
    assert audit_bounds.threshold_bounds(1000, 309, 1000, 309, 1e-5) == pytest.approx((0.832, 0.669), abs=1e-3)


def audited(steps=200, outputs=16, **options):
    """The bias has `outputs` coordinates. An audit takes more steps where a parameter has few."""
    model = nn.Sequential(nn.Embedding(9, 8), nn.Conv2d(4, 8, 2, bias=False), nn.Linear(64, outputs))
    options = {"noise_multiplier": 1.0, "max_grad_norm": 0.5, "insecure_noise_seed": 1} | options
    return canary_audit(model, partial(PrivacyEngine().make_private, **options), steps=steps, seed=0)


@pytest.mark.parametrize(
    "options", [{}, {"denoiser": DiSK(0.3)}, {"denoiser": DiSK(0.7, 0.5)}, {"clipping": "automatic"}], ids=str
)
def test_the_correct_engine_passes_and_the_bound_is_tight(options):
    audit = audited(outputs=3, **options)
    assert 0.85 <= audit.mu <= 1
    assert not audit.refuted


def test_canaries_win_against_no_defense():
    assert canary_audit(nn.Linear(8, 8), None, steps=40, seed=0).mu > 4


def half_the_noise(patch, share=0.5):
    fill = noise.fill
    patch.setattr(noise, "fill", lambda out, std, source: fill(out, std * share, source))


@pytest.mark.parametrize("way", ["make_private", "private_steps"])
@pytest.mark.parametrize("fault", [None, "less noise", "turns too close"])
def test_banded_noise_is_audited(way, fault, monkeypatch):
    if fault == "less noise":
        half_the_noise(monkeypatch, 0.7)
    elif fault:
        samples = Sampler._samples
        monkeypatch.setattr(Sampler, "_samples", lambda *given: (np.union1d(one, range(64)) for one in samples(*given)))
    options = {"noise_multiplier": 1.0, "bands": 4, "denoiser": DiSK(), "insecure_noise_seed": 1}
    make = partial(getattr(PrivacyEngine(), way), **options)
    audit = canary_audit(nn.Linear(8, 8, bias=False), **{way: make}, steps=320, seed=0)
    assert (audit.refuted, audit.bands, audit.clipping) == (bool(fault), 4, "adaptive")
    assert fault or 0.8 <= audit.mu <= 1


def no_clipping(patch):
    made = clipping.ClippedSum.__init__
    patch.setattr(
        clipping.ClippedSum, "__init__", lambda self, batch, rule, _, *rest: made(self, batch, rule, 1e12, *rest)
    )


def noise_replayed(patch):
    patch.setattr(Randomness, "noise", lambda *_: Source(np.random.SeedSequence(7)))


def noise_from_the_global_seed(patch):
    patch.setattr(noise, "fill", lambda out, std, _: out.normal_(0, std))


def one_parameter_left_out_of_the_norm(patch):
    norms = Gradients.quick_squared_norms
    patch.setattr(
        Gradients, "quick_squared_norms", lambda self: norms(self) * (not self._dense or self._dense.values.ndim != 2)
    )


def one_parameter_without_noise(patch):
    fill = noise.Noise.fill
    patch.setattr(noise.Noise, "fill", lambda self, out: out.zero_() if out.shape == (3,) else fill(self, out))


def products_left_out_of_the_norm(patch):
    norms = ghost_norm.squared_norms
    patch.setattr(ghost_norm, "squared_norms", lambda *factors: 0 * norms(*factors))


def embeddings_left_out_of_the_norm(patch):
    patch.setattr(Lookup, "squared_norms", lambda self: torch.zeros(self.samples.count))


def each_parameter_clipped_to_the_whole_bound(patch):
    made = clipping.ClippedSum.__init__
    patch.setattr(clipping.Clipping, "share", lambda *_: 1.0)
    patch.setattr(
        clipping.ClippedSum,
        "__init__",
        lambda self, batch, _, *rest: made(self, batch, clipping.Clipping("per_layer"), *rest),
    )


FAULTS = [
    products_left_out_of_the_norm,
    embeddings_left_out_of_the_norm,
    each_parameter_clipped_to_the_whole_bound,
    half_the_noise,
    no_clipping,
    noise_replayed,
    noise_from_the_global_seed,
    one_parameter_left_out_of_the_norm,
    one_parameter_without_noise,
]


@pytest.mark.parametrize("denoiser", [None, DiSK()], ids=["dp_sgd", "disk"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, denoiser, monkeypatch):
    fault(monkeypatch)
    assert audited(100, 3 if fault is one_parameter_without_noise else 16, denoiser=denoiser).refuted


def test_the_report_sets_the_audit_beside_the_claim(monkeypatch):
    loop = Loop.of(mlp(), noise_multiplier=1.0)
    loop.step()
    report = loop.engine.report(1e-5, audits=[audited(40)])
    assert report.epsilon == loop.engine.report(1e-5).epsilon
    assert "claimed μ = 1/σ = 1: consistent" in " ".join(str(report).split())
    assert [one.status for one in report.assumptions if one.claim.startswith("Clipping")] == ["checked"]
    for other in (audited(40, denoiser=DiSK()), audited(40, noise_multiplier=2.0)):
        assert "other settings" in str(loop.engine.report(1e-5, audits=[other]))
    half_the_noise(monkeypatch)
    report = loop.engine.report(1e-5, audits=[audited(40)])
    assert report.epsilon is None
    assert "REFUTED" in str(report)


def one_run(sigma):
    """Each canary's gradient lies on a weight of its own, and its score is how far that weight moved."""
    included = np.random.default_rng(0).random(1000) < 0.5
    model = nn.Linear(1000, 1, bias=False)
    nn.init.zeros_(model.weight)
    case = Case(model, [(100 * row,) for row in torch.eye(1000)[included]], lambda model, batch: model(batch[0]).mean())
    loop = Loop.of(case, noise_multiplier=sigma, insecure_noise_seed=1)
    loop.step()
    audit = one_run_audit(-loop.weights, included)
    return audit, loop.engine.report(1e-5, audits=[audit])


def test_one_run_wins_with_no_noise_and_stays_under_a_true_claim():
    assert one_run(0.0)[0].epsilon(1e-5) > 4
    audit, report = one_run(1.0)
    assert 1 < audit.epsilon(1e-5) < report.epsilon
    assert 0.4 < audit.mu < 1


@pytest.mark.parametrize("fault", [partial(half_the_noise, share=0.25), no_clipping])
def test_one_run_catches_a_gross_fault(fault, monkeypatch):
    fault(monkeypatch)
    assert one_run(2.0)[1].epsilon is None


def test_one_run_learns_nothing_from_ties_or_chance():
    included = np.arange(400) < 200
    assert one_run_audit(np.zeros(400), included).epsilon(1e-5) == 0
    random = np.random.default_rng(1)
    assert sum(one_run_audit(random.random(400), included).epsilon(1e-5) > 0 for _ in range(60)) <= 6
    with pytest.raises(PrivacyError, match="fair coins"):
        one_run_audit(np.zeros(400), np.arange(400) < 20)
