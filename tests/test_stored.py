"""What earlier versions stored, for six DiSK steps on a random MLP, still opens whole. Their imports work too."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from support.loops import Loop, mlp

from privacy import DiSK, LedgerFile, _moved
from privarena.cli import main

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_a_checkpoint_and_a_ledger_resume_and_a_report_is_recomputed(tmp_path, version):
    case, stored = mlp(), STORED / version
    loop = Loop.of(case, optimizer=torch.optim.Adam(case.model.parameters()), noise_multiplier=2.0, denoiser=DiSK())
    loop.engine.load_checkpoint(path=stored / "run.pt", module=loop.model, optimizer=loop.optimizer)
    assert loop.engine.accountant.history == [(2.0, pytest.approx(1 / 3), 6)]
    assert LedgerFile(shutil.copy(stored / "ledger.json", tmp_path)).get_epsilon(1e-5) == loop.engine.get_epsilon(1e-5)
    loop.step()
    assert {int(state["step"]) for state in loop.optimizer.state.values()} == {7}
    assert main(["account", f"report={stored / 'privacy.json'}"]) == 0
    assert loop.engine.report(1e-5).basis == "testing"


def test_every_old_import_warns_and_gives_what_took_its_place():
    with pytest.warns(DeprecationWarning, match="now privacy.integrations.trainer.PrivateTrainer"):
        from privacy.trainer import PrivateTrainer
    assert PrivateTrainer is import_module("privacy.integrations.trainer").PrivateTrainer
    for old, new in _moved.NAMES.items():
        (module, _, name), (home, _, new_name) = old.rpartition("."), new.rpartition(".")
        with pytest.warns(DeprecationWarning, match=new):
            assert getattr(import_module(f"privacy.{module}"), name) is getattr(
                import_module(f"privacy.{home}"), new_name
            )
    for old, homes in _moved.MODULES.items():
        module = import_module(f"privacy.{old}")
        assert bool(module.__all__) == bool(homes)
        assert not hasattr(module, "no_such_name")


def test_every_old_module_of_the_runner_and_of_grain_has_a_successor():
    for package in ("privarena", "attacks.graph"):
        for old, homes in import_module(f"{package}._moved").MODULES.items():
            assert bool(import_module(f"{package}.{old}").__all__) == bool(homes)
    with pytest.warns(DeprecationWarning, match="is now privarena"):
        from privarena.parts import Objective, Sharing, Task
    assert [one.__name__ for one in (Objective, Sharing, Task)] == ["Objective", "SharedGradient", "ModelTask"]


def test_a_plan_of_version_0_1_has_no_kind_of_noise_and_opens(tmp_path):
    assert main(["account", "sample_rate=0.01", "steps=100", "noise_multiplier=1", f"out={tmp_path}"]) == 0
    stored = json.loads((tmp_path / "privacy.json").read_text())
    del stored["ledger"]["entries"][0]["noise"]
    (tmp_path / "privacy.json").write_text(json.dumps(stored))
    assert main(["account", f"report={tmp_path / 'privacy.json'}"]) == 0
