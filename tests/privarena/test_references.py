import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from privarena import models
from privarena.attacks import references, stacking
from privarena.data import embedded
from privarena.data.split import Split
from privarena.defenses.dp_sgd import PrivateTraining
from privarena.defenses.training import Training
from privarena.tasks.classification import ModelTask


def results():
    return [json.loads(path.read_text()) for path in Path("out").rglob("result.json")]


@pytest.fixture
def trained(monkeypatch):
    seen, train = [], references.References._trained
    monkeypatch.setattr(references.References, "_trained", lambda *given: seen.append(given) or train(*given))
    return seen


def test_both_attacks_win_against_no_defense_and_share_their_references(cli, trained):
    assert cli("run", "-m", "defense=none", "attack=rmia,lira", "epochs=100", "out=out").status == 0
    assert [one["attack"]["auc"] > 0.9 for one in results()] == [True, True]
    assert len(results()[0]["attack"]["by_class"]) == 10
    assert [given[-1] for given in trained] == [range(2), range(2, 4), range(4, 8), range(8, 16)]
    cli("run", "-m", "defense=none", "attack=lira", "attack.online=false", "epochs=100", "out=out")
    assert len(trained) == 4
    cli("run", "-m", "defense=none", "attack=rmia", "epochs=2", "out=out")
    assert len(trained) == 5


def test_a_model_that_learned_nothing_gives_no_member_away(cli):
    cli("run", "-m", "defense=none", "attack=loss,rmia,lira", "epochs=1", "lr=1e-5", "data.held_out=600", "out=out")
    assert all(0.44 < one["attack"]["ordinary"]["auc"] < 0.56 for one in results())
    assert "rmia didn&#39;t beat chance with no defense" in Path("out/report.html").read_text()


def test_no_reference_model_knows_the_members(cli, trained):
    cli("run", "defense=none", "attack=lira", "epochs=1", "data.held_out=700", "data.planted=0", "out=out")
    members = {
        tuple(one.flatten().tolist()) for one in Split(None, 300, 700, 0).apply(embedded.digits(None), 0).train.tensor
    }
    assert not len(trained[0][0].task.data.train)
    for _, pool, inside, *_ in trained:
        is_member = torch.tensor([tuple(one.flatten().tolist()) in members for one in pool.tensor[: inside.shape[1]]])
        assert (abs((inside == is_member.numpy()).mean(1) - 0.5) < 0.05).all()


def test_references_have_the_same_defense_and_spend_no_budget(cli, trained):
    done = cli("run", "attack=rmia", "epochs=2", "epsilon=2", "ledger=ledger.json", "budget=2.01", "out=out")
    assert done.status == 0
    defense = trained[0][0].remake.defense
    assert (type(defense), defense.epsilon, defense.kappa, len(trained)) == (PrivateTraining, 2, 0.7, 2)
    assert len(json.loads(Path("ledger.json").read_text())["entries"]) == 1
    assert {path.name for path in Path("out/release").iterdir()} == {
        "model.safetensors",
        "privacy.html",
        "privacy.json",
    }


def test_a_stack_trains_each_model_as_it_would_be_alone(tmp_path):
    def new_model():
        torch.manual_seed(0)
        return models.mlp((1, 8, 8), 10, [16])

    task = ModelTask(Split(test_size=50).apply(embedded.digits(None), 0), new_model, 0, torch.device("cpu"), "")
    defense = Training(epochs=5, batch_size=40, optimizer=partial(torch.optim.SGD, lr=0.3, momentum=0.9))
    subsets = [torch.arange(40), torch.arange(20, 60)]
    assert stacking.pays(defense, task)
    for subset, model in zip(subsets, stacking.trained(defense, task, task.data.train, subsets), strict=True):
        defense.fit(replace(task, data=replace(task.data, train=task.data.train.take(subset.tolist()))), tmp_path)
        torch.testing.assert_close(model.state_dict(), defense.load(task, tmp_path, "model").state_dict())
    assert not stacking.pays(replace(defense, optimizer=torch.optim.LBFGS), task)
