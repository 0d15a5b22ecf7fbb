"""`privarena report`, on stored results."""

import csv
import json
from pathlib import Path

import pytest


@pytest.fixture
def stored(cli):
    cli("run", "epochs=1", "epsilon=1", "out=out")
    return json.loads(Path("out/result.json").read_text())


def report(cli, result):
    Path("out/result.json").write_text(result if isinstance(result, str) else json.dumps(result))
    return cli("report", "out")


def test_an_attack_above_its_bound_is_flagged(cli, stored):
    assert "within bound" in report(cli, stored).out
    stored["attack"]["planted"] |= {"auc": 0.9, "auc_interval": [0.85, 0.95]}
    assert "ABOVE BOUND" in report(cli, stored).out
    assert "above the bound that ε allows: don" in Path("out/report.html").read_text()


@pytest.mark.layout
def test_names_stay_text(cli, stored):
    stored["config"]["defense"]["name"] = name = "=<script>[/red]$x^$"
    assert name in report(cli, stored).out
    assert "<script" not in Path("out/report.html").read_text()
    with Path("out/results.csv").open() as file:
        assert next(csv.DictReader(file))["defense"] == f"'{name}"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda stored: json.dumps(stored)[:100], "damaged"),
        (lambda stored: stored | {"format": 2}, "format 2"),
        (lambda stored: stored | {"privacy": {"epsilon": "low"}}, "malformed"),
        (lambda stored: [], "format None"),
    ],
)
def test_a_damaged_result_is_refused(cli, stored, damage, cause):
    done = report(cli, damage(stored))
    assert done.status == 2
    assert cause in done.err
    assert not Path("out/report.html").exists()


def test_each_data_set_gets_a_table_of_its_own(cli):
    shown = cli("run", "-m", "data=digits,breast_cancer", "defense=none", "epochs=1", "out=out").out
    assert all(f"data={name} model=" in shown for name in ("digits", "breast_cancer"))


def test_a_folder_without_results(cli):
    assert "holds no result.json" in cli("report", "nowhere").err


def test_a_rate_above_its_bound_is_flagged_though_the_auc_is_not(cli, stored):
    stored["attack"]["ordinary"]["tpr_interval"]["0.01"] = [0.3, 0.4]
    assert "did better against disk, ε = 1 than its ε allows" in report(cli, stored).out


@pytest.fixture
def study(cli, stored):
    """Writes runs, each given as (defense, ε, AUC, validation accuracy, seed)."""

    def write(*runs):
        for defense, epsilon, auc, accuracy, seed in runs:
            one, name = json.loads(json.dumps(stored)), f"{defense}{epsilon}{seed}"
            one["config"]["seed"], one["id"], one["release"] = seed, name, name
            one["config"]["defense"] = {"name": defense, "epsilon": epsilon}
            one["privacy"] = epsilon and one["privacy"] | {"epsilon": epsilon}
            one["utility"] |= {"validation_accuracy": accuracy or 0, "accuracy": 1 - (accuracy or 0)}
            one["status"] = "ok" if accuracy else "failed"
            for records in ("ordinary", "planted"):
                one["attack"][records] |= {"auc": auc, "auc_interval": [auc - 0.1, auc + 0.1], "tpr_interval": {}}
            Path("study/runs", name).mkdir(parents=True, exist_ok=True)
            Path("study/runs", name, "result.json").write_text(json.dumps(one))
        return lambda *words: cli("report", "study", *words)

    return write


def test_the_best_within_a_limit_is_named_and_a_gate_fails_past_it(study):
    run = study(
        ("none", None, 0.9, 0.95, 0), ("disk", 1, 0.51, 0.7, 0), ("disk", 8, 0.52, 0.9, 0), ("disk", 8, 0.6, 0.8, 1)
    )
    assert "best within ε ≤ 8 is disk, ε = 8 at δ = 1e-05, with validation accuracy 85.0%" in run("max_epsilon=8").out
    assert "is disk, ε = 1 " in run("max_success=0.1").out
    page = Path("study/report.html").read_text()
    assert "12.0% (4.0–20.0)" in page[: page.index("<svg")]
    cases = [
        "max_epsilon=8 gate=all",
        "max_epsilon=3 gate=any",
        "max_epsilon=3 gate=all",
        "max_epsilon=.5 gate=any",
        "max_epsilon=.5",
        "gate=any",
    ]
    assert [run(*words.split()).status for words in cases] == [0, 0, 1, 1, 0, 2]


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ([], "no attack that wins"),
        ([("none", None, 0.52, 0.9, 0)], "no attack that wins"),
        ([("none", None, 0.9, 0.9, 0), ("disk", 1, 0.5, None, 1)], "a run failed"),
        ([("none", None, 0.9, 0.9, 0), ("disk", 1, 0.99, 0.7, 1)], "broke its bound"),
    ],
)
def test_what_was_not_measured_never_passes_a_gate(study, others, cause):
    done = study(("disk", 1, 0.5, 0.7, 0), *others)("max_success=0.1", "gate=any")
    assert done.status == 1
    assert cause in done.out


def test_a_gate_sees_unfinished_jobs_and_every_version_of_an_attack(study):
    run = study(("none", None, 0.9, 0.9, 0), ("disk", 1, 0.5, 0.7, 0))
    assert run("max_success=0.1", "gate=all").status == 0
    Path("study/runs/later").mkdir()
    assert run("max_success=0.1", "gate=all").status == 1
    later = json.loads(Path("study/runs/disk10/result.json").read_text())
    later["inputs"]["attack.code"], later["attack"]["planted"]["auc"] = "edited", 0.6
    Path("study/runs/later/result.json").write_text(json.dumps(later))
    assert "an attack's success is 20.0%" in run("max_success=0.1", "gate=all").out


def test_a_win_on_another_model_or_other_records_vouches_for_nothing(study):
    run = study(("none", None, 0.9, 0.9, 0), ("none", None, 0.5, 0.9, 1), ("disk", 1, 0.5, 0.7, 0))
    assert run("max_success=0.1", "gate=any").status == 0
    winner, loser = (Path(f"study/runs/noneNone{seed}/result.json") for seed in (0, 1))
    original = winner.read_text()
    for group, change in (("model", {"name": "cnn"}), ("model", {"hidden": [999]}), ("data", {"planted": 999})):
        other = json.loads(original)
        other["config"][group] |= change
        winner.write_text(json.dumps(other))
        done = run("max_success=0.1", "gate=any")
        assert (done.status, "no attack that wins" in done.out, "didn't beat chance" in done.out) == (1, True, True)
    assert "On digits with data.canaries=100, attack=loss didn't beat chance" in done.out
    loser.unlink(), loser.parent.rmdir()
    done = run("max_success=0.1", "gate=any")
    assert (done.status, "with the same model and data settings" in done.out) == (1, True)
