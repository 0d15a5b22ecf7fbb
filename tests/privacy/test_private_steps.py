"""`private_steps` against the per-example loop, and against an unchanged loop with the same seed."""

import copy
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from opacus.schedulers import ExponentialGradClip, ExponentialNoise
from scipy import stats
from support.loops import Case, Loop, Steps, clipped_sum, flat, gradients_alone, labelled, mlp
from support.zoo import FAST, PER_RECORD, SLOW, Net, net, stack
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset, TensorDataset

from privacy import BudgetExceededError, DiSK, LedgerFile, PrivacyEngine, PrivacyError, Report
from privacy.core import vectorized

ALL = FAST | SLOW | PER_RECORD
PLAN = {"target_epsilon": 3, "target_delta": 1e-5, "epochs": 2, "batch_size": 3}


def assert_exact(case, tolerance=1e-7, clipping="flat", **options):
    gradients = gradients_alone(case)
    bound = float(torch.stack([flat(parts).norm() for parts in gradients]).median())  # about half are clipped
    expected = clipped_sum(gradients, bound, clipping)
    assert expected.norm() > 0
    found = Steps.of(case, max_grad_norm=bound, clipping=clipping, **options).step()
    assert (found - expected).norm() <= tolerance * expected.norm()


def counted(case):
    calls, loss = [], case.loss
    case.loss = lambda model, batch: (calls.append(1), loss(model, batch))[1]
    return calls


@pytest.mark.parametrize("name", ALL)
def test_exact(name):
    assert_exact(ALL[name](), 1e-5 if name.startswith(("gpt2", "llama")) else 1e-7)


@given(st.sampled_from(["mlp", "conv2d, wide", "tied weights", "gat", "lstm", "ragged", "branch on the data"]),
       st.sampled_from(["flat", "per_layer", "automatic"]), st.integers(1, 9))  # fmt: skip
def test_exact_with_any_clipping_and_limit_on_memory(name, clipping, most):
    assert_exact(ALL[name](), clipping=clipping, max_physical_batch_size=most)


@pytest.mark.parametrize("name", ["mlp", "conv2d", "class token", "tied weights", "einsum", "gpt2", "bert", "llama"])
def test_records_are_computed_together_where_vmap_can(name):
    case = ALL[name]()
    case.records, calls = case.records * 8, counted(case)
    steps = Steps.of(case)
    steps.take(2)
    calls.clear()
    steps.step()
    assert len(calls) <= 5  # a mask that is all ones takes another branch


def test_gradients_that_must_be_formed_are_formed_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(vectorized, "_MOST_FORMED", 3 * 36)
    assert_exact(case := SLOW["einsum"]())
    calls = counted(case)
    steps = Steps.of(case)
    steps.take(2)
    calls.clear()
    steps.step()
    assert len(calls) == 1 + 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"denoiser": DiSK(0.5)},
        {"denoiser": DiSK(0.6, 0.3)},
        {"bands": 3},
        {"poisson_sampling": False},
        {"user_ids": [record % 9 for record in range(24)]},
        {"clipping": "per_layer", "max_grad_norm": [0.1, 0.2, 0.3, 0.4]},
    ],
    ids=lambda options: ",".join(options),
)
@pytest.mark.parametrize("name", ["mlp", "lstm"])
def test_the_same_run_as_an_unchanged_loop_with_the_same_seed(name, options):
    case = ALL[name]()
    case.records = labelled(torch.randn(24, *case.records[0][0].shape))
    if name == "lstm" and "clipping" in options:
        options = {"clipping": "per_layer"}
    settings = {"noise_multiplier": 1.0, "insecure_noise_seed": 5, "batch_size": 4} | options
    loop, steps = Loop.of(copy.deepcopy(case), **settings), Steps.of(case, epochs=2, **settings)
    for batch in (batch for _ in range(2) for batch in loop.loader):
        loop.optimizer.step(lambda: loop.case.loss(loop.model, batch).backward())  # noqa: B023
    assert len(list(steps.steps)) == 2 * len(loop.loader)
    torch.testing.assert_close(steps.weights, loop.weights)
    assert steps.engine.get_epsilon(1e-5) == loop.engine.get_epsilon(1e-5)


@pytest.mark.parametrize("secure", [False, True])
def test_the_noise_is_added_once_and_to_an_empty_batch_too(secure):
    case = Case(nn.Linear(200, 100), list(TensorDataset(torch.zeros(40, 200))), lambda m, b: 0 * m(b[0]).sum())
    options = {"noise_multiplier": 1.5, "max_grad_norm": 2.0, "batch_size": 1, "max_physical_batch_size": 1}
    steps = Steps.of(case, engine=PrivacyEngine(secure_mode=secure), diagnostics=False, **options)
    noises = torch.stack(steps.take(12))
    assert stats.kstest(noises.flatten() / 3, "norm").pvalue > 1e-7
    assert noises.std(1).sub(3).abs().max() < 0.1
    assert (noises.corrcoef() - torch.eye(12)).abs().max() < 0.05


def test_the_loss_sees_one_record_or_one_user_and_the_loop_sees_none():
    case, sizes = mlp(), set()
    collated, collate, loss = [], case.collate, case.loss
    case.collate = lambda records: (collated.append(len(records)), collate(records))[1]
    case.loss = lambda model, batch: (sizes.add(len(batch[0])), loss(model, batch))[1]
    step = next(Steps.of(case).steps)
    assert sizes == set(collated) == {1}
    assert vars(step) == {"number": 1, "epoch": 1, "ends_epoch": True, "diagnostics": None, "means": {}}
    sizes.clear()
    Steps.of(case, user_ids=[0] * 5 + [1] * 4 + [2] * 3, batch_size=3).step()
    assert sizes == {3, 4, 5}


@pytest.mark.parametrize("kind", [Loop, Steps])
def test_a_permuted_tensor_data_set_gives_contiguous_batches_as_torch_does(kind):
    data = TensorDataset(torch.randn(6, 2, 3).double().transpose(1, 2), torch.randint(3, (6,)))
    case = Case(Net(lambda m, x: m.a(x.view(len(x), -1)), a=nn.Linear(6, 3)).double(), data)
    expected = clipped_sum(gradients_alone(case), 1.0)
    torch.testing.assert_close(kind.of(case).step(), expected)


def test_a_tensor_data_set_a_subset_and_workers_give_the_same_sum():
    case = mlp()
    tensors = TensorDataset(*map(torch.stack, zip(*case.records, strict=True)))
    case.records = case.records[9:2:-1]
    expected = clipped_sum(gradients_alone(case), 1.0)
    for records, workers in ((Subset(tensors, range(9, 2, -1)), 0), (case.records, 1)):
        steps = Steps.of(case, loader=DataLoader(records, 7, num_workers=workers), lr=0, max_physical_batch_size=3)
        for found in steps.take(2):
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["mlp", "lstm"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("inside", [False, True])
def test_autocast_in_the_loss_or_around_the_loop(name, dtype, inside):
    case = ALL[name]()
    case.model.float()
    case.records = [(x.float(), y) for x, y in case.records]
    if name == "lstm":  # which has no 16-bit kernel on every processor
        case.model.function = lambda m, x: m.head(x[:, int(x[0, 0, 0] > 0)])
    plain, small = case.loss, 1e-6 if dtype == torch.float16 else 1.0  # gradients that would underflow
    case.loss = lambda model, batch: small * plain(model, batch).float()
    expected = clipped_sum(gradients_alone(case), small)
    case.loss = torch.autocast("cpu", dtype)(case.loss) if inside else case.loss
    with torch.autocast("cpu", dtype, enabled=not inside):
        found = Steps.of(case, max_grad_norm=small).step()
    assert 1e-5 < (found - expected).norm() / expected.norm() < 0.03


def test_dropout_is_secret_differs_between_records_and_is_the_same_at_both_points():
    def gradient(**options):
        torch.manual_seed(0)
        model = Net(lambda m, x: (F.dropout(x, 0.5) * m.w).sum(), w=torch.zeros(400))
        case = Case(model, [(torch.ones(400),)] * 2, lambda model, batch: model(batch[0]))
        before, found = torch.get_rng_state(), Steps.of(case, max_grad_norm=1e3, **options).take(2)
        assert torch.get_rng_state().equal(before)
        return found

    assert set(gradient()[0].tolist()) == {0, 2, 4}
    assert not gradient()[0].equal(gradient()[0])
    first, second = gradient(denoiser=DiSK(0.5, 0.25))
    assert set((2 * second - first).round(decimals=3).tolist()) == {0, 2, 4}


def test_the_report_gives_the_basis():
    steps = Steps.of(mlp(), **PLAN)
    assert [(step.number, step.epoch, step.ends_epoch) for step in steps.steps][3:5] == [(4, 1, True), (5, 2, False)]
    report = steps.engine.report(1e-5)
    assert (report.basis, 2.94 <= report.epsilon <= 3) == ("construction", True)
    assert "holds by construction" in " ".join(report.to_dict()["summary"])
    assert [one.status for one in report.assumptions if "keep nothing" in one.claim] == ["unchecked"]
    assert Report.recomputed(report.to_dict()).basis == "construction"
    Loop.of(steps.case, engine=steps.engine, noise_multiplier=5.0).step()
    report = steps.engine.report(1e-5)
    text = " ".join(str(report).split())
    assert (report.basis, "by construction" in text, "rests on testing" in text) == ("testing", False, True)
    assert "tested, no fault found" in text


def saved(steps, **parts):
    steps.engine.save_checkpoint(path=(file := io.BytesIO()), module=steps.model, optimizer=steps.optimizer, **parts)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize("earlier", [0, 2])
def test_a_resumed_run_ends_where_the_whole_one_does(loads_first, earlier):
    def start(engine, case, optimizer=None):
        return Steps.of(case, engine=engine, optimizer=optimizer, denoiser=DiSK(0.5), **PLAN)

    engine, case = PrivacyEngine(), mlp()
    Steps.of(case, engine=engine, noise_multiplier=9.0, batch_size=3).take(earlier)
    whole = start(engine, case)
    whole.take(3)
    file, disk = saved(whole), whole.optimizer.state_dict()["param_groups"][0]["privacy"]["disk"]
    whole.take(5)
    engine, case = PrivacyEngine(), mlp()
    optimizer = torch.optim.SGD(case.model.parameters(), 0.1)
    resumed = None if loads_first else start(engine, case, optimizer)
    engine.load_checkpoint(path=file, module=case.model, optimizer=optimizer)
    resumed = resumed or start(engine, case, optimizer)
    torch.testing.assert_close(optimizer.state_dict()["param_groups"][0]["privacy"]["disk"], disk)
    assert [step.number for step in resumed.steps] == [4, 5, 6, 7, 8]
    assert engine.get_epsilon(1e-5) == pytest.approx(whole.engine.get_epsilon(1e-5))
    assert engine.report(1e-5).basis == "construction"


def test_steps_that_a_killed_run_took_after_its_checkpoint_still_count(tmp_path):
    killed = Steps.of(mlp(), engine=PrivacyEngine(ledger=tmp_path / "l.json"), **PLAN)
    killed.take(2)
    file = saved(killed)
    killed.take(3)
    resumed = Steps.of(mlp(), engine=PrivacyEngine(ledger=tmp_path / "l.json"), **PLAN)
    resumed.engine.load_checkpoint(path=file, module=resumed.model, optimizer=resumed.optimizer)
    assert [step.number for step in resumed.steps] == [6, 7, 8]
    assert 2.94 <= LedgerFile(tmp_path / "l.json").report(1e-5).epsilon <= 3


@pytest.mark.parametrize("kind", [Loop, Steps])
def test_schedules_apply_are_charged_and_survive_a_resume(kind):
    def start(noise):
        run = kind.of(mlp(), noise_multiplier=noise)
        noises, bounds = ExponentialNoise(run.optimizer, gamma=1.5), ExponentialGradClip(run.optimizer, gamma=0.5)
        return run, {"noise_scheduler": noises, "grad_clip_scheduler": bounds}

    run, schedulers = start(1.0)
    for _ in range(3):
        run.step()
        for scheduler in schedulers.values():
            scheduler.step()
    assert [noise for noise, *_ in run.engine.accountant.history] == [1, 1.5, 2.25]
    for noise, expected in ((1.0, 3.375), (7.0, 7.0)):  # another first value is the user's choice
        again, others = start(noise)
        again.engine.load_checkpoint(
            path=saved(run, **schedulers), module=again.model, optimizer=again.optimizer, **others
        )
        assert (again.optimizer.noise_multiplier, again.optimizer.max_grad_norm) == (expected, 0.125)


@pytest.mark.filterwarnings("error")
def test_a_learning_rate_scheduler_a_break_and_a_call_for_each_epoch():
    case = mlp()
    settings = {"denoiser": DiSK(0.5), "optimizer": torch.optim.SGD(case.model.parameters(), 0.1)}
    twin = Steps.of(copy.deepcopy(case), denoiser=DiSK(0.5), steps=4)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.5) for one in (settings["optimizer"], twin.optimizer)]
    for _ in range(4):
        for _ in Steps.of(case, epochs=1, engine=twin.engine, **settings).steps:
            schedulers[0].step()
        for _ in twin.steps:
            schedulers[1].step()
            break
    assert len(twin.steps) == 0
    torch.testing.assert_close(flat(case.model.parameters()), twin.weights)


def test_lowering_the_noise_cannot_pass_the_target_or_a_files_budget(tmp_path):
    steps = Steps.of(mlp(), **PLAN)
    steps.steps.noise_multiplier *= 0.8
    with pytest.raises(BudgetExceededError):
        list(steps.steps)
    assert 0 < steps.engine.get_epsilon(1e-5) <= 3
    with pytest.raises(BudgetExceededError, match="This run"):
        Steps.of(mlp(), engine=PrivacyEngine(ledger=LedgerFile(tmp_path / "l.json", budget=1)), noise_multiplier=2.0)


def test_frozen_layers_stay_and_a_layer_may_thaw():
    case = mlp()
    case.model[0].requires_grad_(False)
    steps, frozen = Steps.of(case, noise_multiplier=1.0), case.model[0].weight.clone()
    steps.step()
    assert case.model[0].weight.equal(frozen)
    case.model[0].requires_grad_(True)
    steps.optimizer.noise_multiplier, expected = 0.0, clipped_sum(gradients_alone(case), 1.0)
    torch.testing.assert_close(steps.step(), expected)


def test_a_model_moves_from_an_unchanged_loop_to_the_engines():
    loop = Loop.of(mlp())
    loop.step()
    expected = clipped_sum(gradients_alone(loop.case), 1.0)
    steps = Steps.of(loop.case, engine=loop.engine, optimizer=loop.optimizer, loader=loop.loader)
    torch.testing.assert_close(steps.step(), expected)
    assert "forward" not in vars(loop.model)


def test_a_record_with_a_nan_adds_nothing_and_diagnostics_count_it():
    case = stack(nn.Conv1d(2, 4, 3), nn.PReLU(), shape=(2, 7))
    case.records[3][0][0, 0] = torch.nan
    expected = clipped_sum(gradients_alone(case), 1.0)
    with pytest.warns(UserWarning, match="not private"):
        steps = Steps.of(case, diagnostics=True)
    assert next(steps.steps).diagnostics.zeroed == 1
    torch.testing.assert_close(flat(one.grad for one in case.model.parameters()) * 8, expected)


def test_an_error_in_the_loss_is_the_users_own_ends_the_run_and_is_in_the_report():
    case = net(lambda m, x: m.head(x), 6)
    steps = Steps.of(case, noise_multiplier=1.0)
    steps.step()
    before, case.records[2] = steps.weights, (case.records[2][0], torch.tensor(7))
    with pytest.raises(IndexError, match="Target 7"):
        steps.step()
    with pytest.raises(PrivacyError, match="Call private_steps again"):
        steps.step()
    assert steps.weights.equal(before)
    assert "ended in an error" in steps.engine.report(1e-5).assumptions[0].detail


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_epsilon": 1, "target_delta": 1e-5, "noise_multiplier": 1}, "either"),
        ({"target_epsilon": 1}, "target_delta"),
        ({"steps": None}, "length of the run"),
        ({"steps": 2, "epochs": 2}, "not both"),
        ({"max_physical_batch_size": 0}, "max_physical_batch_size"),
        ({"loss": lambda model, batch: model(batch[0])}, r"one number.*\(1, 3\)"),
        ({"loss": "cross_entropy"}, "loss must be a function"),
    ],
)
def test_bad_arguments_name_their_cause(options, message):
    with pytest.raises(PrivacyError, match=message):
        Steps.of(mlp(), **options).step()


def test_the_progress_bar_shows_when_asked(capsys):
    list(Steps.of(mlp(), steps=2).steps)
    assert not capsys.readouterr().err
    list(Steps.of(mlp(), steps=2, progress="digits [red]").steps)
    assert "digits [red]" in capsys.readouterr().err


def test_the_engine_loads_no_heavy_library():
    code = "import sys; from privacy import PrivacyEngine; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "privacy.core.step" in loaded
    assert not {"torch_geometric", "transformers", "pandas", "matplotlib"} & set(loaded)


def test_a_masked_transformer_with_dropout_is_computed_together():
    case = FAST["bert"]()
    case.model.bert.embeddings.dropout.p = 0.1
    (steps := Steps.of(case)).step()
    assert steps.steps.why_slow is None
    (steps := Steps.of(SLOW["projected lstm"]())).step()
    assert "lstm" in steps.steps.why_slow


def test_a_leftover_loop_is_refused_and_a_change_of_the_weights_is_noted():
    steps = Steps.of(mlp(), noise_multiplier=1.0, steps=1)
    for _ in steps.steps:
        with pytest.raises(PrivacyError, match="steps this optimizer itself"):
            steps.optimizer.step()
    assert steps.engine.report(1e-5).assumptions[1].status == "checked"
    steps.optimizer.step()  # the run is over
    steps = Steps.of(mlp(), noise_multiplier=1.0, steps=1)
    with pytest.warns(UserWarning, match="between private steps"):
        [steps.model[0].weight.data.zero_() for _ in steps.steps]
    assert steps.engine.report(1e-5).assumptions[1].status == "unchecked"
    with pytest.warns(UserWarning, match="taken all of its steps"):
        assert list(steps.steps) == []


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_loaded_run_with_a_new_length_and_target_ends_on_both(loads_first):
    first, engine, case = Steps.of(mlp(), **PLAN), PrivacyEngine(), mlp()
    first.take(8)
    optimizer, longer = torch.optim.SGD(case.model.parameters(), 0.1), PLAN | {"target_epsilon": 5, "epochs": 3}
    steps = None if loads_first else Steps.of(case, engine=engine, optimizer=optimizer, **longer)
    engine.load_checkpoint(path=saved(first), module=case.model, optimizer=optimizer)
    steps = steps or Steps.of(case, engine=engine, optimizer=optimizer, **longer)
    assert [step.number for step in steps.steps] == [9, 10, 11, 12]
    assert 4.9 <= engine.get_epsilon(1e-5) <= 5


@pytest.mark.parametrize("before", [0, 2])
def test_a_failure_stays_in_the_report_after_another_try(tmp_path, before):
    case = mlp()
    failing = Steps.of(case, engine=PrivacyEngine(ledger=tmp_path / "l.json"), noise_multiplier=1.0)
    failing.take(before)
    file, records = saved(failing), case.records[:]
    case.records[0] = (records[0][0], torch.tensor(7))
    with pytest.raises(IndexError):
        failing.step()
    engine = PrivacyEngine(ledger=tmp_path / "l.json") if before else failing.engine
    again = Steps.of(Case(mlp().model, records), engine=engine, noise_multiplier=1.0)
    engine.load_checkpoint(path=file, module=again.model, optimizer=again.optimizer)
    again.step()
    assert "ended in an error" in engine.report(1e-5).assumptions[0].detail


def test_a_gradient_that_would_be_lost_is_refused():
    case = mlp()
    outside = case.model[2].bias * 2
    case.loss = lambda model, batch: F.cross_entropy(model(batch[0]) + outside, batch[1])
    with pytest.raises(PrivacyError, match="outside it"):
        Steps.of(case).step()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.CrossEntropyLoss(torch.ones(3).double()), "Class weights cancel"),
        (lambda model, batch: model(batch[0] * torch.nan).sum(), "noise alone"),
        (lambda model, batch, log=[]: (log.append(model(batch[0]).sum()), log[-1])[1], "keeps a tensor"),
    ],
)
def test_what_is_unlikely_to_be_meant_is_warned_of(loss, message):
    with pytest.warns(UserWarning, match=message):
        Steps.of(mlp(), loss=loss).step()


@pytest.mark.parametrize("is_first", [True, False])
def test_reentrant_checkpointing_is_refused_where_it_holds_trained_weights(is_first):
    def case(is_reentrant):
        def forward(m, x):
            x = x.clone().requires_grad_() if is_first else m.a(x)
            return m.head(checkpoint(m.b, x, use_reentrant=is_reentrant))

        layers = {"a": nn.Linear(5, 5), "b": nn.Linear(5, 5), "head": nn.Linear(5, 3)}
        return Case(Net(forward, **layers).double(), labelled(torch.randn(4, 5)))

    with pytest.raises(PrivacyError, match="use_reentrant=False"):
        Steps.of(case(True)).step()
    assert_exact(case(False))
    if is_first:
        (frozen := case(True)).model.b.requires_grad_(False)
        assert_exact(frozen)
