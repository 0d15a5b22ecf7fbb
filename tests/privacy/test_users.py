"""Users with several records as the unit."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.loops import Loop, clipped_sum, flat, gradients_alone, labelled, mlp, trainable
from support.zoo import FAST, SLOW, net
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from privacy import PrivacyEngine, PrivacyError


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", [*list(FAST)[::4], "gpt2", next(iter(SLOW))])
def test_a_users_records_share_one_clip(name, split):
    case = (FAST | SLOW)[name]()
    ids = [("ann", "bo", "ann", "cy", "ann", "bo", "di")[index % 7] for index in range(len(case.records))]
    each = list(zip(ids, gradients_alone(case), strict=True))
    users = [[parts for owner, parts in each if owner == user] for user in set(ids)]
    means = [[sum(part) / len(records) for part in zip(*records, strict=True)] for records in users]
    bound = float(torch.stack([flat(parts).norm() for parts in means]).median())
    loop = Loop.of(case, batch_size=4, user_ids=ids, max_grad_norm=bound, lr=0.0)
    for _ in range(2):
        for batch in loop.loader.split(2 if split else 4):
            case.loss(loop.model, batch).backward()
            loop.optimizer.step()
        found = 4 * flat(p.grad for p in trainable(loop.model))
        torch.testing.assert_close(found, clipped_sum(means, bound), atol=1e-6 * bound, rtol=1e-6)


def test_users_are_sampled_whole_and_accounted_as_users():
    case, ids = mlp(60), torch.arange(60) // 3
    case.records = [(torch.full((5,), float(user)).double(), y) for user, (_, y) in zip(ids, case.records, strict=True)]
    loop = Loop.of(case, batch_size=10, user_ids=ids, noise_multiplier=2.0, insecure_noise_seed=1)
    counts = torch.stack([x[:, 0].long().bincount(minlength=20) for _ in range(100) for x, _ in loop.loader])
    assert set(counts.unique().tolist()) == {0, 3}
    assert float((counts > 0).double().mean()) == pytest.approx(0.5, abs=0.03)
    loop.epochs(1)
    assert loop.engine.accountant.history == [(2.0, 0.5, 2)]
    assert "all the records of any one person" in str(loop.engine.report(1e-5))
    with pytest.raises(PrivacyError, match="don't compose"):
        Loop.of(mlp(), engine=loop.engine)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"user_ids": [1, 2]}, "one id for each"),
        ({"user_ids": [None, *range(11)]}, "missing"),
        ({"user_ids": [torch.nan, *range(11)]}, "missing"),
        ({"user_ids": ["1", *range(11)]}, "mixes text"),
        ({"user_ids": [1, 1.0, 2, 2.0] * 3}, "the 2 users"),
        ({"user_ids": [0, 1] * 6}, "the 2 users"),
        ({"user_ids": range(12), "poisson_sampling": False}, "poisson_sampling"),
    ],
)
def test_bad_user_ids(options, cause):
    with pytest.raises(PrivacyError, match=cause):
        Loop.of(mlp(), batch_size=4, **options)


@pytest.mark.parametrize("where", ["collate_fn", "as the loader gave it"])
def test_sorting_the_records_of_users_is_refused(where):
    case, plain = mlp(), mlp().collate
    if where == "collate_fn":
        case.collate = lambda records: plain(sorted(records, key=lambda record: float(record[0][0])))
    else:
        case.loss = lambda model, batch: F.cross_entropy(model(batch[0].flip(0)), batch[1].flip(0))
    with pytest.raises(PrivacyError, match=where):
        Loop.of(case, batch_size=4, user_ids=torch.arange(12) % 4).step()


def step_on_users(case, **options):
    return Loop.of(case, batch_size=4, user_ids=torch.arange(len(case.records)) % 4, **options).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (x[order := torch.randperm(len(x))], y[order]),
        lambda x, y: (x[order := y.argsort(stable=True)], y[order]),
        lambda x, y: (x * (torch.rand_like(x) > 0.1), y),
    ],
    ids=["shuffled", "one record moved by a stable sort", "masked at random"],
)
def test_a_collate_fn_that_hides_the_order_is_refused(change):
    case, plain = mlp(40), mlp().collate
    case.records = [(x, torch.tensor(int(index != 8))) for index, (x, _) in enumerate(case.records)]
    case.collate = lambda records: change(*plain(records))
    with pytest.raises(PrivacyError, match="in the order it got them"):
        step_on_users(case)


def test_a_data_set_that_fetches_in_its_own_order_changes_nothing():
    class Sorting(list):
        def __getitems__(self, indices):
            return [self[index] for index in sorted(indices)]

    case = mlp()
    expected = step_on_users(copy.deepcopy(case))
    case.records = Sorting(case.records)
    torch.testing.assert_close(step_on_users(case), expected)


@pytest.mark.parametrize("maker", ["the loop", "collate_fn"])
def test_a_collate_fn_may_pop_and_a_shared_mask_may_be_as_long_as_the_batch(maker):
    def collate(records):
        y = torch.stack([record.pop("y") for record in records])
        return torch.stack([record["x"] for record in records]), None if maker == "the loop" else mask.clone(), y

    class Fresh(list):
        def __getitem__(self, index):
            return dict(zip("xy", super().__getitem__(index), strict=True))

    case, mask = net(lambda m, x, mask: m.head((mask @ x).mean(1)), 12, 6), torch.ones(12, 12).tril().double()
    case.records, case.collate = Fresh(labelled(torch.randn(12, 12, 6))), collate
    case.loss = lambda model, b: F.cross_entropy(model(b[0], mask if b[1] is None else b[1]), b[2])
    assert step_on_users(case).norm() > 0
    assert PrivacyEngine().validate(case.model, DataLoader(case.records, collate_fn=case.collate), case.loss) == []


@pytest.mark.parametrize("sorts", [False, True])
def test_packed_sequences_are_accepted_in_the_order_of_their_records(sorts):
    def collate(records):
        records = sorted(records, key=lambda one: -len(one[0])) if sorts else records
        return pack_sequence([x for x, _ in records], enforce_sorted=sorts), torch.stack([y for _, y in records])

    case = net(lambda m, packed: m.head(m.cell(packed)[1][0]), 6)
    case.model.cell, case.collate = torch.nn.GRU(2, 6).double(), collate
    case.records = [(torch.randn(size, 2).double(), torch.tensor(size % 3)) for size in (3, 5, 2, 7, 4, 6)]
    each = gradients_alone(case)
    means = [[sum(part) / 3 for part in zip(*each[user::2], strict=True)] for user in range(2)]
    loop = Loop.of(case, batch_size=2, user_ids=[0, 1] * 3, max_grad_norm=0.01)
    if sorts:
        with pytest.raises(PrivacyError, match="enforce_sorted"):
            loop.step()
    else:
        torch.testing.assert_close(loop.step(), clipped_sum(means, 0.01))
