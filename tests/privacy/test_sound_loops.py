"""Loops beyond one call of one model. Each is exact beside a per-example loop, and its near miss is refused."""

import copy
import dataclasses
import functools
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.loops import Case, Loop, Steps, assert_exact, classify, clipped_sum, flat, gradients_alone, marks, mlp
from support.neighbours import sensitivity
from support.zoo import FAST, Net, stack
from torch import nn
from torch.autograd import Variable
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence, pad_sequence

from privacy import PrivacyError, freeze_batch_norm, to_standard_module

pytestmark = pytest.mark.filterwarnings("ignore:The batches' shapes vary")


def problems(loop):
    return [one for one in loop.engine.validate(loop.model, loop.loader, loop.case.loss) if one.kind != "slow"]


def in_layers(between=lambda h: h):
    case = mlp()
    case.loss = lambda model, batch: F.cross_entropy(model[2](between(model[0](batch[0]).tanh())), batch[1])
    return case


def autoencoder():
    """A ModuleDict has no forward(), and one of its layers is called twice."""
    model = nn.ModuleDict({"encode": nn.Linear(5, 3), "decode": nn.Linear(3, 5)}).double()
    return Case(model, mlp().records, lambda m, b: (m.encode(m.decode(m.encode(b[0]).tanh())) - 1).square().mean())


@pytest.mark.parametrize("make", [in_layers, autoencoder])
def test_calls_of_layers_are_exact(make):
    assert_exact(make())
    found = sensitivity(make(), Loop)
    assert found.vouched
    assert found.moved == pytest.approx(1)


def test_mixing_between_calls_of_layers_is_refused_or_found_by_validate():
    with pytest.raises(PrivacyError, match="mixed"):
        Loop.of(in_layers(lambda h: h - h.mean(0))).step()
    assert problems(Loop.of(in_layers(lambda h: h - h.mean(0).detach())))


def test_an_activation_that_a_hook_kept_is_no_penalty():
    case, kept = mlp(), []
    case.model[0].register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0] * 2))
    case.loss = lambda model, batch: classify(model, batch) + (model[0].weight - kept[-1].mean(0)).square().sum()
    with pytest.raises(PrivacyError, match="together with a private batch"):
        Loop.of(case).step()


def sequences(kind, where, pool=lambda state: state):
    def forward(m, x, lengths=None):
        outputs, _ = m.rnn(x if lengths is None else pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return m.head(pool(pad_packed_sequence(outputs, True)[0].sum(1)))

    def collate(records):
        xs, ys = [x for x, _ in records], torch.tensor([y for _, y in records])
        given = [pad_sequence(xs, True), torch.tensor([*map(len, xs)])]
        return [*(given if where == "forward" else [pack_sequence(xs, enforce_sorted=False)]), ys]

    model = Net(forward, rnn=kind(3, 4, batch_first=True), head=nn.Linear(4, 3)).double()
    return Case(model, [(torch.randn(1 + i * 3 % 4, 3).double(), i % 3) for i in range(7)], collate=collate)


def dp_lstm(*sizes, **options):
    return pytest.importorskip("opacus.layers").DPLSTM(*sizes, **options)


@pytest.mark.parametrize("where", ["forward", "collate_fn"])
@pytest.mark.parametrize("kind", [nn.GRU, dp_lstm])
def test_packed_sequences_are_exact_in_every_batch(kind, where):
    case = sequences(kind, where)
    loop = Loop.of(case, batch_size=3, max_grad_norm=0.1, insecure_noise_seed=2)
    for batch in (batch for _ in range(2) for batch in loop.loader):
        drawn = [case.records[i] for i in loop.loader.draws.source(batch[-1]).records]
        wanted = clipped_sum(gradients_alone(Case(case.model, drawn, collate=case.collate)), 0.1)
        torch.testing.assert_close(loop.step(batch), wanted + torch.zeros_like(loop.weights))


@pytest.mark.parametrize("where", ["forward", "collate_fn"])
@pytest.mark.parametrize("pool", [lambda h: h - h.mean(0), lambda h: h - h.mean(0).detach()])
def test_packed_sequences_hide_no_mixing(where, pool):
    with pytest.raises(PrivacyError, match="mixed"):
        Loop.of(sequences(nn.GRU, where, pool)).step()


def with_gradient_penalty(case, size=lambda slopes: (slopes.flatten(1).norm(dim=1) - 1).square().mean()):
    def loss(model, batch):
        between = (0.3 * batch[0] + 0.7).requires_grad_()
        (slopes,) = torch.autograd.grad(model(between)[:, 0].sum(), between, create_graph=True)
        return model(batch[0]).mean() + 10 * size(slopes)

    case.loss = loss
    return case


CRITICS = {
    "linear": mlp,
    "piecewise linear": lambda: stack(nn.Linear(4, 5), nn.LeakyReLU(0.2), shape=(4,)),
    "convolution": lambda: stack(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.LeakyReLU(0.2), shape=(2, 4, 4)),
    "no rule": lambda: stack(nn.Linear(4, 5), nn.LayerNorm(5), nn.PReLU(), shape=(4,)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CRITICS)
def test_a_gradient_penalty_is_inside_each_examples_clip(name):
    assert_exact(with_gradient_penalty(CRITICS[name]()), steps=2)


@pytest.mark.parametrize("kind", [Loop, Steps])
def test_with_a_gradient_penalty_one_record_moves_the_sum_by_the_bound(kind):
    found = sensitivity(with_gradient_penalty(mlp()), kind)
    assert found.vouched == (kind is Steps)  # a loop's own inputs leave the sampling unchecked
    assert found.moved == pytest.approx(1)


@pytest.mark.parametrize("size", [lambda s: (s.norm() - 1) ** 2, lambda s: (s - s.mean(0)).square().mean()])
def test_a_gradient_penalty_over_the_whole_batch_is_refused(size):
    with pytest.raises(PrivacyError, match=r"couples|mixed"):
        Loop.of(with_gradient_penalty(mlp(), size)).step()


def test_a_gradient_that_was_not_asked_for_before_the_call_is_refused():
    case, hidden = mlp(), []
    case.model[1].register_forward_hook(lambda *given: hidden.append(given[2]))
    case.loss = lambda m, b: torch.autograd.grad(m(b[0]).sum(), hidden[-1], create_graph=True)[0].square().mean()
    with pytest.raises(PrivacyError, match="requires_grad_"):
        Loop.of(case).step()


class Gan:
    """Every fake is the same, so that a per-example loop can pair it with any record."""

    def __init__(self, **options):
        self.generator = nn.Linear(2, 5).double()
        self.stepper = torch.optim.SGD(self.generator.parameters(), 0.1)
        self.loop = Loop.of(Case(mlp().model, mlp().records, self.critics_loss), max_grad_norm=0.1, **options)

    def fakes(self, count):
        return self.generator(torch.ones(count, 2).double())

    def critics_loss(self, critic, batch):
        return F.softplus(-critic(batch[0])).mean() + F.softplus(critic(self.fakes(len(batch[0])).detach())).mean()

    def train_generator(self, make_fakes, labels):
        self.stepper.zero_grad()
        F.cross_entropy(self.loop.model(make_fakes()), labels).backward()
        found = flat(p.grad for p in self.generator.parameters())
        self.stepper.step()
        return found


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("generator_first", [False, True])
@pytest.mark.parametrize("count", [7, 12])
def test_a_gan_trains_both_models_exactly_and_without_a_warning(generator_first, count):
    gan = Gan()
    for _ in range(3):
        batch = next(iter(gan.loop.loader))
        for is_generators in (generator_first, not generator_first):
            if is_generators:
                labels = torch.zeros_like(batch[1])[:count]
                loss = F.cross_entropy(copy.deepcopy(gan.loop.model)(gan.fakes(count)), labels)
                wanted = flat(torch.autograd.grad(loss, [*gan.generator.parameters()]))
                torch.testing.assert_close(gan.train_generator(lambda: gan.fakes(count), labels), wanted)
            else:
                torch.testing.assert_close(clipped_sum(gradients_alone(gan.loop.case), 0.1), gan.loop.step(batch))


def test_fakes_that_are_not_detached_give_the_generator_nothing_of_the_critics_loss():
    gan = Gan()
    wanted = clipped_sum(gradients_alone(gan.loop.case), 0.1)
    gan.loop.case.loss = lambda m, b: F.softplus(-m(b[0])).mean() + F.softplus(m(gan.fakes(12))).mean()
    torch.testing.assert_close(gan.loop.step(), wanted)
    assert gan.generator.weight.grad is None


def test_a_fixed_number_of_fakes_is_refused_by_name():
    gan = Gan()
    gan.loop.case.loss = lambda m, b: m(gan.fakes(7).detach()).mean() - m(b[0]).mean()
    with pytest.raises(PrivacyError, match=r"^One call [^.]*\. [^.]*as many fakes as the batch has records, len\(x\)"):
        gan.loop.step()


def test_a_generator_that_gets_the_private_batch_is_refused_or_warned_of():
    gan = Gan()
    x, y = batch = next(iter(gan.loop.loader))
    with pytest.raises(PrivacyError, match="inputs and labels that you draw"):
        gan.train_generator(lambda: gan.generator(x[:, :2]), torch.zeros_like(y))
    with pytest.raises(PrivacyError, match="inputs and labels yourself"):
        gan.train_generator(lambda: gan.fakes(12), y)
    gan.train_generator(lambda: gan.fakes(12), torch.zeros_like(y))
    gan.loop.step(batch)
    with pytest.warns(UserWarning, match="ε doesn't cover it"):
        gan.train_generator(lambda: gan.generator(x[:, :2]), torch.zeros_like(y))


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("hide", [Variable, torch.tensor])
def test_a_generator_that_gets_the_batch_by_a_route_that_is_not_followed_is_refused(hide):
    (gan := Gan()).generator = nn.Linear(5, 5).double()
    x, y = next(iter(gan.loop.loader))
    with pytest.raises(PrivacyError, match="inputs and labels that you draw"):
        gan.train_generator(lambda: gan.generator(hide(x)), torch.zeros_like(y))


def two_optimizers(model):
    return [torch.optim.SGD(model[0].parameters(), 0.5, momentum=0.9), torch.optim.Adam(model[2].parameters(), 0.01)]


@pytest.mark.parametrize("kind", [Loop, Steps])
def test_two_optimizers_share_one_clip_and_one_charge_and_resume(kind):
    case = mlp()
    twin = copy.deepcopy(case.model)
    plain, own = two_optimizers(twin), two_optimizers(case.model)
    run = kind.of(case, optimizer=own, max_grad_norm=0.1)
    for step in range(4):
        if step == 2:
            stored, case.model = copy.deepcopy(run.optimizer.state_dict()), copy.deepcopy(case.model)
            run = kind.of(case, optimizer=(own := two_optimizers(case.model)), max_grad_norm=0.1)
            run.optimizer.load_state_dict(stored)
        mean = clipped_sum(gradients_alone(case, twin), 0.1) / 12
        for parameter, part in zip(twin.parameters(), mean.split([p.numel() for p in twin.parameters()]), strict=True):
            parameter.grad = part.view_as(parameter)
        for optimizer in plain:
            optimizer.step()
        run.step()
        torch.testing.assert_close(run.weights, flat(twin.parameters()))
        for first, _ in (plain, own):
            first.param_groups[0]["lr"] /= 2
    assert sum(steps for *_, steps in run.engine.accountant.history) == 4


def test_a_call_for_each_of_two_optimizers_is_refused_with_the_remedy():
    case = mlp()
    first, second = (Loop.of(case, optimizer=one) for one in two_optimizers(case.model))
    with pytest.raises(PrivacyError, match=r"optimizer=\[first, second\]"), warnings.catch_warnings(action="ignore"):
        first.step()
    loop = Loop.of(case, optimizer=(both := two_optimizers(case.model)), engine=second.engine)
    classify(loop.model, next(iter(loop.loader))).backward()
    with pytest.raises(PrivacyError, match="Step the one that make_private returned"):
        both[1].step()
    with pytest.raises(PrivacyError, match="in two of the optimizers"):
        Loop.of(case, optimizer=[both[0], torch.optim.SGD(case.model.parameters(), 0.1)])


@pytest.mark.filterwarnings("error")
def test_steps_on_public_data_are_ordinary_free_and_stated():
    case, public = mlp(), mlp().collate(mlp().records)
    loop = Loop.of(case, max_grad_norm=0.1)
    assert problems(loop) == []
    for _ in range(2):
        torch.testing.assert_close(clipped_sum(gradients_alone(case), 0.1), loop.step())
        twin = copy.deepcopy(loop.model)
        wanted = loop.weights - 0.1 * flat(torch.autograd.grad(classify(twin, public), [*twin.parameters()]))
        with loop.optimizer.public():
            classify(loop.model, public).backward()
            loop.optimizer.step()
        torch.testing.assert_close(loop.weights, wanted)
    assert (loop.engine.accountant.history, marks(loop)["model"]) == ([(0.0, 1.0, 2)], "public")


def test_a_private_batch_is_refused_in_a_public_block_and_public_data_outside_one():
    loop, public = Loop.of(mlp()), mlp().collate(mlp(5).records)
    with pytest.raises(PrivacyError, match=r"optimizer\.public"), pytest.warns(UserWarning, match="no gradient"):
        loop.step(public)
    x, y = next(iter(loop.loader))
    for is_spent in (False, True):
        for given in (x, 2 * x):
            with loop.optimizer.public(), pytest.raises(PrivacyError, match="only public data"):
                loop.model(given)
        if not is_spent:
            loop.step([x, y])
    classify(loop.model, next(iter(loop.loader))).backward()
    with pytest.raises(PrivacyError, match="under way"), loop.optimizer.public():
        pass


@pytest.mark.parametrize("holds_batch", [False, True])
def test_a_public_block_before_the_first_step_is_stated_if_the_loop_held_a_batch(holds_batch):
    loop = Loop.of(mlp())
    batch = next(iter(loop.loader)) if holds_batch else None
    with loop.optimizer.public():
        pass
    loop.step(batch)
    assert marks(loop)["model"] == ("public" if holds_batch else "checked")


def test_frozen_batch_norm_is_the_remedy_that_the_refusal_names():
    case = FAST["batch norm on fixed statistics"]()
    case.model.train()
    with pytest.raises(PrivacyError, match="freeze_batch_norm"):
        Loop.of(case)
    freeze_batch_norm(case.model).train()
    assert_exact(case, steps=1)


@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
def test_a_trained_model_exports_and_becomes_ordinary():
    loop, x = Loop.of(mlp()), torch.randn(3, 5).double()
    loop.step()
    model = loop.model.eval()
    for exported in (torch.export.export(model, (x,)).module(), torch.jit.script(model), torch.jit.trace(model, x)):
        torch.testing.assert_close(exported(x), model(x))
    assert problems(loop) == []
    loop.step()
    assert to_standard_module(model) is model
    assert all(
        vars(one).keys() == vars(two).keys() for one, two in zip(model.modules(), mlp().model.modules(), strict=True)
    )
    model.zero_grad()
    model(x).sum().backward()
    assert model[2].bias.grad.tolist() == [3, 3, 3]
    torch.save(model, saved := io.BytesIO())
    assert b"privacy" not in saved.getvalue()
    with pytest.raises(PrivacyError, match="Call make_private"):
        loop.step()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_with_offsets_take_the_fast_path(mode):
    def collate(records):
        ids, lengths = [one for one, _ in records], torch.tensor([0, *(len(one) for one, _ in records)])
        return torch.cat(ids), lengths.cumsum(0)[:-1], torch.tensor([y for _, y in records])

    def forward(m, ids, offsets):
        return m.head(m.bag(ids, offsets, ids / 9.0 * torch.ones(1).double() if mode == "sum" else None))

    model = Net(forward, bag=nn.EmbeddingBag(9, 4, mode=mode, padding_idx=2), head=nn.Linear(4, 3)).double()
    records = [(torch.randint(9, (2 + i % 4,)), i % 3) for i in range(8)]
    loop = assert_exact(Case(model, records, collate=collate), steps=2)
    assert "no rule" not in str(loop.engine.validate(loop.model, loop.loader, classify))


def sorted_by_length(where, dropout=0.0):
    def forward(m, x, lengths=None):
        return m.head(m.drop(m.rnn(x if lengths is None else pack_padded_sequence(x, lengths, True))[1][-1]))

    def collate(records):
        xs, ys = zip(*sorted(records, key=lambda record: -len(record[0])), strict=True)
        padded = torch.stack([F.pad(x, (0, 0, 0, 4 - len(x))) for x in xs])
        given = [padded, torch.tensor([*map(len, xs)])] if where == "forward" else [pack_sequence(xs)]
        return [*given, torch.tensor(ys)]

    model = Net(forward, rnn=nn.GRU(3, 4, 2, dropout=dropout), drop=nn.Dropout(dropout), head=nn.Linear(4, 3)).double()
    return Case(model, [(torch.randn(1 + i * 3 % 4, 3).double(), i % 3) for i in range(7)], collate=collate)


@pytest.mark.parametrize(("where", "dropout"), [("forward", 0.0), ("forward", 0.3), ("collate_fn", 0.0)])
def test_a_collator_that_sorts_by_length_passes_and_hides_no_coupling(where, dropout):
    loop = Loop.of(case := sorted_by_length(where, dropout), max_grad_norm=0.1)
    assert problems(loop) == []
    wanted, found = clipped_sum(gradients_alone(case), 0.1), loop.step()
    assert dropout or found.allclose(wanted)
    assert set(marks(loop).values()) == {"checked"}
    plain = case.collate
    for change in [
        {"collate": lambda some: [*plain(some)[:-1], torch.tensor([y for _, y in some])]},
        {"loss": by_rank},
    ]:
        coupled = Loop.of(dataclasses.replace(sorted_by_length(where, dropout), **change))
        assert [one.kind for one in problems(coupled)] == ["problem"]


def by_rank(model, batch):
    losses = F.cross_entropy(model(*batch[:-1]), batch[-1], reduction="none")
    return (losses * torch.linspace(1, 1.1, len(losses))).mean()


@pytest.mark.parametrize("generator_first", [False, True])
@pytest.mark.parametrize("follows_batch", [False, True])
def test_a_generator_that_gets_the_batchs_size_is_warned_of_and_reported(generator_first, follows_batch):
    gan = Gan(batch_size=4, noise_multiplier=1.0, insecure_noise_seed=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for batch in (batch for _ in range(3) for batch in gan.loop.loader):
            labels = torch.zeros(len(batch[0]) if follows_batch else 4).long()
            train = functools.partial(gan.train_generator, functools.partial(gan.fakes, len(labels)), labels)
            for part in [train, functools.partial(gan.loop.step, batch)][:: 1 if generator_first else -1]:
                part()
    assert any("a fixed number of new fakes" in str(one.message) for one in caught) == follows_batch
    (line,) = gan.loop.engine.accountant.state_dict()["ledger"]["entries"][0]["settings"].values()
    assert ("ε doesn't cover it" if follows_batch else "only if it saw nothing") in line


@pytest.mark.parametrize("where", ["forward", "collate_fn"])
def test_dropout_on_packed_rows_is_not_taken_for_mixing_and_hides_none(where):
    for pool, kinds in [(lambda h: h, []), (lambda h: h - h.mean(0).detach(), ["problem"])]:
        case = sequences(functools.partial(nn.GRU, num_layers=2, dropout=0.3), where, pool)
        assert [one.kind for one in problems(Loop.of(case))] == kinds
