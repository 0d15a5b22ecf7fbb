"""Audits, the shared ledger and the composed cost, in runs."""

import csv
import json
import re
from pathlib import Path

import pytest

from privacy import LedgerFile
from privacy.accounting import accountant
from privacy.accounting.events import Analysis, Event, Tuning
from privacy.core import noise

QUICK = ("epochs=1", "model.hidden=[64]", "insecure_noise_seed=3", "out=out")


def results():
    return [json.loads(path.read_text()) for path in Path("out").glob("runs/*/result.json")]


def event(result):
    return Event(*(result["privacy"][key] for key in ("sample_rate", "noise_multiplier", "steps")))


@pytest.mark.parametrize(("attack", "words"), [("one_run", ["epochs=100"]), ("canary", ["attack.steps=60"])])
def test_an_audit_wins_against_none_and_agrees_with_the_claim(cli, attack, words):
    done = cli("run", "-m", *QUICK, "defense=none,disk", f"attack={attack}", "attack.significance=0.001", *words)
    assert done.status == 0
    assert re.search("none.*[εμ] ≥ .*attack wins", done.out)
    assert re.search("disk.*[εμ] ≥ .*claim .*consistent", done.out)
    with Path("out/results.csv").open() as file:
        assert float(next(csv.DictReader(file))["audit.mu"]) > 0.5
    (statement,) = Path("out").glob("runs/*/statement.json")
    assert json.loads(statement.read_text())["audits"][0]["kind"] == attack
    assert cli("account", f"report={statement}").status == 0
    released = json.loads((statement.parent / "release/privacy.json").read_text())
    assert (released["audits"], released["utility"]) == ([], {})


def test_a_refuted_claim_is_not_released(cli, monkeypatch):
    fill = noise.fill
    monkeypatch.setattr(noise, "fill", lambda out, std, source: fill(out, std / 2, source))
    done = cli("run", "-m", *QUICK, "attack=none,canary,loss", "attack.steps=200")
    assert done.status == 1
    assert "REFUTED" in done.out
    assert "no guarantee together" in Path("out/report.html").read_text()
    assert not list(Path("out").glob("runs/*/release"))


def test_a_sweep_composes_each_release_once_and_keeps_to_its_budget(cli):
    words = ["defense=none,dp_sgd", "epsilon=1,2,3", "attack=none,loss", "ledger=données (1).json", "budget=2.5"]
    done = cli("run", "-m", *QUICK, *words)
    assert done.status == 1
    assert {result["config"]["epsilon"] for result in results() if result["status"] == "failed"} == {3}
    assert re.search(r"now holds ε = 2\.\d+ .* of a budget of 2\.5", done.out)
    assert "a new one is started" in done.err
    total = accountant.epsilon({event(result) for result in results() if result["privacy"]}, 1e-5).epsilon
    assert 2 < total == LedgerFile("données (1).json").get_epsilon(1e-5)
    for text in (done.out, Path("out/report.html").read_text()):
        assert 0 <= float(re.search(r"all 2 private releases.*ε = ([\d.]+)", text)[1]) - total <= 1e-3
        assert "No ε covers the attack scores" in text
    assert max(result["privacy"]["epsilon"] for result in results() if result["privacy"]) <= 2


def test_randomized_tuning_releases_the_best_at_its_price(cli):
    words = ("run", "-m", *QUICK, "attack=none", "lr=1e-6,0.05", "tuning_runs=7", "tuning_distribution=poisson")
    done = cli(*words)
    found, released = results(), json.loads(Path("out/release/privacy.json").read_text())
    assert {result["config"]["lr"] for result in found} == {1e-6, 0.05}
    price = accountant.epsilon([event(found[0])], 1e-5, Analysis(tuning=Tuning(7, "poisson"))).epsilon
    assert 3 < price <= released["epsilon"] <= price + 1e-3
    assert f"ε = {released['epsilon']} at δ = 1e-05, tuning included" in done.out
    best = max(found, key=lambda result: result["utility"]["validation_accuracy"])
    weights = [Path("out", folder, "release/model.safetensors").read_bytes() for folder in (".", f"runs/{best['id']}")]
    assert weights[0] == weights[1]
    assert cli(*words).status == 0
    assert results() == found
    assert "another sweep" in cli(*words, "kappa=0.5").err


def test_tuning_that_a_budget_cuts_short_releases_nothing(cli):
    done = cli(
        "run", "-m", *QUICK, "attack=none", "tuning_runs=7", "tuning_distribution=poisson", "ledger=l", "budget=3.5"
    )
    assert "cut the number of runs short" in done.err
    assert not Path("out/release").exists()


def test_seeded_releases_do_not_share_their_noise(cli):
    cli("run", "-m", *QUICK, "attack=none", "trial=0,1")
    assert len({path.read_bytes() for path in Path("out").glob("runs/*/release/model.safetensors")}) == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-m tuning_runs=3 epsilon=1,2", "same epsilon"),
        ("-m tuning_runs=3 defense.bands=1,2", "same bands"),
        ("-m tuning_runs=3 defense.basis=construction,testing", "same basis"),
        ("defense.basis=proof", "defense.basis must be one of"),
        ("-m tuning_runs=3 defense=none,disk", "private runs"),
        ("-m tuning_runs=3 data.held_out=0", "held_out"),
        ("tuning_runs=3", "needs a sweep"),
        ("budget=3", "ledger=FILE"),
        ("attack=one_run data.planted=0", "needs canaries"),
    ],
)
def test_bad_input(cli, words, cause):
    done = cli("run", *QUICK, *words.split())
    assert done.status == 2
    assert cause in done.err
