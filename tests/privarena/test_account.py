"""`privarena account`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.loops import Loop, mlp
from torch.utils.data import DataLoader

from privacy import LedgerFile, Report
from privacy.accounting.audits import CanaryAudit, OneRunAudit, Trials

RUNNING = "sample_rate=0.01 noise_multiplier=1 steps=1000"


@pytest.fixture
def account(cli):
    def run(words):
        done = cli("account", *words.split(), f"out={(out := Path(f'out{len(list(Path().iterdir()))}'))}")
        assert done.status == 0, done.err
        return json.loads((out / "privacy.json").read_text()) | {"text": done.out, "folder": out}

    return run


@pytest.mark.parametrize(
    ("words", "epsilon"),
    [
        (RUNNING, 1.828),
        ("dataset_size=10000 batch_size=100 epochs=10 noise_multiplier=1", 1.828),
        ("sample_rate=256/60000 noise_multiplier=1.1 steps=14063", 2.382),
        ("sample_rate=0.01 schedule=1:400,1.0:600", 1.828),
        (f"{RUNNING} neighbours=replace_one", 2.843),
        (f"{RUNNING} group_size=2", 3.98),
        (f"{RUNNING} sampling=shuffle", 17.86),
        (
            "dataset_size=1050 batch_size=100 epochs=10 noise_multiplier=1 sampling=shuffle neighbours=replace_one",
            46.21,
        ),
        ("dataset_size=250 batch_size=100 schedule=1:3,1:27 sampling=shuffle drop_last=false", 17.86),
        ("dataset_size=250 batch_size=100 noise_multiplier=1 steps=20 sampling=shuffle", 17.86),
        ("sampling=full noise_multiplier=10 steps=400 delta=1e-6", 10.997),
        (f"{RUNNING} tuning_runs=10", 3.52),
        (f"{RUNNING} accountant=rdp", 2.101),
        ("sample_rate=0.001 noise_multiplier=10 steps=1 delta=0.1", 0),
    ],
)
def test_plans_and_their_recomputation(account, cli, words, epsilon):
    found = account(words)
    assert found["epsilon"] == pytest.approx(epsilon, rel=0.003)
    assert found["epsilon_by_steps"][-1][1] == found["epsilon"]
    assert {one["status"] for one in found["assumptions"]} == {"unchecked"}
    assert "matches" in cli("account", f"report={found['folder']}/privacy.json").out


def test_the_report_holds_every_part_in_every_form(account):
    found = account(f"{RUNNING} dataset_size=50000")
    assert len(found["summary"]) == 3
    assert found["epsilon_by_steps"][3] == [
        500,
        pytest.approx(account(RUNNING.replace("1000", "500"))["epsilon"], rel=0.005),
    ]
    assert dict(found["epsilon_by_delta"])[1e-7] == account(f"{RUNNING} delta=1e-7")["epsilon"]
    page, markdown = ((found["folder"] / name).read_text() for name in ("privacy.html", "privacy.md"))
    parts = [
        "Trust",
        "adding or removing",
        "Not covered",
        "rate 0.01",
        "PLD",
        "not well below",
        "μ = 0.47",
        "unchecked",
    ]
    for form in (page, markdown, " ".join(found["text"].split())):
        assert all(part in form for part in [*parts, "reasonable", "ε over steps", "ε against δ", "in 100"])
    assert page.count("<svg") == 3
    assert not re.search("<script|<link|<img|http", page)


@pytest.mark.parametrize(
    ("target", "measure", "limit"),
    [
        ("target_epsilon=1", lambda found: found["epsilon"], 1),
        ("target_advantage=0.1", lambda found: found["risk"]["advantage"], 0.1),
        ("target_tpr=0.02 fpr=0.01", lambda found: found["risk"]["tpr_at_fpr"]["0.01"], 0.02),
    ],
)
@pytest.mark.parametrize("given", ["steps=1000", "noise_multiplier=1.4", "schedule=2:500,1:500"])
def test_solving_meets_the_target_and_the_printed_answer_does_too(account, given, target, measure, limit):
    found = account(f"sample_rate=0.01 {given} {target}")
    assert 0.995 * limit <= measure(found) <= limit
    answer = re.search(r"^(\w+=\S+) .*meets the target", found["text"], re.MULTILINE)[1]
    assert account(f"sample_rate=0.01 {answer} {'' if 'schedule' in given else given}")["epsilon"] == found["epsilon"]


def test_the_known_noise_for_epsilon_one(account):
    assert "noise_multiplier=1.41" in account("sample_rate=0.01 steps=1000 target_epsilon=1")["text"]


def test_a_large_delta_is_never_strong(account):
    found = account("sample_rate=0.01 noise_multiplier=1 steps=100 delta=0.5")
    assert (found["epsilon"], found["tier"], len(found["warnings"])) == (0, "weak", 1)


def test_no_noise_gives_no_guarantee(account):
    assert account("sample_rate=0.01 noise_multiplier=0 steps=10")["epsilon"] is None


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda found: found.update(epsilon=found["epsilon"] - 0.001), "epsilon:"),
        (lambda found: found["risk"]["tpr_at_fpr"].update({"0.01": 0.011}), "risk.tpr_at_fpr.0.01"),
        (lambda found: found["ledger"]["entries"][0]["segments"][0].update(steps=9), "epsilon:"),
        (lambda found: found["assumptions"][2].update(status="checked"), "assumptions[2].status"),
        (lambda found: found["audits"][0].update(mu=0.1), "audits[0].mu"),
        (lambda found: found["audits"][1]["counts"].update(guesses=[[100, 99]]), "audits[1].epsilon"),
        (lambda found: found["summary"].__setitem__(0, "It is private at ε = 0.1."), "summary"),
        (lambda found: found["summary"].__setitem__(2, found["summary"][2].replace("no more", "more")), "summary[2]"),
        (lambda found: found["warnings"].append("All is well."), "warnings"),
        (lambda found: found.pop("risk"), "risk"),
    ],
)
def test_a_changed_figure_is_named(cli, change, named):
    loop = Loop.of(mlp(), batch_size=4, noise_multiplier=1.0)
    loop.epochs(1)
    audits = [CanaryAudit(1.0, [Trials("weight", 1000, 309, 1000, 309)]), OneRunAudit(100, [[100, 75]])]
    loop.engine.report(1e-5, audits=audits, utility={"women": 0.9}).save(path := Path("rapport (1).json"))
    assert cli("account", f"report={path}").status == 0
    change(found := json.loads(path.read_text()))
    path.write_text(json.dumps(found))
    done = cli("account", f"report={path}")
    assert done.status == 1
    assert named in done.out.partition("DIFFERS")[2]


def test_an_opacus_run_gets_a_report(account):
    import opacus

    case, engine = mlp(40), opacus.PrivacyEngine()
    given = {"optimizer": torch.optim.SGD(case.model.parameters(), 0.1), "data_loader": DataLoader(case.records, 20)}
    model, optimizer, loader = engine.make_private(module=case.model, noise_multiplier=2.0, max_grad_norm=1.0, **given)
    for optimizer.noise_multiplier in (2.0, 1.5):
        for batch in loader:
            optimizer.zero_grad()
            case.loss(model, batch).backward()
            optimizer.step()
    engine.save_checkpoint(path="run.pt", module=model, optimizer=optimizer)
    Path("history.json").write_text(json.dumps(engine.accountant.history))
    report = Report.from_opacus(engine, 1e-5)
    assert 0 <= engine.get_epsilon(1e-5) - report.epsilon <= 0.02
    assert account("opacus=run.pt")["epsilon"] == account("opacus=history.json")["epsilon"] == report.epsilon
    assert "shuffled" in report.assumptions[0].detail


def test_a_ledger_gets_a_report(account):
    LedgerFile("ledger.json", budget=5).charge("[votes](x)\n# *all*", noise_multiplier=1)
    found = account("ledger=ledger.json")
    assert found["epsilon"] == 4.378
    assert "budget is ε = 5" in found["text"]
    assert r"\[votes\](x) # \*all\*" in (found["folder"] / "privacy.md").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "Give sample_rate"),
        ("sample_rate=0.01 steps=10", "two of these three"),
        (f"{RUNNING} target_epsilon=1", "two of these three"),
        (f"{RUNNING} epochs=3", "not both"),
        (f"{RUNNING} delat=1e-5", "Did you mean delta?"),
        (f"{RUNNING} delta=0", "delta must lie"),
        (f"{RUNNING} delta=0,1", "one number"),
        (f"{RUNNING} group_size=1000", "at most"),
        (f"{RUNNING} sampling=random", "sampling must be"),
        (f"{RUNNING} sampling=shuffle neighbours=add_remove", "zero_out"),
        ("sample_rate=1.5 noise_multiplier=1 steps=1", "sample_rate must be"),
        ("sample_rate=nan noise_multiplier=1 steps=1", "sample_rate must be"),
        ("sample_rate=0.1 noise_multiplier=-1 steps=1", "noise_multiplier must be"),
        ("sample_rate=0.1 noise_multiplier=1 steps=1.5", "whole number"),
        ("sample_rate=0.1 noise_multiplier=1 steps=1e30", "at most"),
        ("dataset_size=10 batch_size=20 noise_multiplier=1 steps=1", "larger than the data set"),
        ("sample_rate=0.1 steps=1 target_epsilon=0", "target_epsilon must be"),
        ("sample_rate=0.1 steps=1 target_tpr=0.1", "go together"),
        ("sample_rate=0.5 noise_multiplier=0.5 target_epsilon=0.1", "Even one step"),
        ("sample_rate=0.1 schedule=2,1", "schedule lists"),
        ("sample_rate=0.1 schedule=2:5,1:5 sampling=shuffle", "between epochs"),
        ("dataset_size=250 batch_size=100 schedule=10:2,1:2 sampling=shuffle", "drop_last"),
        ("report=nothing.json", "no file"),
        ("report=other.json", "other.json can't be read as a privacy report"),
        ("report=other.json delta=1e-3", "can't be combined"),
        ("ledger=other.json", "format 7"),
        ("opacus=other.json", "no Opacus history"),
        (f"{RUNNING} out=.", "would be replaced"),
    ],
)
def test_bad_input_gets_one_message(cli, words, cause):
    Path("other.json").write_text('{"format": 7}')
    Path("privacy.html").write_text("mine")
    done = cli("account", *words.split())
    assert (done.status, done.out, len(done.err.splitlines())) == (2, "", 1)
    assert cause in done.err


def test_it_loads_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "privarena", "account", *RUNNING.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "ε = 1.8" in done.stdout
    assert not re.search(r"\| +(torch|matplotlib|hydra)$", done.stderr, re.MULTILINE)
