"""`private_steps(compile=...)`. The backend here runs the recorded graph without building kernels, which is slow."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.loops import Case, Steps, clipped_sum, gradients_alone, mlp
from support.zoo import FAST, PER_RECORD, SLOW, Net

from privacy import DiSK, PrivacyError

BACKEND = "eager"


@pytest.mark.parametrize("name", ["conv2d, wide", "group norm", "tied weights", "gru state", "einsum"])
def test_exact_in_parts_of_which_the_last_is_filled_up(name):
    case = (FAST | SLOW)[name]()
    if case.records[1][0].is_floating_point():
        case.records[-1][0].view(-1)[0] = torch.nan
    expected = clipped_sum(gradients_alone(case), 0.3)
    torch.testing.assert_close(
        Steps.of(case, max_grad_norm=0.3, max_physical_batch_size=5, compile=BACKEND).step(), expected
    )


@pytest.mark.parametrize("denoiser", [DiSK(0.5), DiSK(0.6, 0.3)])
def test_the_same_run_as_without_it_from_one_graph(denoiser):
    case, calls = mlp(40), []
    settings = {"noise_multiplier": 1.0, "insecure_noise_seed": 3, "batch_size": 3, "denoiser": denoiser}
    plain, loss = Steps.of(copy.deepcopy(case), **settings), case.loss
    compiled = Steps.of(case, loss=lambda *given: (calls.append(1), loss(*given))[1], compile=BACKEND, **settings)
    torch.testing.assert_close(compiled.take(5), plain.take(5))
    calls.clear()
    torch.testing.assert_close(compiled.take(11), plain.take(11))
    assert not calls


def test_dropout_is_secret_differs_between_records_and_follows_the_models_mode():
    def gradients():
        torch.manual_seed(0)
        model = Net(lambda m, x: (F.dropout(x, 0.5, m.training) * m.w).sum(), w=torch.zeros(400))
        steps = Steps.of(
            Case(model, [(torch.ones(400),)] * 2, lambda m, b: m(b[0])), max_grad_norm=1e3, compile=BACKEND
        )
        return [*steps.take(2), model.eval() and steps.step()]

    first, second, evaluated = gradients()
    assert (set(first.tolist()), set(evaluated.tolist())) == ({0, 2, 4}, {2})
    assert not first.equal(second)
    assert not first.equal(gradients()[0])


def test_a_schedule_in_a_tensor_applies_and_one_in_a_number_is_refused():
    case, scales = mlp(), {"tensor": torch.ones(()), "number": 1.0}
    loss, case.loss = case.loss, lambda model, batch: loss(model, batch) * scales["tensor"] * scales["number"]
    steps = Steps.of(case, lr=0.0, max_grad_norm=1e3, compile=BACKEND)
    first = steps.take(2)[0]
    scales["tensor"].fill_(3)
    torch.testing.assert_close(steps.step(), 3 * first)
    scales["number"] = 2.0
    with pytest.raises(PrivacyError, match="Keep such a number in a tensor"):
        steps.take(2)


@pytest.mark.parametrize("make", [float, torch.tensor])
def test_a_new_number_or_tensor_in_the_model_is_refused_at_the_next_step(make):
    case = mlp()
    loss, case.loss, case.model.scale = case.loss, lambda model, batch: loss(model, batch) * model.scale, make(1.0)
    (steps := Steps.of(case, compile=BACKEND)).take(2)
    case.model.unused = 1
    steps.step()
    case.model.scale = make(2.0)
    with pytest.raises(PrivacyError, match="no longer does what it did"):
        steps.step()


def test_no_size_that_follows_from_the_first_records_values_enters_the_graph():
    model = Net(lambda m, ids: m.w.sum() * len(ids[0].bincount()), w=torch.zeros(3))
    case = Case(model, [(torch.tensor([0, 7]),), (torch.tensor([0, 1]),)], lambda model, batch: model(*batch))
    with pytest.raises(PrivacyError, match="depends on a record's values"):
        Steps.of(case, compile=BACKEND).step()


def test_an_error_in_the_graph_keeps_its_own_message():
    case = mlp()
    case.records[-1][1].fill_(7)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        Steps.of(case, compile=BACKEND).step()


@pytest.mark.parametrize(
    ("name", "message"),
    [("ragged", "one shape"), ("gcn", "one shape"), ("branch on the data", "reads no value"), ("hook", "can run")],
)
def test_what_cannot_be_one_graph_is_refused(name, message):
    with pytest.raises(PrivacyError, match=message):
        Steps.of((FAST | PER_RECORD)[name](), compile=BACKEND).step()


def test_an_ordinary_mistake_keeps_its_own_error_and_a_compiled_model_is_refused():
    with pytest.raises(RuntimeError, match="size"):
        Steps.of(mlp(), loss=lambda m, b: (m(b[0]) + b[0]).sum(), compile=BACKEND).step()
    case = mlp()
    case.model = torch.compile(case.model, backend=BACKEND)
    with pytest.raises(PrivacyError, match=r"before torch\.compile"):
        Steps.of(case, compile=BACKEND)
