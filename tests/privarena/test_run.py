"""`privarena run`, from the command line to the files that it leaves."""

import csv
import json
import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from safetensors.torch import load_file

from privarena import models
from privarena.defenses import training

QUICK = ("epochs=2", "out=out")


def result(folder="out"):
    return json.loads(Path(folder, "result.json").read_text())


def table(folder="out"):
    with Path(folder, "results.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture
def trainings(monkeypatch):
    titles, fit = [], training.Training._fit
    monkeypatch.setattr(training.Training, "_fit", lambda *given: titles.append(given[-1]) or fit(*given))
    return titles


@pytest.mark.layout
def test_the_demo_attack_wins_against_none_and_stays_within_the_bound(cli):
    done = cli("run", "experiment=demo", "epsilon=3", "insecure_noise_seed=1", "out=out")
    assert done.status == 0
    rows = {row["defense"]: row for row in table()}
    assert float(rows["none"]["auc"]) > 0.95
    assert rows["none"]["epsilon"] == ""
    for row in (rows["dp_sgd"], rows["disk"]):
        assert float(row["auc"]) < float(row["auc_bound"]) < 0.75
        assert float(row["accuracy"]) > 0.8
        assert 2.94 <= float(row["epsilon"]) <= 3
        assert result(f"out/runs/{row['id']}")["privacy"]["slow_layers"] == []
    assert re.search("none.*attack wins", done.out)
    page = Path("out/report.html").read_text()
    assert page.count("<svg") == 5
    assert all(words in page for words in ("bound from ε", "chance", "confidential"))
    assert not re.search(r"<script|<link|<img|href=\"http", page)
    assert all(Path("out", link).exists() for link in re.findall(r'<a href="([^"]+)"', page))


def test_a_single_run_writes_its_result_and_a_release_that_the_guarantee_covers(cli):
    assert cli("run", *QUICK, "epsilon=2", "insecure_noise_seed=987654321").status == 0
    found = result()
    assert (found["format"], found["status"], found["config"]["defense"]["name"]) == (1, "ok", "disk")
    assert 1.96 <= found["privacy"]["epsilon"] <= 2
    assert found["privacy"]["sample_rate"] == 256 / (1097 + found["attack"]["planted"]["members"])
    assert found["attack"]["auc"] == found["attack"]["planted"]["auc"]
    assert {path.name for path in Path("out/release").iterdir()} == {
        "model.safetensors",
        "privacy.html",
        "privacy.json",
    }
    models.mlp((64,), 10, [256]).load_state_dict(load_file("out/release/model.safetensors"))
    assert not any(b"987654321" in path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert "void" in found["privacy"]["warnings"][0]
    assert [path.name for path in Path().iterdir()] == ["out"]


def test_the_published_seed_does_not_fix_the_noise(cli):
    for defense, same in (("none", True), ("dp_sgd", False)):
        for out in "ab":
            cli("run", "epochs=1", f"defense={defense}", "attack=none", f"out={defense}/{out}")
        first, second = (path.read_bytes() for path in Path(defense).glob("*/store/*/files/model.safetensors"))
        assert (first == second) == same
    assert result("none/a")["privacy"] is None
    assert not Path("none/a/release").exists()


def test_a_release_is_made_once_and_serves_every_attack(cli, trainings):
    words = ("run", "-m", *QUICK, "defense=none,dp_sgd", "epsilon=1,2", "attack=none,loss")
    assert cli(*words).status == 0
    assert len(table()) == 8
    assert trainings == ["digits mlp none", "digits mlp dp_sgd ε=1", "digits mlp dp_sgd ε=2"]
    before = table()
    assert "Already done" in cli(*words).err
    assert (table(), len(trainings)) == (before, 3)


def test_an_earlier_result_is_never_replaced(cli):
    cli("run", *QUICK, "defense=none")
    before = result()
    refused = cli("run", *QUICK, "defense=none", "seed=1")
    assert (refused.status, result()) == (2, before)
    assert "other settings" in refused.err
    Path("mine").mkdir()
    Path("mine/results.csv").write_text("mine")
    assert "would be replaced" in cli("run", "-m", "defense=none", "out=mine").err
    assert Path("mine/results.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("epsilom=3", "Unknown key epsilom. Did you mean epsilon?"),
        ("+epsilom=3", "Unknown key epsilom"),
        ("defense.kapa=0.5", "Did you mean defense.kappa?"),
        ("defence=disk", "Did you mean defense?"),
        ("defense.optimizer.weight_decay=1", "+defense.optimizer.weight_decay=... adds one"),
        ("defense.optimizer=sgd", "by its class"),
        ("defense.secure_mode=no", "True or False"),
        ("model._target_=nowhere.Net", "No module named 'nowhere'"),
        ("+defense.kapa=0.5", "kapa"),
        ("-m defense=none,dp_sgd defense.kappa=0.5", "for defense=none. Set kappa itself"),
        ("-m defense=none,dpsgd", "Unknown defense 'dpsgd'. Choose from: adversarial, clip, disk,"),
        ("-m epsilon=1,0", "epsilon must be"),
        ("defense=none epsilon=-1", "epsilon must be"),
        ("epsilon=three", "epsilon must be"),
        ("epsilon=1,2", "Add -m"),
        ("delta=1", "delta must lie"),
        ("-m batch_size=64,5000", "larger than the data set"),
        ("defense=none batch_size=5000", "larger than the data set"),
        ("epochs=0", "epochs must be"),
        ("seed=-1", "seed must be"),
        ("defense.kappa=2", "kappa must lie"),
        ("defense.optimizer.lr=-1", "learning rate"),
        ("data.planted=1000", "the split needs"),
        ("model=cnn", "28 × 28"),
        ("model=gcn", "takes graphs"),
        ("device=abacus", "device=abacus"),
        ("data=mnist data.root=nowhere offline=true", "is missing"),
        ("-m seed=range(1000000000)", "10,000 jobs"),
        ("epsilon", "KEY=VALUE"),
        ("epsilon=(1", "Can't read"),
        ("~seed", "seed is needed"),
    ],
)
def test_bad_input_gets_one_message_before_any_training(cli, trainings, words, cause):
    done = cli("run", *words.split(), "out=out")
    assert done.status == 2
    assert cause in done.err
    assert len(done.err.splitlines()) == 1
    assert not trainings
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["données (1)", "a,b", "it's", "2024", "${oc.env:HOME}", "back\\"])
def test_any_folder_name_is_taken_as_it_is(cli, name):
    assert cli("run", "epochs=1", "defense=none", f"out={name}", f"data.root={name}").status == 0
    assert result(name)["config"]["data"]["root"] == name


def test_a_failed_job_is_recorded_and_the_rest_run(cli):
    words = ["defense=none", "defense.optimizer._target_=torch.optim.SGD", "defense.optimizer.lr=1e30,0.1"]
    done = cli("run", "-m", *QUICK, *words)
    assert done.status == 1
    assert sorted(row["status"] for row in table()) == ["failed", "ok"]
    assert "diverged" in done.out
    assert "diverged" in Path("out/report.html").read_text()


def test_molecules_train_on_the_fast_path_in_the_two_point_form(cli):
    assert cli("run", *QUICK, "data=nci", "data.train_size=500", "defense.gamma=0.5", "epsilon=8").status == 0
    assert result()["config"]["model"]["name"] == "gcn"
    assert result()["privacy"]["slow_layers"] == []


def test_a_model_of_ones_own_comes_through_a_config_folder(cli):
    Path("mine/model").mkdir(parents=True)
    layers = "[{_target_: torch.nn.Flatten}, %s{_target_: torch.nn.Linear, in_features: 64, out_features: 10}]"
    for name, extra in (("linear", ""), ("normed", "{_target_: torch.nn.BatchNorm1d, num_features: 64}, ")):
        Path(f"mine/model/{name}.yaml").write_text(f"_target_: torch.nn.Sequential\n_args_: {layers % extra}\n")
    assert "BatchNorm1d" in cli("run", *QUICK, "--config-dir", "mine", "model=normed").err
    assert cli("run", "-m", *QUICK, "--config-dir", "mine", "model=linear", "seed=0,1").status == 0
    assert [row["status"] for row in table()] == ["ok", "ok"]


def test_an_edited_model_is_trained_again(cli, trainings, monkeypatch):
    monkeypatch.syspath_prepend(".")
    for edit in ("", "", "# edited"):
        Path("own_model.py").write_text(
            f"import privarena.models as m\ndef net(hidden): return m.mlp([64], 10, []){edit}"
        )
        assert cli("run", "-m", *QUICK, "defense=none", "model._target_=own_model.net").status == 0
    assert len(trainings) == 2


@pytest.mark.parametrize("group", ["data", "model", "defense", "attack", "experiment"])
def test_every_shipped_config_composes(cli, group):
    for file in files("privarena.conf").joinpath(group).iterdir():
        if file.name == "showcase.yaml":  # slow to compose, and test_sweeps.py does so
            continue
        done = cli("run", "--cfg", "job", f"{group}={file.name.removesuffix('.yaml')}", "data.root=here")
        assert (done.status, done.err) == (0, "")
        assert "root: here" in done.out


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["-m", "defense=glob(dp*)"], "name: dp_sgd"),
        (["seed=1", "++seed=2"], "\nseed: 2"),
        (["data.root='${hydra:runtime.cwd}/x'"], "/x\n"),
    ],
)
def test_hydras_own_syntax(cli, words, shown):
    assert shown in cli("run", "--cfg", *words).out


def test_help_loads_no_torch():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "privarena", "run", "--help"], capture_output=True)
    assert b"disk | dp_sgd | " in done.stdout
    assert b"torch" not in done.stderr
