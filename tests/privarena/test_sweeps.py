"""Sweeps that are killed, spread over workers, or led by a sweeper. Each runs as a command of its own."""

import os
import socketserver
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from hydra import compose, initialize_config_module
from support.forks import forking

from privarena.runner import overrides

SWEEP = ["run", "-m", "defense=none,disk", "attack=loss,rmia", "epochs=2", "insecure_noise_seed=987654321"]


@pytest.fixture(scope="module")
def start():
    with forking() as start:
        yield partial(start, RAY_worker_niceness="0")


def finish(process, status=0):
    found, output = process.wait()
    assert found == status, output
    return output


def table(folder):
    return pd.read_csv(Path(folder, "out", "results.csv")).drop(columns="seconds")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """From a new interpreter, where the others are forked."""
    folder, command = tmp_path_factory.mktemp("alone"), [sys.executable, "-m", "privarena", *SWEEP, "out=out"]
    subprocess.run(command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, timeout=300)
    return table(folder)


@pytest.fixture
def proxy():
    """Takes every web request that would leave the machine, and answers none."""
    seen = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            seen.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        variables = dict.fromkeys(["http_proxy", "https_proxy"], f"http://127.0.0.1:{server.server_address[1]}")
        variables["no_proxy"] = "127.0.0.1,localhost"
        yield variables | {name.upper(): value for name, value in variables.items()}, seen
        server.shutdown()


@pytest.mark.xdist_group("sweeps")
@pytest.mark.parametrize(
    ("launcher", "attacks"), [("joblib", "loss,rmia"), ("ray", "rmia"), ("submitit_local", "rmia")]
)
def test_every_launcher_gives_the_same_table(start, tmp_path, expected, proxy, launcher, attacks):
    """The last two start a process for each job, which is slow, so they get fewer."""
    words = [word.replace("loss,rmia", attacks) for word in SWEEP]
    finish(start(tmp_path, *words, f"hydra/launcher={launcher}", "out=out", **proxy[0]))
    wanted = expected[expected.attack.isin(attacks.split(","))].reset_index(drop=True)
    pd.testing.assert_frame_equal(table(tmp_path), wanted, atol=1e-3, check_like=True)
    assert not proxy[1]
    assert not any(b"987654321" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.xdist_group("sweeps")
def test_a_killed_sweep_does_only_what_is_missing(start, tmp_path, expected):
    process = start(tmp_path, *SWEEP, "out=out")
    while len(done := list(tmp_path.glob("out/runs/*/result.json"))) < 2 and process.is_running():
        time.sleep(0.005)
    process.kill()
    assert not (tmp_path / "out" / "report.html").exists()
    times = [path.stat().st_mtime_ns for path in done]
    assert finish(start(tmp_path, *SWEEP, "out=out")).count("Already done") >= 2
    assert [path.stat().st_mtime_ns for path in done] == times
    pd.testing.assert_frame_equal(table(tmp_path), expected)


@pytest.mark.xdist_group("sweeps")
def test_workers_divide_the_threads_and_a_crash_loses_nothing(start, tmp_path):
    (tmp_path / "probe.py").write_text(
        "import os, torch\n"
        "class Probe:\n"
        "    reads = 'model'\n"
        "    def check(self, task): pass\n"
        "    def run(self, model, task):\n"
        "        if os.path.exists('crash'): os._exit(1)\n"
        "        return {'threads': torch.get_num_threads()}\n"
    )
    words = ["run", "-m", "defense=none", "epochs=1", "seed=0,1", "attack._target_=probe.Probe", "out=out"]
    words += ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "baseline=false"]
    (tmp_path / "crash").touch()
    assert "the same command does the rest" in finish(start(tmp_path, *words), status=1)
    (tmp_path / "crash").unlink()
    finish(start(tmp_path, *words, OMP_NUM_THREADS="64"))
    assert table(tmp_path).threads.between(1, max(1, os.cpu_count() // 2)).all()


def test_optuna_tunes_on_validation_accuracy_and_resumes(cli):
    words = ["run", "hydra/sweeper=optuna", "lr=tag(log,interval(1e-5,0.1))", "hydra.sweeper.n_trials=4", "out=out"]
    done = cli(*words, "defense=none", "epochs=2")
    found = table(".")
    assert (done.status, len(found)) == (0, 4)
    assert f"on validation: {found.command[found.validation_accuracy.idxmax()]}" in done.out
    assert cli(*words, "defense=none", "epochs=2").err.count("Already done") == 4
    assert "needs data.held_out" in cli(*words, "data.held_out=0").err


def test_every_failure_and_every_pair_that_makes_no_sense_is_in_the_results(cli):
    assert cli("run", "-m", "defense=none", "lr=1e30,0.01,1e31", "attack=loss,grain", "epochs=2", "out=out").status == 1
    found = table(".")
    assert found.status.value_counts().to_dict() == {"not_applicable": 3, "failed": 2, "ok": 1}
    assert found.reason.str.contains("diverged|recovers graphs").sum() == 5


def test_a_plan_gives_each_job_the_config_that_hydra_would():
    plan = overrides.plan(
        ["data=digits,nci", "defense=none,prune", "defense.share=0.5", "epochs=2,3", "lr=${kappa}", "out=o"], True
    )
    with initialize_config_module("privarena.conf", version_base="1.3"):
        assert plan.configs == [overrides.resolve(compose("config", words)) for words in plan.jobs]
    assert [config["defense"].get("share") for config in plan.configs] == [None, None, 0.5, 0.5] * 2


def test_the_showcase_holds_every_attack_but_the_audits_and_those_on_links(cli):
    shown, attacks = cli("run", "--cfg", "experiment=showcase").out, Path(__file__).parents[2] / "conf" / "attack"
    absent = {path.stem for path in attacks.glob("*.yaml") if f"  name: {path.stem}\n" not in shown}
    absent -= {"canary_edges", "link_stealing", "linkteller"}  # which need a task of nodes
    assert absent == {"column", "density", "lm_membership", "quantile"}  # those of `privarena audit`
