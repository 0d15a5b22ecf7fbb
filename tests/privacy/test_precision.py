"""Float16, bfloat16 and GradScaler."""

import pytest
import torch
import torch.nn.functional as F
from support.loops import Case, Loop, clipped_sum, flat, gradients_alone, mlp
from support.zoo import net
from torch import nn
from torch.utils.data import DataLoader

from privacy import PrivacyEngine, PrivacyError


def single(case):
    case.model.float()
    case.records = [(x.float(), y) for x, y in case.records]
    return case


def scaled_steps(scaler, unscale=False, spoil=False, dtype=torch.float16):
    torch.manual_seed(0)
    loop = Loop.of(single(mlp()), max_grad_norm=1.5, noise_multiplier=0.1, insecure_noise_seed=0)
    loop.case.records[0][0].fill_(1e6 if spoil else 0)
    for batch in (batch for _ in range(3) for batch in loop.loader):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = loop.case.loss(loop.model, batch)
        scaler.scale(loss).backward()
        if unscale:
            scaler.unscale_(loop.optimizer)
            assert nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0) == 0
        scaler.step(loop.optimizer)
        scaler.update()
    return loop


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("scale", [0.5, 2.0**16, 2.0**100])
def test_a_grad_scaler_leaves_the_update_as_it_is(scale, unscale):
    off, scaler = torch.amp.GradScaler("cpu", enabled=False), torch.amp.GradScaler("cpu", scale, growth_interval=1)
    found = scaled_steps(scaler, unscale).weights
    assert found.equal(scaled_steps(off).weights)
    torch.testing.assert_close(found, scaled_steps(off, dtype=torch.float32).weights, atol=2e-4, rtol=0)


def test_an_overflow_skips_no_step_and_moves_no_scale():
    loop = scaled_steps(scaler := torch.amp.GradScaler("cpu"), spoil=True)
    assert (scaler.get_scale(), loop.engine.accountant.history) == (2.0**16, [(0.1, 1.0, 3)])
    assert loop.weights.isfinite().all()


def test_small_gradients_survive_float16_in_a_large_batch():
    case = single(mlp(600))
    case.loss = lambda model, batch: 1e-5 * F.cross_entropy(model(batch[0]), batch[1])
    expected, loop = clipped_sum(gradients_alone(case), 1.0), Loop.of(case)
    x, y = next(iter(loop.loader))
    with torch.autocast("cpu", torch.float16):
        case.loss(loop.model, (x.requires_grad_(), y)).backward()
    loop.optimizer.step()
    assert (600 * flat(p.grad for p in loop.model.parameters()) - expected).norm() < 0.02 * expected.norm()
    assert 0 < x.grad.norm() < 1e-5


def copies(count, dtype, loss):
    """The sum over `count` copies of one record, which is never clipped, for each copy."""
    torch.manual_seed(0)
    case = single(mlp(1))
    case.records, case.loss = case.records * count, loss
    loop = Loop.of(case, max_grad_norm=100.0, insecure_noise_seed=0)
    with torch.autocast("cpu", dtype):
        return loop.step() / count


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "loss", [lambda model, b: F.cross_entropy(model(b[0]), b[1]), lambda model, b: model(b[0]).abs().mean()]
)
def test_an_examples_gradient_owes_nothing_to_the_size_of_its_batch(dtype, loss):
    for count in (257, 301):
        torch.testing.assert_close(copies(count, dtype, loss), copies(256, dtype, loss), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_mean_in_16_bits_inside_the_model_is_refused(dtype):
    def step(mean):
        case = single(net(lambda m, x: mean(m.head(x).abs()), 6))
        case.loss = lambda model, batch: model(batch[0])
        with torch.autocast("cpu", dtype):
            return Loop.of(case).step()

    assert step(lambda sizes: sizes.float().mean()).norm() > 0
    with pytest.raises(PrivacyError, match=r"\.float\(\)"):
        step(torch.mean)


def test_a_tie_in_rounding_falls_the_same_way_at_any_batch_size():
    def mean_gradient(count, seed):
        model = nn.Linear(2, 2, bias=False)
        nn.init.eye_(model.weight)
        records = [(torch.full((2,), 1.5), torch.full((2,), -3 / 256))] * count
        case = Case(model, records, lambda model, batch: F.mse_loss(model(batch[0]), batch[1]))
        with torch.autocast("cpu", torch.bfloat16):
            return Loop.of(case, max_grad_norm=100.0, insecure_noise_seed=seed).step() / count

    assert torch.tensor(41.0) * torch.tensor(1 / 41) != 1
    for seed in range(3):
        torch.testing.assert_close(mean_gradient(41, seed), mean_gradient(40, seed), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "mean",
    [
        lambda each: (each / len(each)).sum(),
        lambda each: (each * (1 / len(each))).sum() / 5,
        lambda each: (each / len(each)).float().mean(1).sum(),
    ],
)
def test_dividing_by_the_batchs_size_in_16_bits_is_refused(dtype, mean):
    with pytest.raises(PrivacyError, match=r"\.float\(\)"):
        copies(257, dtype, lambda model, batch: mean(model(batch[0]).abs()))


@pytest.mark.parametrize("mean", [lambda each: each.sum() / len(each), lambda each: (each.float() / len(each)).sum()])
def test_dividing_in_float32_is_a_mean(mean):
    found = copies(257, torch.bfloat16, lambda model, batch: mean(model(batch[0]).abs()))
    expected = copies(256, torch.bfloat16, lambda model, batch: model(batch[0]).abs().float().sum(1).mean())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def test_a_criterion_with_a_float32_target_does_not_divide_in_16_bits():
    def loss(model, batch):
        logits = model(batch[0])
        with torch.autocast("cpu", enabled=False):
            return F.binary_cross_entropy_with_logits(logits, torch.ones(logits.shape))

    for count in (257, 301):
        torch.testing.assert_close(*(copies(one, torch.bfloat16, loss) for one in (count, 256)), rtol=1e-4, atol=1e-6)


def test_such_a_criterion_inside_the_model_is_refused():
    def forward(model, x):
        logits = torch.autocast("cpu", torch.bfloat16)(model.head)(x)
        return F.binary_cross_entropy_with_logits(logits, torch.ones(logits.shape))

    case = single(net(forward, 6))
    case.loss = lambda model, batch: model(batch[0])
    with pytest.raises(PrivacyError, match=r"\.float\(\)"):
        Loop.of(case).step()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_validate_tells_rounding_from_coupling_under_autocast(dtype):
    def problems(change):
        loss = torch.autocast("cpu", dtype)(lambda model, batch: F.cross_entropy(model(change(batch[0])), batch[1]))
        case = single(mlp())
        return PrivacyEngine().validate(case.model, DataLoader(case.records, 4), loss)

    assert problems(lambda x: x) == []
    assert "couples" in str(problems(lambda x: 0.99 * x + 0.01 * x.mean(0)))
