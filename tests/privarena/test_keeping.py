"""ε is never spent twice, and what is published is what was made."""

import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

import privarena
from privacy import LedgerFile
from privacy.steps import PrivateSteps
from privacy.tracing.optimizer import PrivateOptimizer
from privarena.data import files
from privarena.defenses import checkpoints, pate, pfguard
from privarena.errors import UsageError
from privarena.runner import overrides
from privarena.runner.job import Job

STORED = Path(__file__).parents[1] / "stored" / "0.2.0"
OLD = [
    "run",
    "-m",
    "data=breast_cancer",
    "model.hidden=[]",
    "defense=none,disk",
    "attack=loss",
    "epochs=2",
    "out=sweep",
]
RUN = ["run", "data=breast_cancer", "attack=none", "epochs=3", "out=out"]
HASHES = json.loads((STORED / "hashes.json").read_text())


def charged(path="h.json"):
    report = LedgerFile(path).report(1e-5).to_dict()
    return report["epsilon"], report["epsilon_by_steps"][-1][0]


@pytest.mark.parametrize("words", HASHES)
def test_a_command_has_the_hashes_that_version_0_2_gave_it(words, tmp_path):
    config = overrides.plan(words.split(), False).configs[0]
    if config["defense"].get("automatic"):  # a new default, which a folder of that version doesn't get
        config = overrides.plan([*words.split(), "defense.automatic=false"], False).configs[0]
    if config["defense"].get("form", "") is None:  # and so is PFGuard's form
        config = overrides.plan([*words.split(), "defense.form=statistic"], False).configs[0]
    job = Job(config | {"out": str(tmp_path)}, False)
    assert [job.id, job.release] == HASHES[words]


@pytest.fixture
def old(cli):
    """What version 0.2 left of OLD, with ledger=ledger.json budget=3.5."""
    shutil.copytree(STORED / "sweep", "sweep")
    shutil.copy(STORED / "sweep_ledger.json", "ledger.json")
    return charged("ledger.json")


@pytest.mark.parametrize("words", [["ledger=ledger.json", "budget=3.5"], ["ledger=./ledger.json"], ["lr=0.01"]])
def test_a_folder_of_version_0_2_is_done_and_its_release_serves_a_new_attack(cli, old, words):
    done = cli(*OLD, *words)
    assert (done.status, done.err.count("Already done"), "within bound" in done.out) == (0, 2, True)
    assert "_target_" not in cli(*OLD, *words, "attack=one_run,rmia").out
    assert (len(list(Path("sweep/store").iterdir())), charged("ledger.json")) == (2, old)


def test_it_is_done_after_a_default_has_changed_too(cli, old, monkeypatch):
    resolve = overrides.resolve

    def with_another_default(config):
        resolved = resolve(config)
        resolved["lr"] = (resolved["defense"]["optimizer"] or {})["lr"] = 0.5
        return resolved

    monkeypatch.setattr(overrides, "resolve", with_another_default)
    done = cli(*OLD, "ledger=ledger.json", "budget=3.5")
    assert (done.err.count("Already done"), "defense.optimizer.lr, lr." in done.err) == (2, True)
    assert cli(*OLD, "ledger=ledger.json", "attack=rmia").status == 0
    assert (len(list(Path("sweep/store").iterdir())), charged("ledger.json")) == (2, old)


def test_the_ledger_the_budget_and_an_unused_epsilon_make_no_new_job_and_a_late_ledger_is_charged(cli):
    assert cli(*RUN, "noise_multiplier=4", "ledger=h.json", "budget=8").status == 0
    before = charged()
    for words in (["ledger=h.json"], ["ledger=./h.json", "epsilon=5"], [], ["ledger=late.json"]):
        assert "Already done" in cli(*RUN, "noise_multiplier=4", *words).err
    assert charged() == charged("late.json") == before


def interrupting(patch, kind, name, call, how):
    plain, calls = getattr(kind, name), []

    def interrupted(*given, **named):
        result = plain(*given, **named)
        calls.append(1)
        if len(calls) == call:
            how()
        return result

    patch.setattr(kind, name, interrupted)


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def kill():
    raise KeyboardInterrupt


@pytest.mark.parametrize("how", [ctrl_c, kill])
@pytest.mark.parametrize("words", ["", "defense.basis=testing", "defense.basis=testing noise_multiplier=2.6 budget=9"])
def test_an_interrupted_job_resumes_within_its_budget(cli, how, words):
    words = [*RUN, "batch_size=100", "defense.average=0.2", "ledger=h.json", "epsilon=3", "budget=3", *words.split()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "_OVERHEAD", 1e6)
        interrupting(
            patch, *((PrivateOptimizer, "step") if "testing" in str(words) else (PrivateSteps, "__next__")), 3, how
        )
        assert cli(*words).status == 130
    assert charged()[1] == 3
    done = cli(*words)
    result = json.loads(Path("out/result.json").read_text())
    assert (done.status, result["privacy"]["steps"]) == (0, charged()[1])
    assert charged()[1] == 3 * -(-round(100 / result["privacy"]["sample_rate"]) // 100)
    assert ("2 steps were lost" in done.out) == (how is kill)
    assert not list(Path("out").rglob("progress"))


@pytest.mark.parametrize(
    ("defense", "place"), [("pate defense.teachers=3", (pate, "finish")), ("pfguard", (pfguard.fidelity, "judge"))]
)
def test_what_teachers_released_is_not_paid_for_again(cli, defense, place):
    words = [*RUN, *f"defense={defense}".split(), "ledger=h.json", "budget=3"]
    with pytest.MonkeyPatch.context() as patch:
        interrupting(patch, *place, 1, kill)
        assert cli(*words).status == 130
    before = charged()
    assert (cli(*words).status, charged()) == (0, before)


def test_synthesize_finishes_from_its_generator_and_shares_its_folder_with_nobody(cli):
    from generative import PFGuard

    Path("in.csv").write_text("a\n" + "x\ny\n" * 50)
    Path("s.yaml").write_text("columns: {a: {values: [x, y]}}")
    words = ["synthesize", "input=in.csv", "schema=s.yaml", "epsilon=1", "ledger=h.json", "budget=1.1", "out=o"]
    with pytest.MonkeyPatch.context() as patch:
        interrupting(patch, PFGuard, "save", 1, kill)
        assert cli(*words).status == 130
    before = charged()
    with FileLock("o/.lock"):
        assert "Another command is writing" in cli(*words).err
    assert "is there already" in cli(*words, "seed=1").err
    done = cli(*words)
    assert (done.status, "Finishing from the generator" in done.err, charged()) == (0, True, before)
    assert sorted(os.listdir("o")) == ["generator.safetensors", "privacy.html", "privacy.json", "synthetic.csv"]
    assert "is there already" in cli(*words).err
    Path("o/synthetic.csv").write_text("a\nx\n")
    assert cli("account", "report=o/privacy.json").status == 1


def swap(path):
    save_file({name: one + 1 for name, one in load_file(path).items()}, path)


@pytest.mark.parametrize("is_old", [False, True])
def test_swapped_weights_are_neither_attacked_nor_published_nor_vouched_for(cli, old, is_old):
    if not is_old:
        shutil.rmtree("sweep")
        cli(*OLD)
    (release,) = Path("sweep").glob("runs/*/release")
    assert "match their hashes" in cli("account", f"report={release / 'privacy.json'}").out
    swap(release / "model.safetensors")
    done = cli("account", f"report={release / 'privacy.json'}")
    assert (done.status, "model.safetensors is NOT the file" in done.out) == (1, True)
    assert "model.safetensors has changed" in cli(*OLD).err
    shutil.rmtree(release)
    (stored,) = Path("sweep").glob("store/*/files/privacy.json")
    swap(stored.with_name("model.safetensors"))
    done = cli(*OLD)
    assert (done.status, f"{stored.parent.resolve()}/model.safetensors has changed" in done.err) == (2, True)
    assert "has changed" in cli(*OLD, "defense=disk", "attack=one_run,rmia").out
    assert not list(Path("sweep").glob("runs/*/release"))


def test_a_report_alone_says_that_its_files_were_not_checked(cli):
    shutil.copy(next(STORED.glob("sweep/runs/*/release/privacy.json")), ".")
    done = cli("account", "report=privacy.json")
    assert (done.status, "NOT checked: model.safetensors" in done.out) == (0, True)


@pytest.mark.parametrize("damage", ["gone", "garbled", "other fields"])
def test_a_missing_or_damaged_store_is_named_and_nothing_is_trained_again(cli, old, damage):
    for outcome in Path("sweep").glob("store/*/outcome.json"):
        outcome.write_text("{" if damage == "garbled" else '{"format": 1}')
    if damage == "gone":
        shutil.rmtree("sweep/store")
    for attack in ("loss", "rmia"):
        done = cli(*OLD, "defense=disk", f"attack={attack}", "ledger=ledger.json")
        assert done.status > 0
        assert f"outcome.json is {'missing' if damage == 'gone' else 'damaged'}" in done.err + done.out
    assert charged("ledger.json") == old


def test_a_read_only_folder_is_named(cli, monkeypatch):
    def refuse(**_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert "out can't be written to: Read-only file system" in cli(*RUN).err


def test_a_download_with_another_checksum_is_not_kept(tmp_path, monkeypatch):
    (tmp_path / "source").write_bytes(b"abc")
    monkeypatch.setitem(files.CHECKSUMS, url := (tmp_path / "source").as_uri(), "0" * 32)
    with pytest.raises(UsageError, match="checksum"):
        files.download(url, tmp_path / "copy", False)
    assert not (tmp_path / "copy").exists()
    files.CHECKSUMS[url] = "900150983cd24fb0d6963f7d28e17f72"
    assert files.download(url, tmp_path / "copy", False).read_bytes() == b"abc"


def test_from_python_results_are_objects_and_a_frame_and_show_in_a_notebook(cli):
    keys = {"data": "breast_cancer", "epochs": 1, "model__hidden": [4, 4], "out": Path("a b, (c)")}
    sweep = privarena.run(defense=["none", "disk"], **keys)
    assert [result.name("defense") for result in sweep] == sweep.table.defense.tolist() == ["none", "disk"]
    assert (sweep.folder.name, sweep[1].config["model"]["hidden"], sweep[1].verdict) == (
        "a b, (c)",
        [4, 4],
        "within bound",
    )
    assert sweep.privacy_report(sweep[0]) is None
    for shown, words in ((sweep, "Defenses and attacks"), (sweep.privacy_report(sweep[1]), "by construction")):
        assert shown._repr_html_().startswith("<iframe sandbox srcdoc=")
        assert words in shown._repr_html_()
    assert privarena.run(defense="disk", multirun=True, **keys).results == sweep.results[1:]
    with pytest.raises(privarena.UsageError, match="Did you mean epsilon"):
        privarena.run(epsilo=1)
    for mistake in ({"epsilon": -1}, {"model": object()}):
        with pytest.raises(privarena.UsageError):
            privarena.run(**mistake)


def test_a_late_ledger_is_charged_for_a_tuning_and_says_when_it_is_past_its_budget(cli):
    words = ["run", "-m", *RUN[1:], "lr=0.01,0.02", "tuning_runs=2", "insecure_noise_seed=1"]
    assert cli(*words).status == 0
    assert "past its budget of 1" in cli(*words, "ledger=small.json", "budget=1").err
    assert cli(*words, "ledger=h.json").status == 0
    assert charged()[0] >= 2.99


@pytest.mark.parametrize("is_old", [False, True])
def test_only_what_the_report_lists_is_published_and_passes_the_gate(cli, old, is_old):
    if not is_old:
        shutil.rmtree("sweep")
        cli(*OLD)
    (release,), (stored,) = Path("sweep").glob("runs/*/release"), Path("sweep").glob("store/*/files/privacy.json")
    shutil.rmtree(release)
    stored.with_name(".notes.csv").write_text("private")
    assert cli(*OLD).status == 0
    assert sorted(os.listdir(release)) == ["model.safetensors", "privacy.html", "privacy.json"]
    (release / "people.csv").write_text("private")
    assert "NOTHING about: people.csv" in cli("account", f"report={release / 'privacy.json'}").out
    assert "people.csv was added" in cli("report", "sweep", "max_epsilon=9", "gate=any").err
    (release / "people.csv").rename(stored.with_name("people.csv"))
    assert "people.csv was added" in cli(*OLD, "defense=disk", "attack=rmia").out


def test_a_users_own_config_is_not_taken_for_a_changed_default(cli, old):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/unused.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        resolve = overrides.resolve
        patch.setattr(overrides, "resolve", lambda config: resolve(config) | {"seed": 5})
        assert "Already done" not in cli(*OLD[:2], "--config-dir", "mine", *OLD[2:]).err


@pytest.mark.parametrize("basis", ["construction", "testing"])
def test_a_run_with_chosen_settings_resumes_after_a_kill(cli, basis):
    words = [*RUN, "batch_size=50", "ledger=h.json", "budget=3", f"defense.basis={basis}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "_OVERHEAD", 0)
        interrupting(
            patch, *((PrivateOptimizer, "step") if basis == "testing" else (PrivateSteps, "__next__")), 6, kill
        )
        assert cli(*words).status == 130
    assert cli(*words).status == 0
    result = json.loads(Path("out/result.json").read_text())
    assert 2.9 < result["privacy"]["epsilon"] <= 3
    assert result["utility"]["accuracy"] > result["utility"]["majority_accuracy"]


def test_any_setting_that_the_engine_could_choose_turns_its_choices_off():
    def defense(words):
        return overrides.plan(words.split(), False).configs[0]["defense"]

    assert [defense(words)["optimizer"] for words in ("", "data=tox21", "defense=dp_sgd epochs=2")] == [None] * 3
    given = "lr=0.01 kappa=0.7 max_grad_norm=1 defense.bands=1 defense.optimizer.lr=1 +defense.optimizer.eps=1"
    assert not any(
        defense(word)["automatic"] for word in [*given.split(), "defense.optimizer._target_=torch.optim.SGD"]
    )
