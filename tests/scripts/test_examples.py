"""Each example learns, and spends what it planned."""

import contextlib
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "scripts" / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path)])

    def run(path):
        torch.manual_seed(0)
        with contextlib.chdir(tmp_path):
            names = runpy.run_path(str(EXAMPLES / path))
        words = capsys.readouterr().out.splitlines()[-1].split()
        return float(words[1]), float(words[-1]), names

    return run


@pytest.mark.parametrize("name", ["plain_loop", "with_trainer", "with_pyg"])
def test_an_example_learns_within_its_budget(run, name):
    accuracy, epsilon, _ = run(f"{name}.py")
    assert accuracy > 0.65
    assert 2.94 <= epsilon <= 3


def test_lightning_takes_every_step_of_split_batches(run):
    accuracy, epsilon, names = run("with_lightning.py")
    assert [steps for *_, steps in names["classifier"].engine.accountant.history] == [60]
    assert accuracy > 0.6
    assert 2.94 <= epsilon <= 3


def test_an_opacus_script_spends_the_same_under_either_import(run, tmp_path):
    ours = "from privacy import BatchMemoryManager, PrivacyEngine"
    theirs = "from opacus import PrivacyEngine; from opacus.utils.batch_memory_manager import BatchMemoryManager"
    (tmp_path / "before.py").write_text((EXAMPLES / "from_opacus.py").read_text().replace(ours, theirs))
    (accuracy, epsilon, names), (_, peer, others) = run("from_opacus.py"), run(tmp_path / "before.py")
    assert names["engine"].accountant.history == others["engine"].accountant.history
    assert epsilon == pytest.approx(peer, abs=0.02)
    assert accuracy > 0.65
