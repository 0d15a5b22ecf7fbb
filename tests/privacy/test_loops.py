"""Loops that people write: each is exact, or refused with the cause."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support.loops import Case, Loop, assert_exact, clipped_sum, gradients_alone, mlp
from support.zoo import FAST, Net, net, stack
from torch import nn
from torch.utils.data import DataLoader

from privacy import PrivacyEngine, PrivacyError

pytestmark = pytest.mark.filterwarnings("ignore:backward")
WEIGHTS = torch.tensor([1.0, 5.0, 0.2]).double()


def with_loss(loss, **options):
    case = mlp()
    case.loss, case.options = lambda model, batch: loss(model(batch[0]), batch[1]), options
    return case


def assert_refused(case, cause):
    before = copy.deepcopy(dict(case.model.named_parameters()))
    with pytest.raises(PrivacyError, match=cause):
        Loop.of(case).step()
    torch.testing.assert_close(dict(case.model.named_parameters()), before)


def problems(case, engine=None):
    loader = DataLoader(case.records, 4, collate_fn=case.collate)
    found = (engine or PrivacyEngine()).validate(case.model, loader, case.loss, **case.options)
    return [finding.message for finding in found if finding.kind == "problem"]


SOUND = {
    "hand-written": lambda: with_loss(lambda z, y: (z.logsumexp(1) - z.gather(1, y[:, None])[:, 0]).sum() / len(y)),
    "regression": lambda: with_loss(lambda z, y: F.smooth_l1_loss(z, F.one_hot(y, 3).double())),
    "two terms": lambda: with_loss(lambda z, y: F.cross_entropy(z, y) + 0.1 * z.square().mean()),
    "sum": lambda: with_loss(nn.CrossEntropyLoss(reduction="sum"), loss_reduction="sum"),
    "class weights per example": lambda: with_loss(
        lambda z, y: F.cross_entropy(z, y, WEIGHTS, reduction="none").mean()
    ),
    "ignored examples": lambda: with_loss(lambda z, y: F.cross_entropy(z, y, ignore_index=1).nan_to_num(0)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_loss_of_the_users_own_is_exact(name):
    assert problems(SOUND[name]()) == []
    assert_exact(SOUND[name]())


def mixup():
    def loss(model, batch):
        z = model(0.7 * batch[0] + 0.3 * batch[0].roll(1, 0))
        return 0.7 * F.cross_entropy(z, batch[1]) + 0.3 * F.cross_entropy(z, batch[1].roll(1))

    case = mlp()
    case.loss = loss
    return case


def token_mean():
    def loss(model, batch):
        logits, mask = model(batch["input_ids"]).logits, batch["attention_mask"]
        return (F.cross_entropy(logits.mT, batch["input_ids"], reduction="none") * mask).sum() / mask.sum()

    case = FAST["gpt2"]()
    case.loss = loss
    return case


REFUSED_LOSSES = {
    "class weights": lambda: with_loss(nn.CrossEntropyLoss(WEIGHTS)),
    "is a sum": lambda: with_loss(nn.CrossEntropyLoss(reduction="sum")),
    "is a mean": lambda: with_loss(F.cross_entropy, loss_reduction="sum"),
    "couples|mixed": lambda: with_loss(lambda z, y: F.cross_entropy(z @ z.T, torch.arange(len(z)))),
    "couples examples": lambda: with_loss(lambda z, y: z.square().mean().sqrt()),
    "ignore_index": lambda: with_loss(lambda z, y: F.cross_entropy(z[y > 0], y[y > 0])),
}
COUPLED = REFUSED_LOSSES | {
    "mixup": mixup,
    "token mean": token_mean,
    "hand-written sum": lambda: with_loss(lambda z, y: F.cross_entropy(z, y, reduction="none").sum()),
    "weights from the batch": lambda: with_loss(lambda z, y: (z[:, 0] / y.bincount()[y]).mean()),
}


@pytest.mark.parametrize("cause", REFUSED_LOSSES)
def test_a_loss_that_plainly_couples_examples_is_refused(cause):
    assert_refused(REFUSED_LOSSES[cause](), cause)


@pytest.mark.parametrize("name", COUPLED)
def test_validate_catches_every_coupled_loss(name):
    assert problems(COUPLED[name]())


def loss_status(loop):
    return next(one.status for one in loop.engine.report(1e-5).assumptions if one.claim.startswith("The loss"))


def test_the_loss_is_unchecked_until_validate_has_seen_it():
    loop = Loop.of(mlp(), noise_multiplier=1.0)
    loop.step()
    assert loss_status(loop) == "unchecked"
    assert loop.engine.validate(loop.model, loop.loader, lambda batch: loop.model(batch[0]).square().mean()) == []
    assert loss_status(loop) == "unchecked"
    weights, spent = loop.weights, loop.engine.get_epsilon(1e-5)
    assert loop.engine.validate(loop.model, loop.loader, nn.CrossEntropyLoss()) == []
    assert loss_status(loop) == "unchecked"
    assert loop.weights.equal(weights)
    assert loop.engine.get_epsilon(1e-5) == spent
    loop.step()  # which is compared with the loss that is now known
    assert loss_status(loop) == "checked"


def test_a_failed_validation_voids_past_steps_and_refuses_more():
    loop = Loop.of(token_mean(), noise_multiplier=1.0)
    loop.step()
    assert problems(loop.case, loop.engine)
    assert loop.engine.get_epsilon(1e-5) == torch.inf
    assert loop.engine.report(1e-5).epsilon is None
    with pytest.raises(PrivacyError, match="couples"):
        loop.step()


def test_validate_lists_everything_at_once():
    case = stack(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.PReLU(), nn.BatchNorm1d(5), shape=(4,))
    loader = DataLoader(case.records, 4, sampler=torch.utils.data.WeightedRandomSampler([1] * 8, 8))
    found = "\n".join(map(str, PrivacyEngine().validate(case.model, loader, F.cross_entropy)))
    for part in ("'0.1' (BatchNorm1d)", "'0.3' (BatchNorm1d)", "WeightedRandomSampler", "slow: 0.2.weight"):
        assert part in found
    assert case.model[0][1].training


def running_mean(m, x):
    m.mean.data += x.mean(0)
    return m.head(x)


def with_buffer():
    case = net(running_mean, 6)
    case.model.register_buffer("mean", torch.zeros(6).double())
    return case


def linear_net(function):
    return net(function, 6, a=nn.Linear(6, 6))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: stack(nn.BatchNorm1d(4, affine=False), shape=(4,)), r"'0\.0' \(BatchNorm1d\).*GroupNorm"),
        (lambda: stack(nn.BatchNorm1d(4).requires_grad_(False), shape=(4,)), "BatchNorm1d"),
        (lambda: linear_net(lambda m, x: m.head(F.batch_norm(m.a(x), None, None, training=True))), "batch_norm"),
        (lambda: linear_net(lambda m, x: m.head(m.a(x) - m.a(x).mean(0))), "mixed"),
        (lambda: linear_net(lambda m, x: m.head(m.a(x) - m.a(x).mean(0).detach())), "mixed"),
        (lambda: linear_net(lambda m, x: m.head(m.a(x / x.std()))), "mixed"),
        (lambda: linear_net(lambda m, x: m.head(m.a(x)).softmax(0)), "mixed"),
        (lambda: net(lambda m, x: m.head(m.a(x).mean(1)), 4, 6, a=nn.TransformerEncoderLayer(6, 2, 8)), "mixed"),
        (with_buffer, "changed mean"),
    ],
)
def test_a_model_that_mixes_examples_or_keeps_data_is_refused(make, cause):
    assert_refused(make(), cause)
    assert problems(make())


def test_batch_norm_switched_back_to_training_is_refused():
    loop = Loop.of(FAST["frozen batch norm"]())
    loop.step()
    loop.model.train()
    with pytest.raises(PrivacyError, match="BatchNorm1d"):
        loop.step()


def test_a_skipped_layer_gets_noise_alone():
    case = linear_net(lambda m, x: m.head(x))
    loop = assert_exact(case)
    loop.optimizer.noise_multiplier = 1.0
    loop.step()
    assert case.model.a.weight.grad.count_nonzero() == 36


def test_a_parameter_outside_the_module_is_refused():
    case, outside = mlp(), nn.Parameter(torch.ones(()).double())
    with pytest.raises(PrivacyError, match="not in the module"):
        Loop.of(case, optimizer=torch.optim.SGD([*case.model.parameters(), outside], 0.1))
    loop = Loop.of(case)
    with pytest.raises(PrivacyError, match="not in the module"):
        loop.optimizer.add_param_group({"params": [outside]})
    loop.step()
    case.loss = lambda model, batch: F.cross_entropy(model(batch[0]) * outside, batch[1])
    with pytest.raises(PrivacyError, match="not in the module"):
        loop.step()
    assert outside.grad is None


@pytest.mark.parametrize("added", [False, True])
def test_a_layer_unfrozen_later_is_clipped_with_the_rest(added):
    case = mlp()
    case.model[0].requires_grad_(False)
    loop = Loop.of(case, optimizer=torch.optim.SGD((case.model[2] if added else case.model).parameters(), 0.1))
    loop.epochs(2)
    case.model[0].requires_grad_(True)
    if added:
        loop.optimizer.add_param_group({"params": case.model[0].parameters()})
    expected = clipped_sum(gradients_alone(case), 1.0)
    torch.testing.assert_close(loop.step(), expected)


def test_grad_holds_nothing_before_the_step():
    loop = Loop.of(mlp())
    for batch in [*loop.loader, *loop.loader]:
        loop.case.loss(loop.model, batch).backward()
        with pytest.warns(UserWarning, match="reads as zeros"):
            assert not any(parameter.grad.any() for parameter in loop.model.parameters())
        with pytest.warns(UserWarning, match="no effect"):
            assert nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0) == 0
        loop.optimizer.step()


def test_gradients_that_go_around_the_engine_are_refused():
    case = mlp()
    loop = Loop.of(case, optimizer=(original := torch.optim.SGD(case.model.parameters(), 0.1)))
    case.loss(loop.model, next(iter(loop.loader))).backward()
    with pytest.raises(PrivacyError, match="original optimizer"):
        original.step()
    case.model[0].bias.grad = torch.ones(8).double()
    with pytest.raises(PrivacyError, match=r"0\.bias was set by hand"):
        loop.optimizer.step()
    case.loss = lambda model, batch: F.cross_entropy(model[2].forward(model[0](batch[0])), batch[1])
    with pytest.raises(PrivacyError, match="Move that into forward"):
        loop.step()


def test_several_losses_on_one_batch_share_one_clip():
    case = SOUND["two terms"]()
    expected = clipped_sum(gradients_alone(case), 1.0)
    loop = Loop.of(case, lr=12.0)
    before, (x, y) = loop.weights, next(iter(loop.loader))
    F.cross_entropy(loop.model(x), y).backward()
    (0.1 * loop.model(x).square().mean()).backward()
    loop.optimizer.step()
    torch.testing.assert_close(before - loop.weights, expected)


def test_step_returns_the_closures_value():
    loop = Loop.of(mlp())
    batch = next(iter(loop.loader))
    assert loop.optimizer.step(lambda: loop.case.loss(loop.model, batch).backward() or "value") == "value"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("early", [False, True])
def test_learning_rate_schedulers(early):
    case = mlp()
    original = torch.optim.SGD(case.model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(original, 1, 0.5) if early else None
    loop = Loop.of(case, optimizer=original)
    scheduler = scheduler or torch.optim.lr_scheduler.StepLR(loop.optimizer, 1, 0.5)
    for rate in (1, 0.5, 0.25):
        before, total = loop.weights, loop.step()
        torch.testing.assert_close(before - loop.weights, rate * total / 12)
        scheduler.step()


def test_the_model_stays_itself_and_copies_are_plain():
    case = mlp()
    keys, model = list(case.model.state_dict()), case.model
    loop = Loop.of(case)
    loop.step()
    assert loop.model is model
    assert (type(model), list(model.state_dict())) == (nn.Sequential, keys)
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.zero_grad()
        twin(torch.ones(2, 5).double()).sum().backward()
        assert twin[2].bias.grad.tolist() == [2, 2, 2]


def test_opacus_arguments_are_accepted():
    case, criterion = mlp(), nn.CrossEntropyLoss()
    made = PrivacyEngine(accountant="prv").make_private(
        module=case.model, optimizer=torch.optim.SGD(case.model.parameters(), 0.1),
        data_loader=DataLoader(case.records, 4),
        noise_multiplier=1.0, max_grad_norm=1.0, criterion=criterion, grad_sample_mode="ghost", wrap_model=False,
    )  # fmt: skip
    assert len(made) == 4
    assert made[2] is criterion


def test_training_needs_nothing_heavy():
    heavy = {"torch_geometric", "transformers", "pandas", "matplotlib"}
    code = f"from privacy import *; import sys; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_a_model_that_computes_its_own_loss():
    model = Net(lambda m, x, y: F.cross_entropy(m.a(x), y), a=nn.Linear(5, 3)).double()
    assert_exact(Case(model, mlp().records, lambda model, batch: model(*batch)))
