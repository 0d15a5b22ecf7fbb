"""What a step costs, and whether it is still right, on a device other than the CPU."""

import copy
import warnings

import pytest
import torch
from scipy import stats
from support.accelerator import DEVICE, accelerator
from support.loops import Case, Loop, Steps, clipped_sum, flat, gradients_alone, labelled, marks, mlp
from support.zoo import FAST, Net
from torch import nn

from privacy import DiSK, PrivacyError
from privacy.core import clipping, nested, noise
from privacy.core.randomness import Randomness


def cnn(count):
    layers = [one for before in (3, *[8] * 7) for one in (nn.Conv2d(before, 8, 3, padding=1), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    return Case(model.double(), labelled(torch.randn(count, 3, 6, 6)))


def moved(case, kind, **options):
    """As a user's loop would, this sends each batch to the device."""
    loss = case.loss
    on_device = Case(copy.deepcopy(case.model).to(DEVICE), case.records, collate=case.collate, options=case.options)
    on_device.loss = lambda model, batch: loss(model, nested.replace(batch, lambda tensor: tensor.to(DEVICE)))
    return kind.of(on_device, **options)


def third_step(case, kind, **options):
    """The first two also test the loop."""
    with accelerator() as device:
        run = moved(case, kind, noise_multiplier=1.0, denoiser=DiSK(), **options)
        run.step(), run.step(), device.reset(), run.step()
    return device


@pytest.mark.parametrize("kind", [Steps, Loop])
@pytest.mark.parametrize("name", ["group norm", "class token", "tied weights", "embedding bag, max", "lstm"])
def test_a_step_reads_back_once_and_uploads_only_its_batch(name, kind):
    case = FAST[name]()
    device = third_step(case, kind)
    assert device.reads.total() == 1
    assert [shape[0] for shape in device.uploads] == [len(case.records)] * 2


@pytest.mark.parametrize("kind", [Steps, Loop])
def test_the_operations_of_a_step_do_not_grow_with_its_batch(kind):
    small, large = (third_step(cnn(count), kind, clipping="adaptive", diagnostics=False) for count in (64, 192))
    assert small.reads.total() == large.reads.total() == 1
    assert small.kernels.total() == large.kernels.total() < 400


@pytest.mark.parametrize("kind", [Steps, Loop])
@pytest.mark.parametrize("name", ["conv2d, wide", "tied weights", "embedding bag", "gru state", "gat"])
def test_the_sum_is_exact_beside_a_record_with_a_nan(name, kind):
    case = FAST[name]()
    if (first := nested.tensors(case.records[0])[0]).is_floating_point():
        first.view(-1)[0] = torch.nan
    expected = clipped_sum(gradients_alone(case), 0.5, "per_layer")
    with accelerator():
        found = moved(case, kind, max_grad_norm=0.5, clipping="per_layer").step().cpu()
    torch.testing.assert_close(found, expected)


def test_terms_that_cancel_are_added_again_in_float64():
    inputs = torch.randn(4, 1, 40).expand(4, 2, 40) + 1e-3 * torch.randn(4, 2, 40)
    model = Net(lambda m, x: (m.a(x[:, 0]) - m.a(x[:, 1])).sum(), a=nn.Linear(40, 40, bias=False))
    case = Case(model, [(x,) for x in inputs], lambda model, batch: model(batch[0]))
    expected = clipped_sum(gradients_alone(case), 1e-3)
    with accelerator():
        found = moved(case, Steps, max_grad_norm=1e-3).step().cpu()
    assert (found - expected).norm() < 0.01 * expected.norm()


def writing(size=2):
    def forward(m, x):
        if m.writes:
            with torch._C.DisableTorchFunction():  # as compiled code would
                m.kept.data.add_(1)
        return m.a(x)

    case = Case(Net(forward, a=nn.Linear(5, 3), writes=[]).double(), mlp().records)
    case.model.register_buffer("kept", torch.zeros(size))
    return case


@pytest.mark.parametrize("kind", [Steps, Loop])
def test_a_write_to_the_model_is_undone_and_refused_before_the_step_is_charged(kind):
    with accelerator():
        run = moved(writing(), kind, noise_multiplier=1.0)
        run.step(), run.step(), run.model.writes.append(True)
        before = flat(run.model.parameters()).cpu()
        with pytest.raises(PrivacyError, match="changed kept"):
            run.step()
        assert flat(run.model.parameters()).cpu().equal(before)
        assert not run.model.kept.cpu().any()
    assert run.engine.accountant.history[0][2] == 2


@pytest.mark.parametrize(
    "mishap", ["no memory for the norms", "an interrupt in the read", "a warning that is an error"]
)
def test_a_write_that_cannot_be_undone_voids_the_run_whatever_else_goes_wrong(mishap):
    with accelerator(), pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():

        def fail_once(owner, name, error):
            def fail(*_):
                patch.undo()
                raise error

            patch.setattr(owner, name, fail)

        run = moved(writing(70_000), Steps, noise_multiplier=1.0)
        run.take(2), run.model.writes.append(True)
        if "memory" in mishap:
            fail_once(clipping.ClippedSum, "__init__", MemoryError)
        elif "interrupt" in mishap:
            fail_once(torch.Tensor, "cpu", KeyboardInterrupt)
        else:
            run.model.a.weight.data.mul_(2), warnings.filterwarnings("error", "The model's weights")
        with pytest.raises((PrivacyError, KeyboardInterrupt), match="changed kept"):
            run.step()
    assert marks(run)["model"] == "broken"


def test_a_write_that_no_step_follows_is_found_by_the_report():
    with accelerator():
        run = moved(writing(), Loop, noise_multiplier=1.0)
        run.step(), run.model.writes.append(True)
        run.case.loss(run.model, next(iter(run.loader)))
        with pytest.raises(PrivacyError, match="changed kept"):
            run.engine.report(1e-5)


@pytest.mark.parametrize("kind", [Steps, Loop])
def test_a_change_between_steps_is_noted(kind):
    with accelerator():
        run = moved(mlp(), kind, noise_multiplier=1.0)
        run.step(), run.model[0].weight.data.mul_(2)
        with pytest.warns(UserWarning, match="weights or buffers"):
            run.step()


def test_noise_on_a_device_has_its_far_tail(monkeypatch):
    """With the threshold raised, the host draws a tenth of the radii, and all of those beyond 2.15."""
    monkeypatch.setattr(noise, "_FAR_TAIL", 0.1)
    with accelerator() as device:
        noise.fill(values := torch.empty(200_001, device=DEVICE), 2.0, Randomness(int, seed=0).noise())
        assert not device.reads
        values = values.cpu() / 2
    assert stats.kstest(values, "norm").pvalue > 1e-4
    assert 470 < (values.abs() > 3).sum() < 610  # 540 are expected


@pytest.mark.parametrize("kind", [Steps, Loop])
def test_mps_is_refused_by_name(kind, monkeypatch):
    monkeypatch.setattr(nn.Parameter, "is_mps", True, raising=False)
    with pytest.raises(PrivacyError, match="Apple's MPS, which has no float64"):
        kind.of(mlp())
