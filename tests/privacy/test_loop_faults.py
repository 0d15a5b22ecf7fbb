"""What an unchanged loop can do around its model. Each is refused, or leaves its mark in the report."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.loops import Case, Loop, Steps, assert_exact, marks, mlp
from support.zoo import Net, net, stack
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from privacy import BatchMemoryManager, DiSK, PrivacyError

pytestmark = pytest.mark.filterwarnings("ignore:Another PrivacyEngine")


def validated(case, **options):
    loop = Loop.of(case, noise_multiplier=1.0, **options)
    assert [one for one in loop.engine.validate(loop.model, loop.loader, case.loss) if one.kind == "problem"] == []
    return loop


def with_dropout(count=40):
    case = stack(nn.Linear(5, 9), nn.Dropout(), shape=(5,))
    case.records = mlp(count).records
    return case


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [mlp, with_dropout])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"denoiser": DiSK(0.5)},
        {"denoiser": DiSK(0.6, 0.3)},
        {"user_ids": [*range(20)] * 2},
        {"clipping": "automatic"},
    ],
    ids=str,
)
def test_a_sound_loop_passes_every_comparison(make, options):
    loop = validated(make(40), batch_size=12, **options)
    for batch in (batch for _ in range(9) for batch in loop.loader):
        loop.optimizer.step(lambda: loop.case.loss(loop.model, batch).backward())  # noqa: B023
    assert set(marks(loop).values()) == {"checked"}


def test_a_comparison_changes_no_result_of_a_split_batch():
    def weights(validates):
        torch.manual_seed(0)
        loop = (validated if validates else lambda *a, **k: Loop.of(*a, noise_multiplier=1.0, **k))(
            mlp(), insecure_noise_seed=1
        )
        with BatchMemoryManager(data_loader=loop.loader, max_physical_batch_size=5, optimizer=loop.optimizer) as parts:
            for batch in [*parts, *parts]:
                loop.case.loss(loop.model, batch).backward()
                loop.optimizer.step()
        return loop.weights

    torch.testing.assert_close(weights(True), weights(False))


@pytest.mark.parametrize("make", [mlp, with_dropout])
def test_a_coupling_that_starts_at_the_real_batch_size_is_refused(make):
    case = make(40)
    case.loss = lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction="none").topk(min(20, len(b[0]))).values.mean()
    loop = validated(case)
    for message in ("in a batch of 40", "couples examples"):
        with pytest.raises(PrivacyError, match=message):
            loop.step()
    assert not loop.engine.accountant.history


def test_a_coupling_that_starts_later_voids_the_run():
    case, share = mlp(), [0.0]
    case.loss = lambda m, b: F.mse_loss(m(b[0])[:, 0], b[0][:, 0] - share[0] * b[0][:, 0].max())
    loop = validated(case)
    loop.epochs(5)
    share[0] = 9.0
    with pytest.raises(PrivacyError, match="couples"):
        loop.epochs(16)
    assert loop.engine.report(1e-5).epsilon is None


@pytest.mark.parametrize("make", [mlp, with_dropout])
def test_a_loop_that_changes_its_targets_is_not_what_was_validated(make):
    loop = validated(make(12))
    x, y = next(iter(loop.loader))
    with pytest.warns(UserWarning, match="aren't those of the loss"):
        loop.step([x, y.copy_((y + y.max()) % 3)])
    assert marks(loop)["loss"] == "differs"


def test_a_memory_bank_that_the_loop_fills_leaves_the_loss_unchecked():
    case, bank = mlp(), [torch.randn(4, 3).double()]
    case.loss = lambda model, batch: (model(batch[0]) @ bank[0].T).logsumexp(1).mean()
    loop = validated(case)
    loop.step(batch := next(iter(loop.loader)))
    bank[0] = batch[0][:4, :3]
    with pytest.warns(UserWarning, match="memory bank"):
        loop.step()
    assert marks(loop)["loss"] == "drifts"


def test_a_state_that_the_model_carries_leaves_it_unchecked():
    def forward(m, x):
        output = m.head(x + 0 * m.state[:1])
        m.state = x.detach() * 2
        return output

    case = net(forward, 6)
    case.model.state = torch.zeros(1, 6).double()
    loop = Loop.of(case, noise_multiplier=1.0)
    loop.step()
    with pytest.warns(UserWarning, match="earlier batch"):
        loop.step()
    assert marks(loop)["model"] == "carried"


def test_a_write_in_any_forward_pass_is_undone_and_one_by_the_loop_is_noted():
    def forward(m, x):
        if m.writes:
            m.alias[0] = x[0]
        return m.head(x)

    case = net(forward, 6)
    case.model.alias, case.model.writes = case.model.head.weight.data, False
    loop = Loop.of(case, noise_multiplier=1.0)
    loop.epochs(5)
    before, case.model.writes = loop.weights, True
    with pytest.raises(PrivacyError, match=r"changed head\.weight"):
        loop.step()
    assert (loop.weights.equal(before), marks(loop)["model"]) == (True, "checked")
    case.model.writes = False
    case.model.alias.clamp_(-0.01, 0.01)
    with pytest.warns(UserWarning, match="outside optimizer"):
        loop.step()
    assert marks(loop)["model"] == "rewritten"


@pytest.mark.parametrize(
    "after", [lambda mean: (mean - 9).abs(), lambda mean: mean.clamp(max=99), lambda mean: mean + (mean - 99).relu()]
)
@pytest.mark.parametrize("inside", [False, True])
def test_a_kink_after_the_mean_is_refused_even_while_it_is_idle(after, inside):
    case = net(lambda m, x: after(m.head(x).square().mean()) if inside else m.head(x), 6)
    case.loss = lambda model, batch: model(batch[0]) if inside else after(model(batch[0]).square().mean())
    with pytest.raises(PrivacyError, match="pools several"):
        Loop.of(case).step()


def test_a_kink_on_each_examples_own_term_is_exact_and_one_nan_switches_off_no_other():
    case = mlp()
    case.loss = lambda m, b: torch.stack([(row.square().mean() - 0.1).abs() for row in m(b[0])]).mean()
    assert_exact(case)
    case.records[0][0][0], case.loss = torch.nan, lambda m, b: m(b[0]).square().mean().nan_to_num()
    assert_exact(case)


def test_mixing_in_16_bits_is_refused_or_left_undecided():
    case = net(lambda m, x: m.head(x / x.abs().mean().detach() ** 0.1), 6)
    case.model.float()
    case.records = [(x.float() * (1 + index), y) for index, (x, y) in enumerate(case.records)]
    loop = Loop.of(case, noise_multiplier=1.0)
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(PrivacyError, match="mixed"):
        loop.step()
    case.model.bfloat16()
    case.model.function = lambda m, x: m.head((x / x.abs().mean().detach() ** 0.02).bfloat16())
    (loop := Loop.of(case, noise_multiplier=1.0)).step()
    assert marks(loop)["model"] == "undecided"


def test_what_validate_found_of_the_model_voids_the_run_until_it_is_mended():
    case = net(lambda m, x: m.head(x - m.share * x.mean(0)), 6)
    case.model.share, loop = 0.0, Loop.of(case, noise_multiplier=1.0)
    loop.step()
    case.model.share = 1.0
    assert [one.kind for one in loop.engine.validate(loop.model, loop.loader, case.loss)] == ["problem"]
    assert loop.engine.report(1e-5).epsilon is None
    with pytest.raises(PrivacyError, match="validate again"):
        loop.step()
    case.model.share = 0.0
    assert loop.engine.validate(loop.model, loop.loader, case.loss) == []
    loop.step()
    assert loop.engine.report(1e-5).epsilon is None


def test_two_batches_in_one_step_are_refused_or_noted():
    case = net(lambda m, *inputs: m.head(sum(inputs)), 6)
    loop = Loop.of(case, noise_multiplier=1.0, batch_size=4, poisson_sampling=False)
    pairs = zip(loop.loader, loop.loader, strict=True)
    (x, y), (other, _) = next(pairs)
    with pytest.raises(PrivacyError, match="two batches"):
        loop.model(x, other)
    with pytest.warns(UserWarning, match="drew two"):
        loop.step([x, (y + other[:, 0].long()) % 3])
    assert marks(loop)["sampling"] == "skipped"


def test_only_a_tensor_with_rows_of_its_own_gets_a_gradient_and_only_from_one_batch():
    loop = Loop.of(mlp(5), noise_multiplier=1.0)
    shared, own = torch.zeros(5, requires_grad=True), torch.zeros(5, 5, requires_grad=True)

    def step():
        x, y = next(iter(loop.loader))
        loop.step([x + shared + own, y])

    with pytest.warns(UserWarning, match="outside the model"):
        step()
    assert (shared.grad, bool(own.grad.all())) == (None, True)
    with pytest.warns(UserWarning, match="outside the model"), pytest.raises(PrivacyError, match="anew for each"):
        step()
    assert loop.engine.report(1e-5).epsilon is None


@pytest.mark.parametrize("kind", [Loop, Steps])
def test_one_big_graph_is_refused_and_row_numbers_are_warned_of(kind):
    from torch_geometric.nn import SAGEConv

    features, records = torch.randn(30, 6), list(TensorDataset(torch.arange(30), torch.randint(3, (30,))))
    edges = torch.randint(30, (2, 60))
    by_layer = Net(lambda m, nodes: m.conv(features, edges)[nodes], conv=SAGEConv(6, 3))
    by_hand = Net(lambda m, nodes: m.head(m.adjacency @ features)[nodes], head=nn.Linear(6, 3))
    by_hand.adjacency = torch.rand(30, 30)
    for model in (by_layer, by_hand):
        with pytest.raises(PrivacyError, match=r"node-level.*fit_edge_private.*data\.task=nodes"):
            kind.of(Case(model, records))
    with pytest.warns(UserWarning, match="row numbers"):
        run = kind.of(Case(Net(lambda m, rows: m.head(features[rows]), head=nn.Linear(6, 3)), records))
    run.step()
    assert marks(run)["model"] == "indexed"


def test_an_assignment_takes_effect_or_is_refused():
    loop = Loop.of(mlp(), noise_multiplier=1.0)
    before, loop.optimizer.param_groups = loop.weights, [group | {"lr": 0.0} for group in loop.optimizer.param_groups]
    loop.step()
    assert loop.weights.equal(before)
    history = loop.engine.accountant.history
    edits = [
        lambda: setattr(loop.optimizer, "expected_batch_size", 3),
        lambda: setattr(loop.optimizer, "secure_mode", True),
        history.pop,
        lambda: history.__setitem__(0, (1.0, 0.2, 100)),
        lambda: setattr(loop.engine.accountant, "history", []),
        lambda: setattr(loop.engine, "accountant", None),
    ]
    for edit in edits:
        with pytest.raises((PrivacyError, AttributeError)):
            edit()
    assert history == [(1.0, 1.0, 1)]


def noisy_collator(records):
    x, y = default_collate(records)
    return x + torch.randn_like(x), y


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "changes",
    [
        {"collate": noisy_collator},
        {"loss": lambda m, b: F.cross_entropy(m(b[0] + torch.randn_like(b[0])), b[1])},
        {"loss": lambda m, b: F.cross_entropy(m(b[0]) + torch.tensor(np.random.default_rng().random(3)), b[1])},
    ],
)
def test_a_sound_loop_that_draws_at_random_is_not_taken_for_a_coupled_one(changes):
    loop = validated(replace(mlp(40), **changes))
    loop.epochs(5)
    assert marks(loop)["loss"] in ("unchecked", "uncompared")


def test_a_random_layer_hides_no_coupling_that_only_training_mode_has():
    def loss(model, batch):
        each = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return each.topk(min(20, len(each)) if model.training else len(each)).values.mean()

    jitter = Net(lambda m, x: x + 1e-3 * torch.randn_like(x) if m.training else x)
    loop = validated(Case(nn.Sequential(jitter, mlp().model), mlp(40).records, loss))
    with pytest.raises(PrivacyError, match="in a batch of 40"):
        loop.step()


def test_dropout_in_attention_and_in_forward_is_compared_too():
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    loop = validated(net(lambda m, x: m.head(F.dropout(m.a(x).mean(1), 0.2, m.training)), 4, 6, a=layer))
    loop.step()
    assert set(marks(loop).values()) == {"checked"}
