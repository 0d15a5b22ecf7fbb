"""Ways in which examples reach each other unseen. Each is refused, or at least never reported as checked."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.loops import Case, Loop, assert_exact, mlp
from support.zoo import FAST, Net, gnn, graphs, net, stack
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

from privacy import BatchMemoryManager, BudgetExceededError, PrivacyEngine, PrivacyError


def statuses(loop):
    return {one.claim.split()[1]: one.status for one in loop.engine.report(1e-5).assumptions}


def validate(loop, loss=None):
    return [finding.kind for finding in loop.engine.validate(loop.model, loop.loader, loss or loop.case.loss)]


def padded(pool):
    def collate(records):
        return nn.utils.rnn.pad_sequence([ids for ids, _ in records], True), torch.tensor([y for _, y in records])

    records = [(torch.randint(1, 9, (30 if index == 77 else 3,)), index % 3) for index in range(100)]
    model = Net(
        lambda m, ids: m.head(pool(m.table(ids), ids[..., None] != 0)),
        table=nn.Embedding(9, 4, 0),
        head=nn.Linear(4, 3),
    )
    return Loop.of(Case(model, records, collate=collate), noise_multiplier=1.0)


def test_a_padding_row_of_zeros_is_no_mask():
    loop = padded(lambda rows, _: rows.sum(1))
    assert validate(loop) == ["problem"]
    assert not loop.model.table.weight[0].any()


@pytest.mark.parametrize(
    ("pool", "found", "status"),
    [
        (lambda rows, _: rows.mean(1), ["problem"], "unchecked"),
        (lambda rows, mask: (rows * mask).sum(1), [], "checked"),
    ],
)
def test_padding_to_the_longest_is_unchecked_until_validated(pool, found, status):
    loop = padded(pool)
    with pytest.warns(UserWarning, match="padded"):
        loop.step()
    assert statuses(loop)["model"] == "unchecked"
    assert validate(loop) == found
    assert statuses(loop)["model"] == status


def test_a_head_of_zeros_hides_no_mixing():
    case = net(lambda m, x: m.head(x - x.mean(0)), 6)
    nn.init.zeros_(case.model.head.weight)
    with pytest.raises(PrivacyError, match="mixed"):
        Loop.of(case).step()


def test_mixing_that_starts_later_is_refused_at_once():
    case = net(lambda m, x: m.head(x + x.roll(1, 0) if m.mixes else x), 6)
    case.model.mixes, loop = False, Loop.of(case, noise_multiplier=1.0)
    loop.epochs(3)
    case.model.mixes = True
    with pytest.raises(PrivacyError, match="mixed"):
        loop.step()
    assert statuses(loop)["model"] == "checked"


def test_mixing_that_a_later_probe_finds_voids_the_earlier_steps():
    case = net(lambda m, x: m.head(x + m.share * x.roll(1, 0)), 6)
    case.model.share, loop = 0.0, Loop.of(case, noise_multiplier=1.0)
    loop.step()
    case.model.share = 1.0
    with pytest.raises(PrivacyError, match="mixed"):
        loop.epochs(16)
    assert loop.engine.get_epsilon(1e-5) == torch.inf


def mixup(model, batch):
    if not model.training or np.random.rand() < 0.5:
        return F.cross_entropy(model(batch[0]), batch[1])
    share, order = np.random.beta(2, 2), torch.randperm(len(batch[0]))
    return F.cross_entropy(model(share * batch[0] + (1 - share) * batch[0][order]), batch[1])


def test_random_mixup_in_training_mode_voids_a_run_and_its_resumption():
    np.random.seed(0)
    first, second = (Loop.of(Case(mlp().model, mlp().records, mixup), noise_multiplier=1.0) for _ in range(2))
    first.epochs(6)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    for loop in (first, second):
        assert validate(loop) == ["problem"]
        assert loop.engine.report(1e-5).epsilon is None


def test_dropout_is_checked_and_other_randomness_in_part():
    assert validate(Loop.of(stack(nn.Linear(4, 9), nn.Dropout(), shape=(4,)))) == []
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    assert validate(Loop.of(net(lambda m, x: m.head(m.a(x).mean(1)), 4, 6, a=layer))) == []
    assert validate(Loop.of(net(lambda m, x: m.head(x + torch.randn_like(x)), 6))) == ["unchecked"]


def test_a_criterion_vouches_only_for_batches_as_the_loader_gave_them():
    for change, status in ((lambda x: x.float().double(), "checked"), (lambda x: x - x.mean(0), "unchecked")):
        case = mlp()
        case.records = [(x.float().double(), y) for x, y in case.records]
        loop = Loop.of(case, noise_multiplier=1.0)
        assert validate(loop, F.cross_entropy) == []
        x, y = next(iter(loop.loader))
        loop.step([change(x), y])
        assert statuses(loop)["loss"] == statuses(loop)["matches"] == status


def test_validate_seeks_out_a_rare_class():
    def loss(model, batch):
        weights = torch.tensor([1.0, 50.0])[batch[1]]
        return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * weights).sum() / weights.sum()

    records = [(torch.randn(5).double(), int(index == 123)) for index in range(400)]
    assert validate(Loop.of(Case(mlp().model, records, loss))) == ["problem"]


def test_validate_accepts_a_model_with_no_gradient():
    assert validate(Loop.of(net(lambda m, x: 0 * m.head(x), 6))) == []


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    "loss", [lambda z, y: F.mse_loss(z[:, :1], y.double()), lambda z, y: (1 - z[:, :1] + z[:, 0]).relu().mean()]
)
def test_a_loss_over_pairs_is_refused(loss):
    case = mlp()
    case.loss = lambda model, batch: loss(model(batch[0]), batch[1])
    with pytest.raises(PrivacyError, match="each pair"):
        Loop.of(case).step()


def test_a_shared_tensor_outside_the_model_gets_no_gradient_and_an_input_gets_its_own():
    loop, scale = Loop.of(mlp()), torch.ones((), requires_grad=True)
    x, y = next(iter(loop.loader))
    with pytest.warns(UserWarning, match="outside the model"):
        F.cross_entropy(loop.model(x.requires_grad_()) * scale, y).backward()
    assert scale.grad is None
    assert x.grad.any()


def test_a_pass_without_gradients_cannot_store_data_either():
    case = net(lambda m, x: m.head(x - m.mean.copy_(x.mean(0))), 6)
    case.model.register_buffer("mean", torch.zeros(6).double())
    with pytest.raises(PrivacyError, match="changed mean"), torch.no_grad():
        Loop.of(case).model(torch.randn(3, 6).double())


def test_oversampling_by_concatenation_is_refused():
    case = mlp()
    halves = [Subset(case.records, range(6)), Subset(case.records, range(6, 12))]
    assert len(Loop.of(case, loader=DataLoader(ConcatDataset(halves), 4)).loader) == 3
    with pytest.raises(PrivacyError, match="more than once"):
        Loop.of(case, loader=DataLoader(ConcatDataset([*halves, Subset(case.records, [7])]), 4))


def test_a_falling_schedule_cannot_pass_the_budget_within_a_shuffled_epoch():
    loop = Loop.of(mlp(40), batch_size=2, poisson_sampling=False, target_epsilon=3, target_delta=1e-5, epochs=2)

    def train():
        for batch in [*loop.loader, *loop.loader]:
            loop.step(batch)
            loop.optimizer.noise_multiplier *= 0.983

    with pytest.raises(BudgetExceededError):
        train()
    assert loop.engine.get_epsilon(1e-5) <= 3


def test_as_many_node_losses_as_graphs():
    case = gnn(lambda g: g.GCNConv(24, 24), records=graphs([3, 9]))
    case.model.function = FAST["node labels"]().model.function
    case.loss = lambda model, batch: sum(F.cross_entropy(k * model(batch), batch.node_y) for k in (1, 2))
    assert_exact(case)


def test_parts_that_are_copied_one_ahead_are_told_apart():
    loop = Loop.of(mlp(), noise_multiplier=1.0)
    with BatchMemoryManager(
        data_loader=loop.loader, max_physical_batch_size=4, optimizer=loop.optimizer, padded=True
    ) as parts:
        copies = ([part.clone() for part in batch] for batch in parts)
        current = next(copies)
        while current:
            ahead = next(copies, None)
            loop.case.loss(loop.model, current).backward()
            loop.optimizer.step()
            current = ahead
    assert statuses(loop)["matches"] == "checked"


def test_a_second_engine_on_a_trained_model_warns():
    loop = Loop.of(mlp())
    loop.step()
    with pytest.warns(UserWarning, match="Another PrivacyEngine"):
        Loop.of(loop.case, engine=PrivacyEngine())
