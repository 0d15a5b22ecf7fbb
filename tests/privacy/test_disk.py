"""DiSK against its equations, written out with one example at a time."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.loops import Case, Loop, clipped_sum, flat, gradients_alone, mlp
from support.zoo import FAST, SLOW, stack
from torch import nn
from torch.nn.utils import vector_to_parameters

from privacy import DiSK, PrivacyError

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.3),
    "nesterov": lambda parameters: torch.optim.SGD(parameters, 0.3, 0.9, weight_decay=0.1, nesterov=True, foreach=True),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.05),
    "fused adam": lambda parameters: torch.optim.Adam(parameters, 0.05, maximize=True, fused=True),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, 0.01),
}


def reference(case, disk, make_optimizer, steps, bound):
    model, ahead = copy.deepcopy(case.model), copy.deepcopy(case.model)
    optimizer, kappa = make_optimizer(model.parameters()), disk.kappa
    gamma = disk.gamma or (1 - kappa) / kappa
    mix = (1 - kappa) / (kappa * gamma)
    previous, estimate = flat(model.parameters()), None
    for _ in range(steps):
        current = flat(model.parameters())
        vector_to_parameters(current + gamma * (current - previous), ahead.parameters())
        pairs = zip(gradients_alone(case, ahead), gradients_alone(case, model), strict=True)
        mean = clipped_sum([[mix * flat(far) + (1 - mix) * flat(near)] for far, near in pairs], bound) / len(
            case.records
        )
        estimate = mean if estimate is None else (1 - kappa) * estimate + kappa * mean
        for parameter, part in zip(
            model.parameters(), estimate.split([p.numel() for p in model.parameters()]), strict=True
        ):
            parameter.grad = part.view_as(parameter).clone()
        optimizer.step()
        previous = current
    return flat(model.parameters())


def closure_steps(loop, steps):
    def closure():
        loop.optimizer.zero_grad()
        loss = loop.case.loss(loop.model, batch)
        loss.backward()
        return loss

    for _ in range(steps):
        batch = next(iter(loop.loader))
        value = loop.optimizer.step(closure)
    return value


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_default_needs_no_change_to_the_loop(optimizer):
    case, disk = mlp(), DiSK(0.4)
    expected = reference(case, disk, OPTIMIZERS[optimizer], 5, 1.0)
    loop = Loop.of(case, denoiser=disk, optimizer=OPTIMIZERS[optimizer](case.model.parameters()))
    loop.epochs(5)
    torch.testing.assert_close(loop.weights, expected)


@pytest.mark.parametrize("disk", [DiSK(0.6), DiSK(0.7, 0.5), DiSK(0.5, 0.1)], ids=str)
@pytest.mark.parametrize(
    "name", ["mlp", "conv2d", "conv2d, wide", "tied weights", "class token", "bert", "gcn", "gat", "lstm"]
)
def test_both_forms_mix_before_the_one_clip(name, disk):
    case = (FAST | SLOW)[name]()
    expected = reference(case, disk, OPTIMIZERS["sgd"], 3, 0.8)
    loop = Loop.of(case, denoiser=disk, lr=0.3, max_grad_norm=0.8)
    closure_steps(loop, 3)
    torch.testing.assert_close(loop.weights, expected)


@given(kappa=st.floats(0.1, 1), gamma=st.none() | st.floats(0.1, 3))
def test_on_a_quadratic_the_path_is_gradient_descent(kappa, gamma):
    x, y = torch.randn(10, 4).double(), torch.randn(10, 1).double()
    model = nn.Linear(4, 1, bias=False).double()
    weights = model.weight.detach().T.clone()
    for _ in range(6):
        weights -= 0.1 * 2 * x.T @ (x @ weights - y) / 10
    case = Case(model, list(zip(x, y, strict=True)), lambda model, batch: (model(batch[0]) - batch[1]).square().mean())
    loop = Loop.of(case, denoiser=DiSK(kappa, gamma), max_grad_norm=1e6)
    closure_steps(loop, 6)
    torch.testing.assert_close(loop.weights, weights.flatten())


def test_evaluation_and_saved_weights_see_the_current_point():
    loop, x = Loop.of(mlp(), denoiser=DiSK(0.2), lr=1.0), torch.randn(12, 5).double()
    loop.epochs(2)
    plain, weights = copy.deepcopy(loop.model), loop.weights
    batch = next(iter(loop.loader))
    assert not loop.model(batch[0]).allclose(plain(batch[0]))  # training looks ahead
    assert loop.weights.equal(weights)
    with torch.no_grad():
        assert loop.model(x).equal(plain(x))
    assert loop.model.eval()(batch[0]).equal(plain(batch[0]))


def test_both_points_see_the_same_dropout_masks():
    case, masks = stack(nn.Linear(4, 50), nn.Dropout(0.5), shape=(4,)), []
    loop = Loop.of(case, denoiser=DiSK(0.7, 0.5))
    case.model[0][1].register_forward_hook(lambda _, __, output: masks.append(output == 0))
    closure_steps(loop, 3)
    masks.clear()
    closure_steps(loop, 2)
    assert [masks[0].equal(mask) for mask in masks] == [True, True, False, False]


def test_the_closure_is_valued_at_the_current_point():
    loop = Loop.of(mlp(), denoiser=DiSK(0.7, 0.5), lr=1.0)
    closure_steps(loop, 2)
    with torch.no_grad():
        expected = loop.case.loss(loop.model, loop.case.collate(loop.case.records))
    assert closure_steps(loop, 1).item() == pytest.approx(expected.item())


def test_changing_grad_after_a_step_leaves_the_filter_alone():
    case = mlp()
    expected = reference(case, DiSK(), OPTIMIZERS["sgd"], 3, 1.0)
    loop = Loop.of(case, denoiser=DiSK(), lr=0.3)
    for _ in range(3):
        loop.step()
        loop.model.zero_grad(set_to_none=False)
    torch.testing.assert_close(loop.weights, expected)


def test_two_points_need_a_closure():
    with pytest.raises(PrivacyError, match=r"step\(closure\)"):
        Loop.of(mlp(), denoiser=DiSK(0.7, 0.5)).step()


@pytest.mark.parametrize("settings", [{"kappa": 0}, {"kappa": 1.1}, {"gamma": 0}, {"kappa": "0.5"}])
def test_bad_settings(settings):
    with pytest.raises(PrivacyError, match=next(iter(settings))):
        DiSK(**settings)
