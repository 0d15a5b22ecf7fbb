"""What depends on the weights alone isn't clipped. So each sound form is exact, and each near miss is refused."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.loops import Loop, Steps, assert_exact, classify, clipped_sum, flat, gradients_alone, marks, mlp
from support.neighbours import sensitivity
from support.zoo import net, stack
from torch import nn
from torch.autograd import Variable

from privacy import DiSK, PrivacyEngine, PrivacyError, to_standard_module

pytestmark = pytest.mark.filterwarnings("ignore:Another PrivacyEngine")
SERVER = copy.deepcopy(mlp().model)
PENALTIES = {
    "FedProx": lambda m: (
        0.05 * sum((p - q).norm() ** 2 for p, q in zip(m.parameters(), SERVER.parameters(), strict=True))
    ),
    "L1": lambda m: sum(p.abs().sum() for p in m.parameters()) / 50,
    "orthogonal": lambda m: (m[0].weight.T @ m[0].weight - torch.eye(5)).square().mean(),
}
l1 = PENALTIES["L1"]


def penalised(term, count=12):
    case = mlp(count)
    case.loss = lambda model, batch: classify(model, batch) + term(model, batch)
    return case


def slope(penalty, model):
    model = copy.deepcopy(model)
    return flat(torch.autograd.grad(penalty(model), list(model.parameters()), materialize_grads=True))


def expected(case, penalty, bound=0.1):
    plain = copy.copy(case)
    plain.loss = classify
    return clipped_sum(gradients_alone(plain), bound) + len(case.records) * slope(penalty, case.model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PENALTIES)
def test_a_penalty_joins_the_clipped_sum_and_passes_every_check(name):
    case = penalised(lambda model, _: PENALTIES[name](model))
    loop = Loop.of(case, max_grad_norm=0.1)
    assert loop.engine.validate(loop.model, loop.loader, case.loss) == []
    for _ in range(3):
        torch.testing.assert_close(expected(case, PENALTIES[name]), loop.step())
    assert set(marks(loop).values()) == {"checked"}
    assert "Penalty on the weights" in str(loop.engine.report(1e-5))
    assert all(parameter.grad is None for parameter in SERVER.parameters())


@pytest.mark.parametrize("padded", [False, True])
def test_a_penalty_counts_once_however_the_batch_is_split_and_also_if_it_is_empty(padded):
    case = penalised(lambda model, _: l1(model), 8)
    loop = Loop.of(case, batch_size=1, max_grad_norm=1e-12, lr=0.0, insecure_noise_seed=0)
    parts, seen = loop.loader.split(1, padded=padded), set()
    for batch in parts:
        case.loss(loop.model, batch).backward()
        loop.optimizer.step()
        draw = loop.loader.draws.source(batch[0])
        if not loop.optimizer.step_was_skipped:
            torch.testing.assert_close(flat(p.grad for p in loop.model.parameters()), slope(l1, loop.model))
            seen.add((draw.place.parts > 1, draw.placeholder))
    assert padded or seen >= {(True, False), (False, True)}


@pytest.mark.parametrize("criterion", [F.cross_entropy, lambda z, y: F.cross_entropy(z, y, reduction="none").mean()])
@pytest.mark.parametrize("to_penalty", [False, True])
def test_a_penalty_that_is_added_in_place(criterion, to_penalty):
    def loss(model, batch, factor=1.0):
        terms = [criterion(model(batch[0]), batch[1]), l1(model)]
        terms[1] *= factor
        total, other = terms[::-1] if to_penalty else terms
        total += other
        return total

    (case := mlp()).loss = loss
    torch.testing.assert_close(expected(case, l1), Loop.of(case, max_grad_norm=0.1).step())
    case.loss = lambda model, batch: loss(model, batch, batch[0].std())
    with pytest.raises(PrivacyError, match="together with a private batch"):
        Loop.of(case).step()


def test_a_penalty_that_forward_adds_to_its_own_loss():
    case = mlp()
    plain = case.model.forward
    inside = net(lambda m, x, y: F.cross_entropy(m.body(x), y) + l1(m.body), 5, body=case.model)
    del inside.model.head
    inside.records, inside.loss = case.records, lambda model, batch: model(*batch)
    torch.testing.assert_close(expected(case, l1), Loop.of(inside, max_grad_norm=0.1).step())
    inside.model.function = lambda m, x, y: F.cross_entropy(plain(x), y) + l1(m.body) * x.mean().item()
    with pytest.raises(PrivacyError, match="Compute it in the loop"), warnings.catch_warnings(action="ignore"):
        Loop.of(inside).step()


def test_a_penalty_beside_a_summed_loss_a_scaler_and_disk():
    case = mlp()
    case.loss = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="sum") + 12 * l1(model)
    torch.testing.assert_close(expected(case, l1), Loop.of(case, max_grad_norm=0.1, loss_reduction="sum").step())
    case, scaler = penalised(lambda model, _: l1(model)), torch.amp.GradScaler("cpu")
    loop, wanted = Loop.of(case, max_grad_norm=0.1, lr=12.0, denoiser=DiSK(0.5)), expected(case, l1)
    before, loss = loop.weights, case.loss(loop.model, next(iter(loop.loader)))
    assert loss.item() > 0
    scaler.scale(loss).backward()
    scaler.step(loop.optimizer)
    torch.testing.assert_close(before - loop.weights, wanted)


def test_with_a_penalty_one_record_still_moves_the_sum_by_the_bound():
    case = mlp()
    case.loss = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="sum") + l1(model)
    found = sensitivity(case, Loop, removed=(0, 5), loss_reduction="sum")
    assert found.vouched
    assert found.moved == pytest.approx(1)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, x):
        ctx.x = x
        return weight.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.x.mean(0).expand(8, 5), None


def written(x):
    (held := torch.zeros(2, 5).double())[0].copy_(x.mean(0))
    return held[0]


def running_mean(x):
    (layer := nn.BatchNorm1d(5).double())(x)
    return layer.running_mean


def gradient_of_another_model(x):
    ((other := torch.zeros(5, requires_grad=True)) * x).sum().backward()
    return other.grad


def towards(centre):
    return lambda model, batch: (model[0].weight - centre(batch[0])).square().sum()


USES, TAKES = "together with a private batch", "took values out"
NEAR_MISSES = {
    "a centre from the batch": (towards(lambda x: x.mean(0).detach().clone()), USES),
    "a coefficient from the batch": (lambda m, b: b[0].std() * l1(m), USES),
    "a coefficient from the output": (lambda m, b: m(b[0]).detach().mean() * l1(m), USES),
    "a product with the output": (lambda m, b: m(b[0]).mean() * l1(m), "added after the batch's mean"),
    "a layer by hand": (lambda m, b: F.linear(b[0], m[0].weight).mean(), USES),
    "a row chosen by a label": (lambda m, b: m[2].weight[b[1][0]].sum(), USES),
    "a custom function": (lambda m, b: Scaled.apply(m[0].weight, b[0]), USES),
    "a number": (lambda m, b: b[0].std().item() * l1(m), TAKES),
    "a branch": (lambda m, b: (term := l1(m), term if b[1].sum() > 0 else 0)[1], TAKES),
    "a count by a mask": (lambda m, b: len(b[0][b[1] == 1]) * l1(m), TAKES),
    "NumPy": (towards(lambda x: torch.from_numpy(x.numpy().mean(0))), TAKES),
    "a write through a view": (towards(written), TAKES),
    "running statistics": (towards(running_mean), USES),
    "another model's gradient": (towards(gradient_of_another_model), TAKES),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_penalty_that_the_batch_reaches_is_refused_before_any_step(name):
    term, cause = NEAR_MISSES[name]
    loop = Loop.of(penalised(term))
    with pytest.raises(PrivacyError, match=cause):
        loop.step()
    assert not loop.engine.accountant.history


UNFOLLOWED = {
    "torch.tensor": towards(lambda x: torch.tensor(x.mean(0))),
    "Variable": towards(lambda x: Variable(x).mean(0)),
    "vmap": towards(lambda x: torch.vmap(torch.neg)(x).mean(0)),
    "the batch's size": lambda m, b: l1(m) / len(b[0]) ** 0.5,
    "a branch on its size": lambda m, b: l1(m) if len(b[0]) < 3 else 0,
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", UNFOLLOWED)
def test_what_cannot_be_followed_is_refused_in_whichever_step_it_comes(name):
    loop = Loop.of(penalised(lambda m, b: l1(m)), noise_multiplier=1.0)
    assert loop.engine.validate(loop.model, loop.loader, loop.case.loss) == []
    loop.step()
    loop.case.loss, before = penalised(UNFOLLOWED[name]).loss, loop.weights
    with pytest.raises(PrivacyError, match="beside another record"):
        loop.step()
    assert loop.weights.equal(before)
    assert loop.engine.accountant.history == [(1.0, 1.0, 1)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("most", [1, 60])
def test_a_penalty_needs_validate_and_a_fixed_divisor(most):
    loop = Loop.of(penalised(lambda m, b: l1(m) / len(b[0]), 6), batch_size=3, noise_multiplier=1.0)
    for _ in range(2):
        with pytest.raises(PrivacyError, match=r"call engine\.validate"):
            loop.step()
        assert [one.kind for one in loop.engine.validate(loop.model, loop.loader, loop.case.loss)] == ["problem"]
    loop.case.loss = penalised(lambda m, b: l1(m) / loop.optimizer.expected_batch_size).loss
    assert loop.engine.validate(loop.model, loop.loader, loop.case.loss) == []
    for batch in loop.loader.split(most, padded=False):
        loop.case.loss(loop.model, batch).backward()
        loop.optimizer.step()
    assert loop.engine.accountant.history == [(1.0, 0.5, 2)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("denoiser", [None, DiSK(0.5)])
def test_a_centre_that_moves_between_any_two_steps_leaves_the_loss_unchecked(denoiser):
    centre = torch.zeros(5)
    loop = Loop.of(penalised(towards(lambda _: centre)), noise_multiplier=1.0, denoiser=denoiser)
    assert loop.engine.validate(loop.model, loop.loader, loop.case.loss) == []
    loop.step()
    loop.step(batch := next(iter(loop.loader)))
    assert marks(loop)["loss"] == "checked" or denoiser
    centre = torch.tensor(batch[0].mean(0).tolist())
    with pytest.warns(UserWarning, match="its centre"):
        loop.step()
    assert marks(loop)["loss"] == "reweighted"


@pytest.mark.parametrize("source", ["batch", "output"])
def test_a_penalty_that_holds_an_earlier_batch_is_refused(source):
    loop, centre = Loop.of(mlp()), torch.zeros(())
    x, y = next(iter(loop.loader))
    (F.cross_entropy(output := loop.model(x), y) + towards(lambda _: centre)(loop.model, [x])).backward()
    loop.optimizer.step()
    centre = 0.9 * centre + 0.1 * (x if source == "batch" else output.detach()).mean()
    loop.case.loss = penalised(towards(lambda _: centre)).loss
    with pytest.raises(PrivacyError, match="an earlier one"):
        loop.step()
    to_standard_module(loop.model)
    assert type(x + 1) is torch.Tensor


@pytest.mark.filterwarnings("ignore:One record's loss")
@pytest.mark.parametrize("schedule", [lambda step: step + 1.0, lambda step: step % 2])
def test_a_penalty_on_a_schedule_trains_and_leaves_the_loss_unchecked(schedule):
    loop = Loop.of(penalised(lambda m, b: weight * l1(m) if weight else 0, 60), batch_size=20, noise_multiplier=1.0)
    for weight in (0, 1.0):  # noqa: B007
        assert loop.engine.validate(loop.model, loop.loader, loop.case.loss) == []
    with pytest.warns(UserWarning, match="coefficients"):  # noqa: PT031
        for step in range(8):
            weight = schedule(step)
            loop.step()
    assert marks(loop)["loss"] in ("drifts", "reweighted")
    assert loop.engine.report(1e-5).epsilon is not None


def test_each_remedy_for_a_refused_penalty_works():
    def step(prepare=lambda x: x, logs_early=False, is_apart=False, collate=None):
        case = mlp()
        case.collate = collate or case.collate
        loop = Loop.of(case)
        x, y, *_ = next(iter(loop.loader))
        loss, log = F.cross_entropy(loop.model(prepare(x)), y), []
        log += [loss.item()] if logs_early else []
        for term in [loss, l1(loop.model)] if is_apart else [loss + l1(loop.model)]:
            term.backward()
        log.append(loss.item())
        loop.optimizer.step()

    plain = mlp().collate
    for mistake, remedy in [
        ({"prepare": Variable}, r"x\.to"),
        ({"prepare": lambda x: torch.asarray(x, copy=True)}, r"x\.to"),
        ({"logs_early": True}, "after backward"),
        ({"is_apart": True}, r"clipped\. Is it a penalty.*backward\(\) on their sum"),
        ({"collate": lambda records: [*plain(records), "text"]}, "leave out texts"),
    ]:
        with pytest.raises(PrivacyError, match=remedy), warnings.catch_warnings(action="ignore"):
            step(**mistake)
    step(lambda x: x.to(torch.float32).to(torch.float64))
    case = penalised(NEAR_MISSES["a layer by hand"][0])
    torch.testing.assert_close(clipped_sum(gradients_alone(case), 1.0), Steps.of(case).step())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [Loop, Steps])
@pytest.mark.parametrize("norm", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_is_exact_and_iterates_once_for_each_update(kind, norm):
    def make():
        return nn.Sequential(norm(nn.Linear(5, 8).double()), nn.Tanh(), nn.Linear(8, 3).double())

    case, twin = mlp(), make()
    case.model = make()
    run = kind.of(case, max_grad_norm=0.1, lr=1.0)
    for _ in range(3):
        twin.load_state_dict(run.model.state_dict())
        parts = (
            torch.autograd.grad(classify(twin.eval(), case.collate([one])), [*twin.parameters()])
            for one in case.records
        )
        torch.testing.assert_close(clipped_sum(parts, 0.1), run.step())
        twin.load_state_dict(dict(run.model.named_parameters()), strict=False)
        twin.train()(torch.zeros(1, 5).double())
        torch.testing.assert_close(dict(run.model.named_buffers()), dict(twin.named_buffers()))
    assert marks(run)["model"] == "checked"


def normalising(write):
    def forward(m, x):
        with torch.no_grad():
            write(m.head.weight, x)
        return m.head(x)

    return net(forward, 6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "write",
    [
        lambda w, _: w.copy_(F.normalize(w, dim=1)),
        lambda w, _: w.data.div_(w.data.norm(dim=1, keepdim=True)),
        lambda w, _: setattr(w, "data", F.normalize(w.data, dim=1)),
    ],
)
def test_a_weight_that_forward_normalises(write):
    case = normalising(write)
    loop = Loop.of(case, max_grad_norm=0.1)
    assert loop.engine.validate(loop.model, loop.loader, case.loss) == []
    for _ in range(3):
        torch.testing.assert_close(clipped_sum(gradients_alone(case), 0.1), loop.step())
        torch.testing.assert_close(loop.model.head.weight.norm(dim=1), torch.ones(3).double())
    assert set(marks(loop).values()) == {"checked"}


def test_a_write_happens_once_for_each_update_however_many_passes_it_takes():
    def weights(most):
        torch.manual_seed(0)
        loop = Loop.of(normalising(lambda w, _: w.mul_(0.5)))
        for batch in [*(parts := loop.loader.split(most)), *parts]:
            classify(loop.model, batch).backward()
            loop.optimizer.step()
        return loop.weights

    torch.testing.assert_close(weights(2), weights(8))


@pytest.mark.parametrize(
    "write",
    [
        lambda w, x: w.div_(x.norm()),
        lambda w, x: w.div_(x.norm().item()),
        lambda w, x: w.mul_(len(x[x > 0])),
        lambda w, x: w[0].copy_(x[0]),
        lambda w, x: x.sum() != 0 and w.mul_(2),
    ],
)
def test_a_write_that_the_batch_reaches_is_refused_and_leaves_no_trace(write):
    loop = Loop.of(normalising(write))
    before = loop.weights
    with pytest.raises(PrivacyError, match=r"change[ds] .*weight"):
        loop.step()
    assert loop.weights.equal(before)


def test_a_write_by_the_batchs_size_voids_the_run_once_that_changes():
    case = normalising(lambda w, x: w.mul_(1 + 1 / len(x)))
    loop = Loop.of(case, batch_size=4, noise_multiplier=1.0)
    with pytest.raises(PrivacyError, match=r"optimizer\.public"):
        loop.epochs(20)
    assert loop.engine.get_epsilon(1e-5) == torch.inf
    with pytest.raises(PrivacyError, match="afresh"):
        Loop.of(case)


def test_a_weight_that_is_normalised_without_being_stored_is_exact():
    assert_exact(net(lambda m, x: F.linear(x, F.normalize(m.head.weight, dim=1), m.head.bias), 6), steps=1)
    case = stack(nn.utils.parametrizations.weight_norm(nn.Linear(4, 5)), shape=(4,))
    torch.testing.assert_close(clipped_sum(gradients_alone(case), 1.0), Steps.of(case).step())


@pytest.mark.parametrize(
    "edit",
    [
        lambda p: p.grad is not None and p.grad.add_(p.data, alpha=5.0),
        lambda p: p.grad.data.__iadd__(p.data),
        lambda p: setattr(p.grad, "data", p.data),
        lambda p: torch._foreach_add_([p.grad], [p.data]),
        lambda p: setattr(p, "grad", p.data.clone()),
    ],
)
def test_a_penalty_that_is_written_on_grad_is_refused_and_leaves_nothing_behind(edit):
    loop = Loop.of(case := mlp())
    classify(loop.model, next(iter(loop.loader))).backward()
    with pytest.raises(PrivacyError, match="Put it in the loss"):
        edit(loop.model[0].weight), loop.optimizer.step()
    torch.testing.assert_close(clipped_sum(gradients_alone(case), 1.0), loop.step())
    classify(loop.model, next(iter(loop.loader))).backward()
    assert all(parameter.grad is None for parameter in to_standard_module(loop.model).parameters())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("most", [5, 12])
def test_logging_before_the_penalty_is_exact_in_every_federated_round(most):
    server, case, engine = copy.deepcopy(SERVER), mlp(), PrivacyEngine()

    def term(model):
        return sum((p - q).square().sum() for p, q in zip(model.parameters(), server.parameters(), strict=True))

    case.loss = lambda model, batch: classify(model, batch) + term(model)
    for _ in range(2):
        server.load_state_dict(mlp().model.state_dict())
        case.model.load_state_dict(server.state_dict())
        loop = Loop.of(case, engine=engine, max_grad_norm=0.1, noise_multiplier=1e-12)
        assert engine.validate(loop.model, loop.loader, case.loss) == []
        for _ in range(2):
            wanted = expected(case, term)
            for x, y in loop.loader.split(most, padded=True):
                loss = F.cross_entropy(output := loop.model(x), y)
                assert loss.item() > 0 <= (output.argmax(1) == y).sum().item()
                loss += term(loop.model)
                loss.backward()
                loop.optimizer.step()
            torch.testing.assert_close(12 * flat(p.grad for p in loop.model.parameters()), wanted)
    entries = engine.accountant.state_dict()["ledger"]["entries"]
    assert {mark for entry in entries for mark in entry["checks"].values()} == {"checked"}


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_logged_value_that_reaches_the_penalty_is_refused_though_the_validated_function_reads_it_too(reads_first):
    loop, weight = Loop.of(penalised(lambda m, b: weight * l1(m)), noise_multiplier=1.0), 1.0
    assert loop.engine.validate(loop.model, loop.loader, loop.case.loss) == []
    x, y = next(iter(loop.loader))
    weight = x.std().item() if reads_first else weight
    loss = F.cross_entropy(loop.model(x), y)
    weight = weight if reads_first else loss.item()
    loop.model(x)
    with pytest.raises(PrivacyError, match=TAKES):
        (loss + weight * l1(loop.model)).backward()
    assert not loop.engine.accountant.history
