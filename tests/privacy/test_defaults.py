"""The settings that the engine chooses, and the form of DiSK that goes into a tuned loop."""

import copy

import numpy as np
import pytest
import torch
from scipy import linalg
from sklearn.datasets import load_digits
from support.loops import Case, Loop, Steps, classify, flat, gradients_alone, mlp
from support.neighbours import PATHS
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from privacy import DiSK, PrivacyEngine, PrivacyError
from privacy.optim import band_design
from privacy.optim.automatic import AutomaticAdam

PLAN = {"target_epsilon": 4, "target_delta": 1e-5, "insecure_noise_seed": 0}


def untuned(case, batch_size, traced=False, engine=None, **options):
    """The engine, the optimizer, and an iterator that takes the steps."""
    engine, given = (
        engine or PrivacyEngine(),
        {"module": case.model, "data_loader": DataLoader(case.records, batch_size)},
    )
    if not traced:
        steps = engine.private_steps(**given, loss=case.loss, **PLAN | options)
        return engine, steps.optimizer, steps
    model, optimizer, loader = engine.make_private_with_epsilon(**given, **PLAN | options)

    def take():
        for batch in loader.remaining():
            yield optimizer.step(lambda batch=batch: case.loss(model, batch).backward())

    return engine, optimizer, take()


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_an_untuned_run_learns_whatever_the_scale_of_its_loss_and_says_what_it_chose(traced, scale, capsys):
    images, labels = (torch.tensor(one) for one in load_digits(return_X_y=True))
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)).double()
    case = Case(model, TensorDataset(images[:1400] / 16, labels[:1400]), lambda m, b: scale * classify(m, b))
    engine, _, steps = untuned(case, 100, traced, steps=150)
    assert len(list(steps)) == 150
    assert (model(images[1400:] / 16).argmax(1) == labels[1400:]).double().mean() > 0.8
    assert 3.9 < engine.get_epsilon(1e-5) <= 4
    chosen = engine.report(1e-5).to_dict()["ledger"]["entries"][0]["settings"]["Chosen settings"]
    assert chosen.startswith("Adam")
    assert chosen in capsys.readouterr().err
    assert chosen in " ".join(str(engine.report(1e-5)).split())


@pytest.mark.parametrize("traced", [False, True])
def test_the_last_step_leaves_the_average_in_the_model(traced):
    case = mlp(40)
    _, optimizer, steps = untuned(case, 8, traced, steps=30)
    seen = []
    hooks = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(
        optimizer.register_step_post_hook(lambda *_: seen.append(flat(case.model.parameters()))).id, False
    )
    list(steps)
    weights = np.array([np.prod([t / (t + 9) for t in range(k + 1, 30)]) * 9 / (k + 9) for k in range(30)])
    torch.testing.assert_close(flat(case.model.parameters()), torch.from_numpy(weights) @ torch.stack(seen))


def test_no_record_changes_what_is_chosen():
    def chosen(scale):
        torch.manual_seed(0)
        case = mlp(200)
        case.records = [(x * scale, y) for x, y in case.records]
        _, optimizer, steps = untuned(case, 10, steps=200)
        return [group["lr"] for group in optimizer.param_groups], steps.band_coefficients, steps.max_grad_norm

    assert chosen(1) == chosen(1000)
    assert len(chosen(1)[1]) > 1


@pytest.mark.parametrize("traced", [False, True])
def test_a_resumed_run_has_the_stored_rates_bound_and_average(traced, tmp_path):
    first, second = mlp(40), mlp(40)
    engine, optimizer, steps = untuned(first, 8, traced, steps=12, bands=1)
    for _ in range(5):
        next(steps)
    engine.save_checkpoint(path=tmp_path / "run.pt", module=first.model, optimizer=optimizer)
    second.model.load_state_dict(first.model.state_dict())
    engine, resumed, steps = untuned(second, 8, traced, steps=12, bands=1)
    engine.load_checkpoint(path=tmp_path / "run.pt", module=second.model, optimizer=resumed)
    assert [one["lr"] for one in resumed.param_groups] == [one["lr"] for one in optimizer.param_groups]
    assert resumed.max_grad_norm == optimizer.max_grad_norm != 1
    assert len(list(steps)) == 7
    assert all(one.equal(resumed.state[one]["average"]) for one in second.model.parameters())
    assert 3.9 < engine.get_epsilon(1e-5) <= 4


def test_trained_layers_get_a_lower_rate_than_a_fresh_head():
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 40))
    fresh = [group["lr"] for group in AutomaticAdam(model, 100, 1).param_groups]
    for layer in (model[0], model[2]):
        layer.weight.data *= torch.rand(64, 1) + 0.5
    *body, head = (group["lr"] for group in AutomaticAdam(model, 100, 1).param_groups)
    assert head == fresh[-1]
    assert max(body) < min(fresh) / 3


@pytest.mark.parametrize(("bands", "steps"), [(4, 50), (8, 100), (32, 300)])
def test_optimised_coefficients_leave_less_noise_than_the_square_root_ones(bands, steps):
    def error(terms):
        assert np.linalg.norm(terms) == pytest.approx(1)
        matrix = linalg.toeplitz(np.pad(terms, (0, steps - bands)), np.zeros(steps))
        return np.linalg.norm(np.tri(steps) @ np.linalg.inv(matrix)) / steps**0.5

    assert error(band_design.coefficients(bands, steps)) == pytest.approx(band_design.error(bands, steps))
    assert band_design.error(bands, steps) < 0.99 * error(band_design.coefficients(bands))


@pytest.mark.parametrize("kind", PATHS.values(), ids=PATHS)
def test_bands_are_chosen_where_they_pay_and_need_a_target(kind):
    def count(**plan):
        run = kind.of(mlp(1000), batch_size=20, bands="auto", target_delta=1e-5, **plan)
        return len((run.steps if kind is Steps else run.optimizer).band_coefficients)

    assert count(target_epsilon=8, epochs=4) > 8 > count(target_epsilon=0.3, epochs=40)
    with pytest.raises(PrivacyError, match="needs a target_epsilon"):
        kind.of(mlp(), bands="auto")


def test_with_no_length_there_is_no_rate_to_choose():
    with pytest.raises(PrivacyError, match="Give steps, or an optimizer"):
        PrivacyEngine().make_private(module=mlp().model, data_loader=DataLoader(mlp().records), noise_multiplier=1)


OPTIMIZERS = {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.01),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.01, 0.9),
    "Adam": lambda weights: torch.optim.Adam(weights, 0.01),
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.01, betas=(0.8, 0.99)),
    "RMSprop": lambda weights: torch.optim.RMSprop(weights, 0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_under_pure_noise_the_safe_form_goes_as_far_as_the_base_optimizer(name):
    def distance(denoiser):
        case = Case(nn.Linear(2000, 1).double(), [(torch.zeros(2000).double(),)], lambda m, b: 0 * m(b[0]).mean())
        start, optimizer = flat(case.model.parameters()), OPTIMIZERS[name](case.model.parameters())
        run = Steps.of(case, optimizer=optimizer, denoiser=denoiser, noise_multiplier=1.0, insecure_noise_seed=0)
        run.take(100)
        return float((run.weights - start).norm())

    assert distance(DiSK(0.5, keep_step_length=True)) == pytest.approx(distance(None), rel=0.02)
    assert name in ("SGD", "momentum") or distance(DiSK(0.5)) > 1.3 * distance(None)


@pytest.mark.parametrize("kind", [Steps, Loop])
def test_the_safe_form_is_adam_on_gradients_taken_ahead(kind):
    case = mlp()
    reference = copy.deepcopy(case.model)
    ahead, adam, before = copy.deepcopy(reference), OPTIMIZERS["Adam"](reference.parameters()), None
    optimizer = OPTIMIZERS["Adam"](case.model.parameters())
    run = kind.of(case, optimizer=optimizer, denoiser=DiSK(0.7, keep_step_length=True), max_grad_norm=1e6)
    for _ in range(5):
        now = flat(reference.parameters())
        nn.utils.vector_to_parameters(now + (0 if before is None else 2.7 * (now - before)), ahead.parameters())
        for parameter, parts in zip(
            reference.parameters(), zip(*gradients_alone(case, ahead), strict=True), strict=True
        ):
            parameter.grad = torch.stack(parts).mean(0)
        adam.step()
        run.step()
        before = now
    torch.testing.assert_close(run.weights, flat(reference.parameters()))


def test_a_rare_class_keeps_its_weight_where_the_first_norms_are_small():
    x = torch.rand(2000, 30).double()
    model = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 2)).double()
    case = Case(model, TensorDataset(x, (x[:, 0] > 0.9).long()), lambda m, b: 0.2 * classify(m, b))
    _, optimizer, steps = untuned(case, 100, steps=80)
    list(steps)
    assert optimizer.max_grad_norm > 0.2
    assert model(x).softmax(1)[:, 1].mean() > 0.005
