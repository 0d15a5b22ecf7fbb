"""Files that version 0.1.0 wrote, for six secure DiSK steps on a random MLP, still open whole."""

import shutil
from pathlib import Path

import pytest
import torch
from support.loops import Loop, mlp

from privacy import DiSK, LedgerFile
from privarena.cli import main

STORED = Path(__file__).parent / "stored"


def test_a_checkpoint_and_a_ledger_resume_and_a_report_is_recomputed(tmp_path):
    case = mlp()
    loop = Loop.of(case, optimizer=torch.optim.Adam(case.model.parameters()), noise_multiplier=2.0, denoiser=DiSK())
    loop.engine.load_checkpoint(path=STORED / "run.pt", module=loop.model, optimizer=loop.optimizer)
    assert loop.engine.accountant.history == [(2.0, pytest.approx(1 / 3), 6)]
    assert LedgerFile(shutil.copy(STORED / "ledger.json", tmp_path)).get_epsilon(1e-5) == loop.engine.get_epsilon(1e-5)
    loop.step()
    assert {int(state["step"]) for state in loop.optimizer.state.values()} == {7}
    assert main(["account", f"report={STORED / 'privacy.json'}"]) == 0
