"""One ledger across runs and processes."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support.loops import Loop, mlp

from privacy import BudgetExceededError, LedgerFile, PrivacyEngine, PrivacyError
from privacy.accounting import accountant
from privacy.accounting.events import Event


@pytest.fixture
def path(tmp_path):
    return tmp_path / "people.json"


def loop_on(ledger, **options):
    return Loop.of(mlp(40), batch_size=8, engine=PrivacyEngine(ledger=ledger), **options)


def planned(ledger, epsilon=2):
    return loop_on(ledger, target_epsilon=epsilon, target_delta=1e-5, epochs=2)


def cost(*events):
    return accountant.epsilon(events, 1e-5).epsilon


def python(code, *arguments):
    code = f"import sys; sys.path[:0] = {[str(Path(__file__).parents[depth]) for depth in (1, 2)]}\n{code}"
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], stdout=subprocess.PIPE, text=True)


def test_training_teachers_and_counts_compose(path):
    first = loop_on(path, noise_multiplier=2.0)
    first.epochs(1)
    LedgerFile(path).charge("teacher <votes>", noise_multiplier=30, times=100)
    counts = LedgerFile(path).noisy_counts("ages", np.full((100, 50), 7), noise=10)
    assert (counts.mean(), counts.std()) == pytest.approx((7, 10), abs=0.8)
    second = loop_on(path, noise_multiplier=3.0)
    second.epochs(2)
    total = cost(Event(0.2, 2, 5), Event(1, 30, 100), Event(1, 10, 1), Event(0.2, 3, 10))
    assert LedgerFile(path).get_epsilon(1e-5) == first.engine.get_epsilon(1e-5) == total
    assert second.engine.report(1e-5, alone=True).epsilon == pytest.approx(cost(Event(0.2, 3, 10)), abs=1e-3)
    LedgerFile(path).report(1e-5).save(page := path.with_suffix(".html"))
    with pytest.raises(PrivacyError, match="is a ledger"):
        LedgerFile(path).report(1e-5).save(path)
    assert "teacher &lt;votes&gt;" in page.read_text()


def test_processes_that_write_at_once_lose_nothing_and_keep_the_budget(path):
    LedgerFile(path, budget=cost(Event(1, 10, 70)) + 0.01)
    code = """
from privacy import BudgetExceededError, LedgerFile
ledger, made = LedgerFile(sys.argv[1]), 0
print(flush=True)
for _ in range(30):
    try:
        ledger.charge("count", noise_multiplier=10)
        made += 1
    except BudgetExceededError:
        pass
print(made)"""
    writers = [python(code, path) for _ in range(3)]
    assert sum(int(writer.communicate()[0]) for writer in writers) == 70
    assert LedgerFile(path).get_epsilon(1e-5) == cost(Event(1, 10, 70))


def test_a_killed_runs_steps_stay_charged_and_it_can_resume(path, tmp_path):
    code = """
import time
from support.loops import Loop, mlp
from privacy import PrivacyEngine
engine = PrivacyEngine(ledger=sys.argv[1])
loop = Loop.of(mlp(40), batch_size=8, engine=engine, target_epsilon=2, target_delta=1e-5, epochs=2)
loop.epochs(1)
engine.save_checkpoint(path=sys.argv[2], module=loop.model, optimizer=loop.optimizer)
loop.step(), loop.step()
print(flush=True)
time.sleep(60)"""
    LedgerFile(path, budget=2)
    with python(code, path, tmp_path / "run.pt") as run:
        run.stdout.readline()
        with pytest.raises(BudgetExceededError, match="in progress"):
            LedgerFile(path).charge("count", noise_multiplier=30)
        run.kill()
    resumed = planned(path)
    sigma = resumed.optimizer.noise_multiplier
    assert LedgerFile(path).get_epsilon(1e-5) == cost(Event(0.2, sigma, 7))
    resumed.engine.load_checkpoint(path=tmp_path / "run.pt", module=resumed.model, optimizer=resumed.optimizer)
    with pytest.raises(BudgetExceededError):
        resumed.epochs(1)
    assert LedgerFile(path).get_epsilon(1e-5) == cost(Event(0.2, sigma, 10)) <= 2


def test_a_run_that_would_pass_the_budget_is_refused_before_its_first_step(path):
    ledger = LedgerFile(path, budget=2.5)
    first, second = planned(ledger), planned(ledger)
    first.step()
    weights = second.weights
    with pytest.raises(BudgetExceededError, match="This run was refused"):
        second.step()
    assert second.weights.equal(weights)
    for _ in range(9):
        first.step()
    with pytest.raises(BudgetExceededError, match=r"budget of .*people\.json is ε = 2\.5"):
        planned(path)
    planned(path, 1).epochs(2)
    assert 2 < ledger.get_epsilon(1e-5) <= 2.5
    assert json.loads(path.read_text())["reserved"] == {}


@pytest.mark.parametrize("poisson", [True, False])
def test_a_run_with_no_plan_stops_at_the_budget(path, poisson):
    loop = loop_on(LedgerFile(path, budget=2), noise_multiplier=5.0 if poisson else 8.0, poisson_sampling=poisson)
    with pytest.raises(BudgetExceededError, match="This step"):
        loop.epochs(100)
    assert 1.9 < LedgerFile(path).get_epsilon(1e-5) <= 2


def test_an_abandoned_plan_gives_back_what_it_did_not_spend(path):
    planned(LedgerFile(path, budget=2)).step()
    LedgerFile(path).charge("count", noise_multiplier=4)
    assert LedgerFile(path).get_epsilon(1e-5) > cost(Event(1, 4, 1))


def test_a_budget_cannot_be_changed_nor_neighbours_mixed(path):
    LedgerFile(path, budget=2).charge("votes", noise_multiplier=10, neighbours="replace_one")
    with pytest.raises(PrivacyError, match="can't change"):
        LedgerFile(path, budget=3)
    with pytest.raises(PrivacyError, match="don't compose"):
        loop_on(path, noise_multiplier=1.0)
    assert LedgerFile(path).report(1e-5, neighbours="replace_one").epsilon == LedgerFile(path).report(1e-5).epsilon


def test_a_coupled_loss_voids_the_whole_ledger(path):
    loop = loop_on(path, noise_multiplier=1.0)
    loop.case.loss = lambda model, batch: model(batch[0]).square().sum()
    loop.step()
    assert loop.engine.validate(loop.model, loop.loader, loop.case.loss)
    assert LedgerFile(path).get_epsilon(1e-5) == np.inf


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2"),
        (lambda text: text.replace('"budget"', '"budgie"'), "budget is damaged"),
        (lambda text: text.replace('"sample_rate"', '"rate"'), "lacks 'sample_rate'"),
        (lambda text: text.replace("10.0", "-10.0"), "noise_multiplier"),
        (lambda text: "[" * 100_000, "damaged"),
    ],
)
def test_a_damaged_or_newer_ledger_is_refused_by_name_and_left_untouched(path, damage, cause):
    opened = LedgerFile(path, budget=5)
    opened.charge("count", noise_multiplier=10)
    path.write_text(damaged := damage(path.read_text()))
    for use in (lambda: PrivacyEngine(ledger=path), lambda: opened.charge("count", noise_multiplier=10)):
        with pytest.raises(PrivacyError, match=rf"people\.json.*{cause}"):
            use()
    assert path.read_text() == damaged


def test_no_step_is_released_once_the_ledger_is_gone(path):
    loop = loop_on(path, noise_multiplier=1.0)
    loop.step()
    path.unlink()
    weights = loop.weights
    with pytest.raises(PrivacyError, match="is gone"):
        loop.step()
    assert loop.weights.equal(weights)


def test_a_forked_optimizer_cannot_overwrite_its_twins_steps(path):
    loop = loop_on(path, noise_multiplier=1.0)
    loop.step()
    path.write_text(ahead := path.read_text().replace('"steps": 1', '"steps": 20'))
    with pytest.raises(PrivacyError, match="Another process"):
        loop.step()
    assert path.read_text() == ahead


def test_falling_noise_within_a_shuffled_epoch_cannot_take_room_that_another_has_used(path):
    loop = loop_on(ledger := LedgerFile(path, budget=3), noise_multiplier=8.0, poisson_sampling=False)

    def interleave():
        for step, batch in enumerate(loop.loader):
            loop.step(batch)
            loop.optimizer.noise_multiplier *= 0.99 if step == 0 else 0.91
            with suppress(BudgetExceededError):
                while step == 1:
                    spent = ledger.get_epsilon(1e-5)  # ever smaller charges, until the budget is all but full
                    noise = 3 if spent < 2 else 8 if spent < 2.9 else 30
                    ledger.charge("count", noise_multiplier=noise, neighbours="zero_out")

    with suppress(BudgetExceededError):
        interleave()
    assert 2 < ledger.get_epsilon(1e-5) <= 3
