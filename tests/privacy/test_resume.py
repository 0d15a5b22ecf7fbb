"""The ledger and DiSK's state come back with the optimizer, and ε never falls."""

import io
import itertools
import subprocess
import sys

import pytest
import torch
from opacus.schedulers import LambdaNoise
from support.loops import Loop, mlp
from support.processes import environment

from privacy import BudgetExceededError, DiSK, LedgerFile, PrivacyError


def start(loaded=None, **options):
    torch.manual_seed(0)
    case = mlp()
    optimizer = torch.optim.Adam(case.model.parameters(), 0.05)
    if loaded:
        case.model.load_state_dict(loaded[0])
        optimizer.load_state_dict(loaded[1])
    return Loop.of(
        case, optimizer=optimizer, denoiser=DiSK(0.4), noise_multiplier=2.0, insecure_noise_seed=5, **options
    )


def saved(loop):
    torch.save([loop.model.state_dict(), loop.optimizer.state_dict()], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("way", ["checkpoint", "state_dict", "before make_private"])
def test_a_resumed_run_equals_an_unbroken_one(way, tmp_path):
    whole, first = start(), start()
    whole.epochs(6)
    first.epochs(3)
    second = start(saved(first) if way == "before make_private" else None)
    if way == "checkpoint":
        parts = {"path": tmp_path / "run.pt"}
        first.engine.save_checkpoint(
            module=first.model, optimizer=first.optimizer, checkpoint_dict={"epoch": 3}, **parts
        )
        assert second.engine.load_checkpoint(module=second.model, optimizer=second.optimizer, **parts)["epoch"] == 3
    elif way == "state_dict":
        second.model.load_state_dict(saved(first)[0])
        second.optimizer.load_state_dict(saved(first)[1])
    second.epochs(3)
    torch.testing.assert_close(second.weights, whole.weights)
    assert second.engine.get_epsilon(1e-5) == whole.engine.get_epsilon(1e-5)


def test_an_older_checkpoint_never_lowers_epsilon_nor_counts_twice():
    loop = start()
    loop.epochs(2)
    older = saved(loop)
    loop.epochs(2)
    spent = loop.engine.get_epsilon(1e-5)
    loop.optimizer.load_state_dict(older[1])
    assert loop.engine.get_epsilon(1e-5) == spent


def test_a_resumed_plan_keeps_its_budget():
    def planned():
        return Loop.of(mlp(), batch_size=4, target_epsilon=2, target_delta=1e-5, epochs=2)

    first, second = planned(), planned()
    first.epochs(1)
    second.optimizer.load_state_dict(saved(first)[1])
    second.epochs(1)
    assert 1.96 <= second.engine.get_epsilon(1e-5) <= 2
    with pytest.raises(BudgetExceededError):
        second.step()


def test_opacus_schedulers_resume_and_keep_their_function(tmp_path):
    def scheduled():
        loop = start()
        noise = LambdaNoise(loop.optimizer, noise_lambda=lambda epoch: 1 + epoch)
        return loop, {"path": tmp_path / "run.pt", "module": loop.model, "noise_scheduler": noise}

    (first, saving), (second, loading) = scheduled(), scheduled()
    saving["noise_scheduler"].step()
    first.engine.save_checkpoint(**saving)
    second.engine.load_checkpoint(**loading)
    loading["noise_scheduler"].step()
    assert second.optimizer.noise_multiplier == 2.0 * 3


def test_a_state_without_a_ledger_warns():
    with pytest.warns(UserWarning, match="no privacy ledger"):
        start().optimizer.load_state_dict(torch.optim.Adam(mlp().model.parameters()).state_dict())


class Stranger:
    pass


@pytest.mark.parametrize(
    ("contents", "cause"),
    [({"privarena_format": 99}, "format 99"), ({"weight": 1}, "save_checkpoint"), (Stranger(), "more than tensors")],
)
def test_other_files_are_refused(contents, cause, tmp_path):
    loop = start()
    torch.save(contents, tmp_path / "run.pt")
    with pytest.raises(PrivacyError, match=cause):
        loop.engine.load_checkpoint(path=tmp_path / "run.pt", module=loop.model)


def test_a_failed_save_keeps_the_old_file_and_a_cut_off_file_is_refused(tmp_path):
    loop, path = start(), tmp_path / "run.pt"
    loop.engine.save_checkpoint(path=path, module=loop.model)
    whole = path.read_bytes()
    with pytest.raises(PrivacyError, match="Stranger"):
        loop.engine.save_checkpoint(path=path, module=loop.model, checkpoint_dict={"extra": Stranger()})
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [whole]
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(PrivacyError, match="damaged"):
        loop.engine.load_checkpoint(path=path, module=loop.model)


def test_a_run_that_is_killed_at_random_counts_every_step_and_repeats_no_noise(tmp_path):
    command = [sys.executable, "-m", "support.killed", str(tmp_path)]
    done = subprocess.run(
        command, env=environment(OMP_NUM_THREADS="1"), check=True, timeout=300, stdout=subprocess.PIPE
    )
    for name, kills in zip(("fresh", "seeded"), map(int, done.stdout.split()), strict=True):
        released = (tmp_path / name / "released.txt").read_text().split()
        report = LedgerFile(tmp_path / name / "ledger.json").report(1e-5)
        charged = sum(one["steps"] for entry in report.to_dict()["ledger"]["entries"] for one in entry["segments"])
        assert kills >= 3
        assert 100 - kills <= len(set(released)) == len(released) <= charged == 100
        assert 1.96 <= report.epsilon <= 2


@pytest.mark.parametrize(("poisson", "left"), [(True, 5), (False, 3)])
def test_remaining_gives_what_the_plan_still_has_room_for(poisson, left):
    def planned():
        plan = {"target_epsilon": 2, "target_delta": 1e-5, "epochs": 3}
        return Loop.of(mlp(), batch_size=4, poisson_sampling=poisson, **plan)

    first, second = planned(), planned()
    for batch in itertools.islice(first.loader.remaining(), 4):
        first.step(batch)
    second.optimizer.load_state_dict(saved(first)[1])
    assert len([second.step(batch) for batch in second.loader.remaining()]) == left  # a broken shuffle is spent
    assert 1.96 <= second.engine.get_epsilon(1e-5) <= 2
    with pytest.raises(PrivacyError, match="make_private_with_epsilon"):
        start().loader.remaining()
