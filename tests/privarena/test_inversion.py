import copy
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.graphs import ASPIRIN, CAFFEINE, NICOTINE, gcn, gradient, molecule

from privacy import DiSK, PrivacyEngine
from privarena.api import SharedGradient
from privarena.attacks.federation import LocalTraining, observed
from privarena.data.records import Records
from privarena.defenses.compression import Clip, Prune, Quantize
from privarena.models import GCN, GINE
from privarena.reports.rows import cells_of, rows_of
from privarena.results import read

SMILES = [ASPIRIN, CAFFEINE, NICOTINE, "CC(=O)NCS", "CCC(N)C(=O)O", "Clc1ccccc1", "CC(C)CCO", "OCC(O)CN"]
SMALL = [
    "data=molecules",
    "data.file=données (1).smi",
    "data.test_size=2",
    "batch_size=4",
    "epochs=1",
    "model.width=200",
]
COMMON = {"epochs": 1, "batch_size": 1, "optimizer": None}


def seen(model, make_private, rounds=1):
    records = Records([molecule(ASPIRIN), molecule(NICOTINE)], torch.tensor([0, 1]))
    return flat(observed(SharedGradient(model, make_private), records, rounds, torch.device("cpu"))[0])


def flat(gradients):
    return torch.cat([one.flatten() for one in gradients.values()]).double()


def test_the_server_sees_what_each_defense_lets_out():
    model = gcn(width=32)
    plain = flat(gradient(model, molecule(ASPIRIN), molecule(NICOTINE)))
    assert torch.allclose(seen(model, None), plain, atol=1e-7)
    clipped = seen(model, Clip(max_grad_norm=1e-3, **COMMON)._sharing(None))
    assert torch.allclose(clipped, plain / plain.norm() * 1e-3, atol=1e-9)
    pruned = seen(model, Prune(share=0.99, **COMMON)._sharing(None))
    assert 0.009 < pruned.bool().float().mean() < 0.012
    assert torch.allclose(pruned[pruned != 0], plain[pruned != 0], atol=1e-7)
    rounded = seen(model, Quantize(bits=3, **COMMON)._sharing(None))
    assert len(rounded[32 : 32 + 32 * 155].unique()) <= 7
    assert (rounded - plain).abs().max() <= plain.abs().max() / 6


@pytest.mark.parametrize("denoiser", [None, DiSK(0.2), DiSK(0.5, gamma=0.5)])
def test_every_update_counts_and_the_filter_is_undone(denoiser):
    model = gcn(width=64)
    each = [flat(gradient(model, molecule(one), labels=torch.tensor([n]))) for n, one in enumerate((ASPIRIN, NICOTINE))]
    clipped = sum(one / one.norm() * 0.01 for one in each) / 2
    make = partial(PrivacyEngine().make_private, noise_multiplier=1e-3, max_grad_norm=0.01, denoiser=denoiser)
    assert (seen(model, make, rounds=9) - clipped).std() == pytest.approx(1e-3 * 0.01 / 2 / 3, rel=0.05)


@pytest.mark.parametrize("make", [partial(GINE, edge_dim=7), partial(GCN, heads=2, edge_dim=7)])
def test_a_model_that_reads_bonds_has_each_graphs_gradient_clipped(make):
    model, graphs = make((None, 155), 2, 16, 2), [molecule(one, bonds=True) for one in (ASPIRIN, NICOTINE)]
    each = [flat(gradient(model, one, labels=torch.tensor([n]))) for n, one in enumerate(graphs)]
    private = partial(PrivacyEngine().make_private, noise_multiplier=1e-6, max_grad_norm=0.01)
    sent = observed(SharedGradient(model, private), Records(graphs, torch.tensor([0, 1])), 1, torch.device("cpu"))[0]
    assert torch.allclose(flat(sent), sum(one / one.norm() * 0.01 for one in each) / 2, atol=1e-7)


@pytest.mark.parametrize("random", [torch.nn.Dropout, torch.nn.AlphaDropout])
def test_a_users_model_is_random_at_the_client_only_if_that_is_asked_for(random):
    model, records = gcn(width=32, between=random()), Records([molecule(ASPIRIN)], torch.tensor([0]))
    plain = flat(gradient(copy.deepcopy(model).eval(), molecule(ASPIRIN)))
    for dropout in (None, True):
        sent = observed(SharedGradient(model, None), records, 1, torch.device("cpu"), LocalTraining(dropout=dropout))
        assert torch.allclose(flat(sent[0]), plain, atol=1e-7) == (dropout is None)


def test_local_steps_are_those_of_plain_sgd_and_each_round_starts_afresh():
    model, graphs = gcn(width=32), [molecule(ASPIRIN), molecule(NICOTINE)]
    client = copy.deepcopy(model)
    for step in range(4):
        own = gradient(client, graphs[step % 2], labels=torch.tensor([step % 2]))
        client.load_state_dict({name: one - 0.1 * own[name] for name, one in client.state_dict().items()})
    records, training = Records(graphs, torch.tensor([0, 1])), LocalTraining(steps=4, lr=0.1, batch=1)
    sent = observed(SharedGradient(model, None), records, 2, torch.device("cpu"), training)[0]
    assert torch.allclose(flat(sent), flat(model.state_dict()) - flat(client.state_dict()), atol=1e-7)


@pytest.mark.parametrize(
    ("words", "stopped"),
    [
        ("defense=none attack.local_steps=3 data.standardise=true", "solved"),
        ("defense=dp_sgd noise_multiplier=1e-8 data.bonds=true model=gine2", "solved"),
        ("defense=none model=pyg_gcn model.dropout=0.1", "approximate"),
        ("defense=dp_sgd noise_multiplier=1e-8 attack.labelled=0.1", "partial"),
    ],
)
def test_real_clients_in_a_run(cli, words, stopped):
    Path("données (1).smi").write_text("\n".join(["CC(=O)NCS"] * 6))
    common = ["attack=grain", "attack.clients=1", "attack.time_limit=60", "baseline=false", "out=o"]
    done = cli("run", *SMALL, *words.split(), *common)
    assert done.status == 0, done.err
    found = json.loads(Path("o/result.json").read_text())["attack"]
    assert (found["stopped"], found["exact"]) == ({stopped: 1}, stopped != "partial")
    assert found["leaked"]["neighbourhood_precision"] == 1
    assert ("only some nodes" in "".join(found["reasons"])) == (stopped == "partial")


def test_every_local_step_counts_towards_the_updates_epsilon(cli):
    Path("données (1).smi").write_text("\n".join(SMILES))
    words = ["defense=dp_sgd", "noise_multiplier=0.1", "attack=grain", "attack.clients=1", "attack.local_steps=4"]
    done = cli("run", *SMALL, *words, "attack.time_limit=0.2", "baseline=false", "out=o")
    assert done.status == 0
    found = json.loads(Path("o/result.json").read_text())["attack"]
    assert found["update_epsilon"] == pytest.approx(284.4, abs=0.1)  # μ = √4 / 0.1, in closed form
    (cells,) = cells_of(rows_of([read(Path("o/result.json"))]))
    assert (float(cells["update ε"]), cells["AUC bound"]) == (found["update_epsilon"], "–")  # training's doesn't apply


@pytest.mark.layout
def test_a_sweep_shows_that_grain_fails_before_the_gradient_is_private(cli):
    Path("données (1).smi").write_text("\n".join([*SMILES, "<script>"]))
    noises = "noise_multiplier=1e-7,0.05"
    done = cli(
        "run",
        "-m",
        *SMALL,
        "attack=grain",
        "attack.clients=2",
        "attack.time_limit=60",
        "defense=clip,disk",
        noises,
        "out=o",
    )
    assert done.status == 0
    assert "1 of its rows, with no readable molecule" in done.out
    found = [json.loads(path.read_text()) for path in Path("o").glob("runs/*/result.json")]
    by = {(one["config"]["defense"]["name"], one["config"]["noise_multiplier"]): one for one in found}
    assert [by[key]["attack"]["exact"] for key in sorted(by)] == [1, 1, 1, 0]
    assert [by[key]["privacy"] is None for key in sorted(by)] == [True, True, True, False]
    assert by["disk", 0.05]["attack"]["update_epsilon"] == pytest.approx(284.4, abs=0.1)  # μ = 20, in closed form
    page = Path("o/report.html").read_text()
    for words in ("fails long before the gradient is private", "recovered exactly", "noise multiplier σ of disk"):
        assert words in page
    assert "No neighbourhood stands out of the noise" in page or "Noise hides the rarer neighbourhoods" in page
    assert "<script" not in page


def test_the_baseline_and_the_canary_run_against_compression(cli):
    Path("données (1).smi").write_text("\n".join(SMILES))
    assert (
        cli("run", *SMALL, "attack=dlg", "attack.clients=1", "attack.steps=80", "defense=quantize", "out=a").status == 0
    )
    assert json.loads(Path("a/result.json").read_text())["attack"]["gsm0"] > 0.4
    done = cli("run", "attack=canary", "attack.steps=20", "epochs=1", "defense=clip", "max_grad_norm=1e-3", "out=b")
    assert "attack wins" in done.out


def test_the_baseline_does_as_well_after_local_steps_as_on_a_gradient(cli):
    Path("données (1).smi").write_text("\n".join([ASPIRIN] * 6))
    words = ["attack=dlg", "attack.clients=1", "attack.steps=80", "attack.distance=squared", "attack.local_steps=1,3"]
    assert cli("run", "-m", *SMALL, *words, "defense=none", "baseline=false", "out=o").status == 0
    scores = [json.loads(path.read_text())["attack"]["gsm0"] for path in Path("o").glob("runs/*/result.json")]
    assert (len(scores), min(scores) > 0.4) == (2, True), scores


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["attack=grain"], "needs a data set of them"),
        ([*SMALL, "attack=grain"], "the clients share 2 test graphs"),
        ([*SMALL, "attack=grain", "attack.clients=1", "model.layers=1"], "says nothing about what the gradient leaks"),
        ([*SMALL, "attack=grain", "attack.clients=1", "attack.labelled=2"], "a share of the nodes"),
        ([*SMALL, "attack=grain", "attack.clients=1", "attack.batch=2", "attack.local_batch=1"], "local_steps=1"),
        ([*SMALL, "data.bonds=true"], "model.edge_dim=7"),
        ([*SMALL, "model=gine2"], "data.bonds=true"),
        ([*SMALL, "model.dropout=1"], "model.dropout"),
        (["data=molecules"], "data.file=FILE"),
        (["data=tox21", "offline=true", "data.root=none"], "offline=true"),
        (["defense=quantize", "defense.bits=1"], "defense.bits"),
        (["noise_multiplier=-1"], "noise_multiplier"),
    ],
)
def test_mistakes_are_refused_before_training(cli, words, cause):
    Path("données (1).smi").write_text("\n".join(SMILES))
    done = cli("run", *words, "out=o")
    assert (done.status, cause in done.err, Path("o").exists()) == (2, True, False)


def test_a_private_defense_needs_a_networks_values_stated(cli):
    Path("n.csv").write_text("node,label,town\n" + "".join(f"{n},{n % 2},t{n % 3}\n" for n in range(40)))
    Path("e.csv").write_text("source,target\n" + "".join(f"{n},{n + 1}\n" for n in range(0, 40, 2)))
    words = ["run", "data=network", "data.nodes=n.csv", "data.edges=e.csv", "data.sizes=[2,2]", "data.test_size=4"]
    words += ["epochs=1", "attack=none", "model.width=8", "out=o"]
    assert "shape would give them away" in cli(*words).err
    assert cli(*words, "data.attributes={town:[t0]}", "data.classes=[0,1]").status == 0
    assert load_file("o/release/model.safetensors")["convs.0.lin.weight"].shape == (8, 2 + 2)
    assert "cut from one network" in Path("o/release/privacy.html").read_text()


def test_a_fixed_noise_is_neither_tuned_over_nor_started_beyond_the_budget(cli):
    words = ["epochs=6", "attack=none", "defense=dp_sgd"]
    assert "same noise_multiplier" in cli("run", "-m", *words, "noise_multiplier=1,5", "tuning_runs=4", "out=a").err
    assert cli("run", *words, "noise_multiplier=1", "ledger=l.json", "budget=5", "out=b").status == 1
    assert json.loads(Path("l.json").read_text())["entries"] == []
