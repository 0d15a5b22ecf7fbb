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


def test_a_folder_without_results(cli):
    assert "holds no result.json" in cli("report", "nowhere").err
