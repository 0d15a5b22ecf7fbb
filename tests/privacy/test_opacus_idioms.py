"""Scripts written for Opacus, with Opacus itself as the reference. No idiom may lower ε."""

import copy
import importlib
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.loops import Case, Loop, Steps, classify, clipped_sum, gradients_alone, mlp
from support.zoo import stack
from torch import nn
from torch.utils.data import DataLoader

import privacy
from privacy import PrivacyEngine, PrivacyError, _opacus_names

opacus = pytest.importorskip("opacus")
pytestmark = pytest.mark.filterwarnings("ignore:Another PrivacyEngine", "ignore:Optimal order")
ALPHAS = [2, 3, 5, 8, 16, 32, 64]


def trained(engine=None, steps=3, case=None):
    loop = Loop.of(case or mlp(), engine=engine, batch_size=3, noise_multiplier=1.5)
    for _ in range(steps):
        loop.step()
    return loop


def steps_in(engine):
    return sum(steps for *_, steps in engine.accountant.history)


def peer(*history):
    (accountant := opacus.accountants.RDPAccountant()).history = list(history)
    return accountant


def test_the_accountant_agrees_with_opacus_after_steps_of_every_origin():
    engine = PrivacyEngine(accountant="rdp")
    engine.accountant.load_state_dict(peer((2.0, 0.1, 40)).state_dict())
    trained(engine)
    for _ in range(5):
        engine.accountant.step(noise_multiplier=1.1, sample_rate=0.05)
    engine.accountant.history.append((3.0, 0.5, 2))
    history = [(2.0, 0.1, 40), (1.5, 0.25, 3), (1.1, 0.05, 5), (3.0, 0.5, 2)]
    assert engine.accountant.history == history
    wanted = peer(*history).get_privacy_spent(delta=1e-5, alphas=ALPHAS)
    assert engine.accountant.get_privacy_spent(delta=1e-5, alphas=ALPHAS) == pytest.approx(wanted)
    (theirs := peer()).load_state_dict(engine.accountant.state_dict())
    assert engine.get_epsilon(1e-5) == pytest.approx(theirs.get_epsilon(1e-5), rel=0.02)


@given(st.lists(st.sampled_from(["step", "save", "load", "pickle", "new", "assign"]), max_size=10))
def test_no_sequence_of_idioms_loses_a_step_or_counts_one_twice(actions):
    engine, taken = PrivacyEngine(), 0
    saved = engine.accountant.state_dict()
    for action in actions:
        if action == "step":
            engine.accountant.step(noise_multiplier=1.0, sample_rate=0.1)
            taken += 1
        elif action == "save":
            saved = copy.deepcopy(engine.accountant.state_dict())
        elif action == "load":
            engine.accountant.load_state_dict(saved)
        elif action == "pickle":
            engine = pickle.loads(pickle.dumps(engine))
        else:
            old, engine = engine.accountant, PrivacyEngine()
            if action == "new":
                engine.accountant.history = old.history
            else:
                engine.accountant = old
        assert steps_in(engine) == taken


def test_federated_rounds_with_a_pickled_engine_cost_what_one_engine_would():
    case, stored, whole = mlp(), pickle.dumps(PrivacyEngine(accountant="rdp")), PrivacyEngine(accountant="rdp")
    for _ in range(3):
        stored = pickle.dumps(trained(pickle.loads(stored), 2, case).engine)
    assert pickle.loads(stored).get_epsilon(1e-5) == trained(whole, 6).engine.get_epsilon(1e-5)
    assert b"torch" not in stored


def test_a_void_guarantee_stays_void_through_every_copy(tmp_path):
    loop = trained(PrivacyEngine(ledger=tmp_path / "ledger.json"))
    assert loop.engine.validate(loop.model, loop.loader, lambda m, b: m(b[0]).square().mean().sqrt())
    loaded, assigned, stored = PrivacyEngine(), PrivacyEngine(), pickle.dumps(loop.engine)
    loaded.accountant.load_state_dict(state := loop.engine.accountant.state_dict())
    assigned.accountant.history = loop.engine.accountant.history
    (listed := PrivacyEngine()).accountant.history = copy.deepcopy(loop.engine.accountant.history)
    for engine in (loaded, assigned, listed, pickle.loads(stored)):
        assert engine.get_epsilon(1e-5) == engine.accountant.get_privacy_spent(delta=1e-5)[0] == torch.inf
    with pytest.raises(PrivacyError, match="was edited"):
        loaded.accountant.load_state_dict(state | {"history": []})
    (tmp_path / "ledger.json").unlink()
    with pytest.raises(PrivacyError, match="is gone"):
        pickle.loads(stored)


def test_opacus_histories_add_up_unless_one_continues_the_other():
    engine = PrivacyEngine()
    for history in ([(1.0, 0.1, 10)], [(2.0, 0.1, 5)]):
        engine.accountant.history = history
    for history in ([(1.0, 0.1, 25)], [(1.0, 0.1, 10)]):
        with pytest.warns(UserWarning, match=r"history\.extend"):
            engine.accountant.history = history
    assert steps_in(engine) == 30
    with pytest.raises(PrivacyError, match="load_state_dict"):
        engine.accountant = peer()


def test_engines_that_share_an_accountant_each_count_the_steps_of_all():
    loops, third = [trained(steps=1), trained(steps=1)], PrivacyEngine()
    loops[1].engine.accountant = loops[0].engine.accountant
    third.accountant = loops[1].engine.accountant
    for loop in (*loops, trained(third, 1)):
        loop.step()
    assert [steps_in(one) for one in (loops[0].engine, loops[1].engine, third)] == [6, 6, 6]
    with pytest.raises(PrivacyError, match="load_state_dict"):
        third.accountant = PrivacyEngine().accountant


def test_a_private_model_hides_no_method_of_another_model():
    Loop.of(mlp())
    mixin = type("Mixin", (), {"cleanup": lambda self: "own"})
    assert type("Other", (nn.Sequential, mixin), {})().cleanup() == "own"


def test_steps_by_hand_count_against_the_target():
    loop = Loop.of(mlp(), engine=PrivacyEngine(accountant="rdp"), target_epsilon=3, target_delta=1e-5, steps=2)
    loop.engine.accountant.step(noise_multiplier=0.5, sample_rate=1.0)
    with pytest.raises(privacy.BudgetExceededError):
        loop.step()


def made_by_opacus(case):
    engine, optimizer = opacus.PrivacyEngine(accountant="rdp"), torch.optim.Adam(case.model.parameters())
    loader = DataLoader(case.records, 6)
    made = engine.make_private(
        module=case.model, optimizer=optimizer, data_loader=loader, noise_multiplier=1.5, max_grad_norm=1.0
    )
    return engine, *made


@pytest.mark.filterwarnings("error:This optimizer state")
def test_a_checkpoint_that_opacus_wrote_resumes():
    engine, model, optimizer, _ = made_by_opacus(case := mlp())
    classify(model, case.collate(case.records)).backward()
    optimizer.step()
    engine.save_checkpoint(path=(file := io.BytesIO()), module=model, optimizer=optimizer)
    loop = Loop.of(fresh := mlp(), optimizer=torch.optim.Adam(fresh.model.parameters()))
    for _ in range(2):
        loop.engine.load_checkpoint(path=io.BytesIO(file.getvalue()), module=loop.model, optimizer=loop.optimizer)
    torch.testing.assert_close(loop.model.state_dict(), case.model.state_dict())
    torch.testing.assert_close(loop.optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    assert loop.engine.accountant.history == [(1.5, 0.5, 1)]
    other = Loop.of(mlp()).model
    other.load_state_dict(model.state_dict())
    torch.testing.assert_close(other._module.state_dict(), case.model.state_dict())


@pytest.mark.parametrize("kind", [Loop, Steps])
def test_a_model_an_optimizer_and_a_loader_that_opacus_wrapped_are_exact(kind):
    wanted = clipped_sum(gradients_alone(case := mlp()), 0.1)
    _, model, optimizer, _ = made_by_opacus(case)
    loader = opacus.data_loader.DPDataLoader.from_data_loader(DataLoader(case.records, 12))
    run = kind.of(Case(model, case.records), optimizer=optimizer, loader=loader, max_grad_norm=0.1)
    run.model, run.batch_size = case.model, 12
    torch.testing.assert_close(run.step(), wanted)
    assert not any("grad_sample" in vars(parameter) for parameter in case.model.parameters())


@pytest.mark.parametrize("size", [8, 15])
def test_a_dp_data_loader_keeps_its_length_and_is_accounted_at_the_rate_that_samples(size):
    loader = opacus.data_loader.DPDataLoader.from_data_loader(DataLoader((case := mlp(50)).records, size))
    loop = Loop.of(case, loader=loader, noise_multiplier=1.0)
    assert (len(loop.epochs(1)), loop.loader.sample_rate) == (len(loader), loop.optimizer.expected_batch_size / 50)
    assert loop.engine.accountant.history == [(1.0, loop.loader.sample_rate, len(loader))]


def test_an_unsupported_layer_raises_the_error_that_opacus_scripts_catch():
    case, engine = stack(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), shape=(2, 5)), PrivacyEngine()
    for attempt in (lambda: Loop.of(case), lambda: Steps.of(case), lambda: engine.validate(module=case.model)):
        with pytest.raises(opacus.validators.errors.UnsupportedModuleError) as raised:
            attempt()
        assert isinstance(pickle.loads(pickle.dumps(raised.value)), privacy.UnsupportedModuleError)
    assert not engine.is_compatible(module=case.model)
    case.model = engine.get_compatible_module(case.model).double()
    assert engine.is_compatible(module=case.model)
    torch.testing.assert_close(clipped_sum(gradients_alone(case), 1.0), Loop.of(case).step())


def test_a_step_hook_sees_the_noisy_gradient_once_for_each_update():
    loop, seen = Loop.of(mlp()), []
    loop.optimizer.attach_step_hook(lambda optimizer: seen.append(optimizer.params[0].grad.clone()))
    for batch in loop.loader.split(5):
        classify(loop.model, batch).backward()
        loop.optimizer.step()
    torch.testing.assert_close(seen, [loop.model[0].weight.grad])


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("name", ["to_standard_module", "remove_hooks", "cleanup"])
def test_taking_the_wrapper_off_leaves_an_ordinary_model(name):
    getattr(model := trained(steps=1).model, name)()
    model.zero_grad()
    torch.jit.script(model)(torch.ones(2, 5).double()).sum().backward()
    assert model[2].bias.grad.tolist() == [2, 2, 2]


def test_every_other_idiom_names_its_replacement():
    loop = Loop.of(mlp())
    owners = {
        "PARAMETER": loop.model[0].weight,
        "OPTIMIZER": loop.optimizer,
        "ENGINE": loop.engine,
        "ACCOUNTANT": loop.engine.accountant,
    }
    for table, owner in owners.items():
        for name, replacement in getattr(_opacus_names, table).items():
            with pytest.raises(PrivacyError) as raised:
                getattr(owner, name)
            assert replacement in str(raised.value)
            assert not hasattr(owner, name)
    for name in _opacus_names.MODEL:
        with pytest.raises(PrivacyError, match="is Opacus's"):
            getattr(loop.model, name)()
        assert not hasattr(mlp().model, name)
    for name in _opacus_names.IMPORTS:
        with pytest.raises(ImportError, match="is Opacus's"):
            importlib.import_module(f"privacy.{name}")
    with pytest.raises(TypeError, match="Leave it out"):
        Loop.of(mlp(), epsilon_tolerance=0.1)


def test_the_replacements_for_grad_sample_and_for_opacus_memory_manager_work():
    case = mlp()
    norms = torch.stack([torch.cat([*map(torch.flatten, one)]).norm() for one in gradients_alone(case)])
    with pytest.warns(UserWarning, match="not private"):
        loop = Loop.of(case, diagnostics=True, max_grad_norm=float(norms.sort().values[5:7].mean()))
    theirs = importlib.import_module("opacus.utils.batch_memory_manager").BatchMemoryManager
    arguments = {"data_loader": loop.loader, "max_physical_batch_size": 5, "optimizer": loop.optimizer}
    with pytest.raises(PrivacyError, match="from privacy import BatchMemoryManager"), theirs(**arguments) as parts:
        next(iter(parts))
    with privacy.BatchMemoryManager(**arguments) as parts:
        for batch in parts:
            classify(loop.model, batch).backward()
            loop.optimizer.step()
    assert loop.optimizer.diagnostics.share_clipped == 0.5


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda engine: pickle.loads(pickle.dumps(engine))])
def test_a_copy_of_the_engine_counts_the_steps_that_the_old_optimizer_goes_on_to_take(twin):
    engine = (loop := trained(steps=0)).engine
    for taken in (1, 2, 3):
        engine = twin(engine)
        loop.step()
        assert engine.accountant.history == [(1.5, 0.25, taken)]
    engine.accountant = (other := PrivacyEngine()).accountant
    trained(engine, 1)
    loop.step()
    assert steps_in(engine) == steps_in(other) == steps_in(twin(engine)) == 5
    assert loop.engine.validate(loop.model, loop.loader, lambda m, b: m(b[0]).square().mean().sqrt())
    assert engine.get_epsilon(1e-5) == torch.inf


def test_copies_of_an_unused_engine_stay_apart():
    stored = pickle.dumps(original := PrivacyEngine())
    assert [steps_in(trained(pickle.loads(stored), 1).engine) for _ in range(2)] + [steps_in(original)] == [1, 1, 0]


@pytest.mark.filterwarnings("error")
def test_a_checkpoint_has_the_accountants_state_under_opacus_key():
    loop = trained(steps=2)
    loop.engine.save_checkpoint(path=(file := io.BytesIO()), module=loop.model)
    state = torch.load(io.BytesIO(file.getvalue()))["privacy_accountant_state_dict"]
    assert state == loop.engine.accountant.state_dict()
    (engine := PrivacyEngine()).accountant.load_state_dict(state)
    engine.load_checkpoint(path=io.BytesIO(file.getvalue()), module=mlp().model)
    assert steps_in(engine) == 2


def test_pickling_the_private_loader_names_a_remedy_that_works():
    loop = trained(steps=0)
    with pytest.raises(PrivacyError, match=r"loader\.original"):
        pickle.dumps(loop.loader)
    loop.step(next(iter(copy.deepcopy(loop.loader))))
    engine, loader = pickle.loads(pickle.dumps((loop.engine, loop.loader.original)))
    Loop.of(loop.case, engine=engine, loader=loader, noise_multiplier=1.5).step()
    assert steps_in(engine) == 2
