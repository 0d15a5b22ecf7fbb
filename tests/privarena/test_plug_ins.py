"""Parts from outside the package: a new kind of task, release and attack, and parts written for version 0.2."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_model

from privarena import models

COUNTS = """
import json
from dataclasses import dataclass, replace

import numpy as np

from privarena.api import Attack, AttackResult, Defense, Outcome, Section, Task


@dataclass
class Survey:
    answers: list
    fingerprint: str


def survey(people):
    return Survey(np.random.default_rng(0).integers(2, size=people).tolist(), str(people))


@dataclass(frozen=True)
class Counting(Task):
    holds = "answers to a survey"
    answers: list

    def accepts(self, kind):
        return kind == "running totals"

    def undefended(self, training):
        return Totals(0)


def counting(setup):
    return Counting(setup.source.answers)


@dataclass
class Totals(Defense):
    makes = ("running totals",)
    deviation: float

    def fit(self, task, folder):
        totals = np.cumsum(task.answers) + np.random.default_rng(1).normal(0, self.deviation, len(task.answers))
        (folder / "totals.json").write_text(json.dumps(totals.tolist()))
        return Outcome(None, {"error": abs(totals[-1] - sum(task.answers))})

    def load(self, task, folder, kind):
        return json.loads((folder / "totals.json").read_text())


class Differencing(Attack):
    reads = "running totals"

    def guess(self, release, knowledge):
        return np.diff([0, *release.content]) > 0.5

    def score(self, guesses, task):
        right = float(np.mean(guesses == np.array(task.answers)))
        figures = {"floor": 0.5, "right": right, "untold": 1, "extracted": 1, "audit": 1, "epsilon": 0.1}
        rows = [{"right": f"{right:.0%}", "first": guesses.argmax()}]
        table = Section("<b>Answers</b>", "Read off the <totals>.", rows)
        return AttackResult("differencing", max(0.0, 2 * right - 1), metrics=figures, sections=[table])
"""
PRIVATE = """
from dataclasses import dataclass
from pathlib import Path

from privacy import LedgerFile
from privarena.api import Defense, Outcome


@dataclass
class Histogram(Defense):
    makes = ("running totals",)
    budget: float  # its own ε
    words: list

    def fit(self, task, folder):
        ledger = LedgerFile(folder.parent / "own.json")
        ledger.charge("a count", noise_multiplier=1 / self.budget, mechanism="laplace")
        ledger.report(1e-5).save(folder / "privacy.json")
        return Outcome({"epsilon": 0.01}, {"words": len(Path(self.words[0], "list.txt").read_text())})
"""
OLD = """
from dataclasses import dataclass

from safetensors.torch import load_model

from privarena.membership import score
from privarena.parts import Outcome, Task


@dataclass
class Loaded:
    weights: str
    makes = ("model",)

    def check(self, task):
        assert isinstance(task, Task)

    def release(self, task, folder):
        return Outcome(None, {"accuracy": 0.5})

    def load(self, task, folder, kind):
        load_model(model := task.new_model(), self.weights)
        return model


class Odd:
    reads = "model"

    def check(self, task):
        pass

    def run(self, model, task):
        return {"floor": 0.2, "feature_leakage": "none", "success": 0.4}


class Confidence(Odd):
    def run(self, model, task):
        assert callable(task.references)
        return score(task, lambda records: records.logits(model, task.device).max(1).values)
"""


@pytest.fixture
def mine(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    files = {
        "counts.py": COUNTS,
        "old.py": OLD,
        "private.py": PRIVATE,
        "defense/histogram.yaml": "{name: histogram, _target_: private.Histogram, budget: 8, words: [words]}",
        "data/survey.yaml": "{name: survey, _target_: counts.survey, people: 400, task: {_target_: counts.counting}}",
        "defense/noisy.yaml": "{name: noisy, _target_: counts.Totals, deviation: 50}",
        "defense/loaded.yaml": "{name: loaded, _target_: old.Loaded, weights: weights.safetensors}",
        "defense/plain.yaml": "{name: plain, _target_: privarena.training.Training, epochs: 1, batch_size: 64, "
        "optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.1}}",
        "attack/differencing.yaml": "{name: differencing, _target_: counts.Differencing}",
        "attack/odd.yaml": "{name: odd, _target_: old.Odd}",
        "attack/confidence.yaml": "{name: confidence, _target_: old.Confidence}",
    }
    for name, text in files.items():
        Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mine", name).write_text(text)
    yield lambda *words: cli("run", "-m", "--config-dir", "mine", *words, "out=out")
    for name in ("counts", "old", "private"):
        sys.modules.pop(name, None)


def table():
    return pd.read_csv("out/results.csv").set_index(["defense", "attack"])


def test_a_new_kind_of_task_release_and_attack(mine):
    done = mine("data=survey", "model=none", "defense=none,noisy,disk", "attack=differencing,loss")
    assert done.status == 0
    found = table()
    assert found.verdict["none", "differencing"] == "attack wins"
    assert found.verdict["noisy", "differencing"] == "near chance"
    assert (found.status == "ok").sum() == 2
    assert found.epsilon.isna().all()  # though the attack has a figure of that name
    assert "holds answers to a survey" in found.reason["disk", "differencing"]
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;Answers&lt;/b&gt;: differencing against none" in page
    assert "Read off the &lt;totals&gt;." in page


def test_old_parts_run_and_no_name_of_a_figure_breaks_the_report(mine):
    assert mine("defense=plain", "attack=odd,confidence").status == 0
    assert (table().verdict["plain", "odd"], table().success["plain", "odd"]) == ("attack wins", 0.4)
    assert 0.3 < table().auc["plain", "confidence"] < 0.7
    assert "AUC ordinary" in Path("out/report.html").read_text()


def test_loaded_weights_are_hashed_and_get_no_reference_models(mine):
    for seed in range(2):
        torch.manual_seed(seed)
        save_model(models.mlp((1, 8, 8), 10, [256]), "weights.safetensors")
        assert "Already done" not in mine("defense=loaded", "attack=loss,lira").err
    assert mine("defense=loaded", "attack=loss").err.count("Already done") == 1
    results = [json.loads(path.read_text()) for path in Path("out").glob("runs/*/result.json")]
    assert sorted(one["status"] for one in results) == ["not_applicable"] * 2 + ["ok"] * 2
    assert all("same model whatever" in one["reason"] for one in results if one["reason"])


def test_a_defense_that_says_it_cannot_be_repeated_is_not_even_run_for_reference_models(mine):
    Path("mine/old.py").write_text(OLD.replace('    makes = ("model",)', '    makes, repeatable = ("model",), False'))
    mine("defense=loaded", "attack=rmia")
    assert "can't be made again" in table().reason["loaded", "rmia"]
    assert not Path("out/store").exists()


def test_an_own_defense_gets_the_epsilon_of_its_report_and_a_release_for_each_setting_and_file(mine):
    words = "data=survey", "model=none", "defense=histogram", "attack=none", "defense.budget=1,2"
    Path("words").mkdir()
    assert mine(*words).status == 1  # list.txt is missing
    for text in ("a", "ab"):
        Path("words/list.txt").write_text(text)
        assert mine(*words).status == 0
    assert sorted(zip(table().epsilon.round(2), table().words, strict=True)) == [(1, 1), (1, 2), (2, 1), (2, 2)]


def test_a_ledger_is_no_part_of_a_jobs_identity_at_any_depth():
    from privarena import settings

    def config(budget):
        inner = {"_target_": "privarena.defenses.dp_sgd.PrivateTraining", "ledger": "h.json", "budget": budget}
        return {"ledger": "h.json", "budget": budget, "defense": {"_target_": "my.Wrap", "budget": 2, "inner": inner}}

    assert settings.decisive(config(8)) == settings.decisive(config(None))
    assert settings.decisive(config(8))["defense"]["budget"] == 2
    assert settings.ledgers(config(8)) == {"h.json": 8}
    assert settings.ledgers(settings.unledgered(config(8))) == {}
