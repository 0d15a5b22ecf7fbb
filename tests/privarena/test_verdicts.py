"""Intervals, verdicts and gates, by simulation: with no leak, and with a known one."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from scipy.stats import norm

from attacks.audit import one_run_audit
from attacks.extraction.verbatim import score_extraction
from attacks.membership import score_membership
from privarena.attacks import extraction
from privarena.attacks.membership import split_scores
from privarena.reports.answer import answer
from privarena.reports.limits import Limits
from privarena.reports.overview import studies
from privarena.reports.rows import rows_of
from privarena.results import Result


@pytest.mark.parametrize("shift", [0, 1.5])
def test_intervals_cover_the_truth(shift):
    random, member = np.random.default_rng(0), np.arange(4088) < 3066
    rates = [score_membership(random.normal(shift * member), member).tpr_interval["0.01"] for _ in range(150)]
    assert np.mean([low <= norm.sf(norm.isf(0.01) - shift) <= high for low, high in rates]) >= 0.95
    few = np.arange(30) < 25
    aucs = [score_membership(random.normal(shift * few), few).auc_interval for _ in range(300)]
    assert np.mean([low <= norm.cdf(shift / 2**0.5) <= high for low, high in aucs]) >= 0.93


def attacked(random, shift, bound=None, **utility):
    """The last of 12 classes is rare, and its members' scores are higher by `shift`."""
    member, labels = np.arange(1600) < 1000, random.choice(12, 1600, p=[0.96 / 11] * 11 + [0.04])
    scores = random.normal(shift * (member & (labels == 11)))
    ordinary = asdict(score_membership(scores, member))
    attack = {"auc": ordinary["auc"], "records": "ordinary", "ordinary": ordinary}
    attack["by_class"] = split_scores(scores, member, labels, None)
    config = {"data": {"name": "t"}, "defense": {"name": "disk" if bound else "none"}, "attack": {"name": "loss"}}
    privacy = bound and {"epsilon": 1.0, "delta": 1e-5, "risk": {"auc": bound, "roc": [[1, 1]]}}
    return Result("ok", "id", config, {}, 0, privacy, utility, attack, str(bound), kind="membership", measure="roc_auc")


@pytest.mark.parametrize(("bound", "alarm"), [(None, "attack wins"), (0.5001, "ABOVE BOUND")])
def test_a_leak_in_a_rare_class_is_found_and_none_is_made_up(bound, alarm):
    random = np.random.default_rng(0)
    calm, leaky = (
        rows_of([attacked(random, shift, bound) for _ in range(count)]) for shift, count in ((0, 60), (1.6, 20))
    )
    assert np.mean([row.verdict == alarm for row in calm]) <= 0.1
    assert np.mean([row.success > 0.15 for row in calm]) <= 0.05
    assert np.mean([row.verdict == alarm and row.success > 0.5 for row in leaky]) >= 0.85


def test_the_gate_fails_on_the_rare_class():
    (study,) = studies(rows_of([attacked(np.random.default_rng(0), 1.6, roc_auc=0.9)]))
    assert study.options[0].done[0].metrics["ordinary"]["auc"] < 0.55
    found = answer(study, Limits(success=0.2))
    assert (found.is_within, "on class 11" in found.sentences[-1]) == (False, True)


@pytest.mark.parametrize(
    ("utility", "is_recommended"),
    [
        ({"roc_auc": 0.8, "roc_auc_low": 0.7, "accuracy_by_class": {"yes": 0.3}}, True),
        ({"roc_auc": 0.8, "roc_auc_low": 0.7, "accuracy_by_class": {"yes": 0.0}}, False),
        ({"roc_auc": 0.54, "roc_auc_low": 0.46}, False),
    ],
)
def test_a_model_that_is_no_better_than_guessing_is_never_recommended(utility, is_recommended):
    result = attacked(np.random.default_rng(0), 0, 0.6, accuracy=0.95, majority_accuracy=0.95, **utility)
    found = answer(studies(rows_of([result]))[0], None)
    assert (bool(found.choice) and "only for ranking" not in found.sentences[0]) == is_recommended


def verdict_of(kind, attack, success=None):
    config = {"data": {"name": "t"}, "defense": {"name": "none"}, "attack": {"name": kind}}
    return rows_of([Result("ok", "id", config, attack=attack, kind=kind, success=success)])[0].verdict


@pytest.mark.parametrize(("shift", "least", "most"), [(0, 0, 0.05), (2, 0.9, 1)])
def test_an_audits_verdict(shift, least, most):
    random, verdicts = np.random.default_rng(0), []
    for member in random.random((20, 200)) < 0.5:
        audit = one_run_audit(random.normal(shift * member), member)
        verdicts.append(verdict_of("audit", {"audit": audit.findings(1e-5)}))
    assert least <= verdicts.count("attack wins") / 20 <= most


@pytest.mark.parametrize(("lead", "least", "most"), [(0, 0, 0.08), (0.5, 0.9, 1)])
def test_extractions_verdict_where_controls_are_often_guessed_too(lead, least, most):
    random, alarms = np.random.default_rng(0), []
    for _ in range(100):
        forget, held_out, controls = (
            (torch.from_numpy(random.random(count) < rate), torch.from_numpy(random.normal(size=count)))
            for count, rate in ((32, 0.3 + lead), (32, 0.3 + lead), (64, 0.3))
        )
        found = score_extraction(forget, controls)
        metrics = {"control": found.control, "control_interval": found.control_interval, "controls": 64}
        metrics |= extraction._figures(found) | {"untold": extraction._figures(score_extraction(held_out, controls))}
        leads = [one for own in (metrics, metrics["untold"]) for one in extraction._leads(own, found.control, 64)]
        alarms.append(
            verdict_of("extraction", metrics | {"success": max(0, *leads)}) not in ("near chance", "inconclusive")
        )
    assert least <= np.mean(alarms) <= most
