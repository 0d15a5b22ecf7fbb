"""Batches are drawn as they are accounted, and a step needs a fresh one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from support.loops import Case, Loop, clipped_sum, gradients_alone, mlp
from support.zoo import FAST, graphs
from torch import nn
from torch.utils import data

from privacy import BatchMemoryManager, PrivacyEngine, PrivacyError
from privacy.accounting import accountant
from privacy.accounting.events import Event
from privacy.core.randomness import Source


def numbered(count):
    return Case(nn.Linear(1, 3), [(torch.tensor([float(i)]), 0) for i in range(count)])


def membership(loop, epochs, count):
    rows = [batch[0][:, 0].long() for _ in range(epochs) for batch in loop.loader]
    return np.array([np.bincount(row, minlength=count) for row in rows])


@pytest.mark.parametrize("secure", [False, True])
def test_each_record_joins_each_batch_independently(secure):
    joined = membership(Loop.of(numbered(100), batch_size=30, engine=PrivacyEngine(secure_mode=secure)), 400, 100)
    assert joined.shape == (1600, 100)
    assert joined.max() == 1
    assert stats.binomtest(int(joined.sum()), joined.size, 0.3).pvalue > 1e-7
    assert np.abs(joined.mean(0) - 0.3).max() < 0.075
    assert joined.sum(1).var() == pytest.approx(21, rel=0.22)
    assert abs(np.corrcoef(joined[1:].ravel(), joined[:-1].ravel())[0, 1]) < 0.015


@pytest.mark.parametrize("secure", [False, True])
def test_a_shuffle_holds_each_record_once(secure):
    loop = Loop.of(numbered(50), batch_size=8, poisson_sampling=False, engine=PrivacyEngine(secure_mode=secure))
    first, second = membership(loop, 1, 50), membership(loop, 1, 50)
    assert (first.sum(0) == 1).all()
    assert (first != second).any()


def test_a_loader_of_length_93_keeps_its_length_and_rate():
    loop = Loop.of(numbered(185), batch_size=2, noise_multiplier=1.0)
    assert len(loop.loader) == len(loop.epochs(1)) == 93
    assert loop.engine.get_epsilon(1e-5) == accountant.epsilon([Event(2 / 185, 1.0, 93)], 1e-5).epsilon


def test_a_subset_sampler_trains_and_accounts_on_its_rows():
    case = numbered(100)
    loop = Loop.of(case, loader=data.DataLoader(case.records, 10, sampler=data.SubsetRandomSampler(range(1, 100, 2))))
    assert np.flatnonzero(membership(loop, 40, 100).sum(0)).tolist() == list(range(1, 100, 2))
    assert loop.loader.sample_rate == 0.2


class Stream(data.IterableDataset):
    def __iter__(self):
        yield from numbered(10).records


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (
            lambda rows: data.DataLoader(rows, 4, sampler=data.WeightedRandomSampler([1] * 10, 10)),
            "WeightedRandomSampler",
        ),
        (lambda rows: data.DataLoader(rows, 4, sampler=data.RandomSampler(rows, replacement=True)), "replacement"),
        (lambda rows: data.DataLoader(rows, batch_sampler=[[0, 1], [2]]), "batch sampler"),
        (lambda rows: data.DataLoader(data.Subset(rows, [0, 1, 2, -10]), 2), "more than once"),
        (lambda rows: data.DataLoader(rows, None), "batch_size=None"),
        (lambda rows: data.DataLoader(Stream(), 4), "IterableDataset"),
        (lambda rows: data.DataLoader(graphs([9]), 1), "one graph"),
        (lambda rows: rows, "DataLoader"),
    ],
)
def test_a_loader_that_cannot_be_accounted_is_refused(make, cause):
    case = numbered(10)
    with pytest.raises(PrivacyError, match=cause):
        Loop.of(case, loader=make(case.records))


def with_strings():
    case = mlp()
    case.records = [{"x": x, "y": y, "name": "text"} for x, y in case.records]
    case.loss = lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"])
    return case


@pytest.mark.parametrize("make", [mlp, with_strings, FAST["gcn"], FAST["gpt2"]])
def test_an_empty_batch_is_a_step_of_noise_alone(make, monkeypatch):
    monkeypatch.setattr(Source, "poisson", lambda *_: np.array([], dtype=np.int64))
    loop = Loop.of(make(), batch_size=4)
    assert [float(step.abs().max()) for step in loop.epochs(1)] == [0] * len(loop.loader)
    loop.optimizer.noise_multiplier = 1.0
    assert loop.step().count_nonzero() == len(loop.weights)


def test_the_sum_is_divided_by_the_expected_batch_size(monkeypatch):
    monkeypatch.setattr(Source, "poisson", lambda *_: np.arange(7))
    case = mlp()
    expected = clipped_sum(gradients_alone(case)[:7], 1.0) / 4
    loop = Loop.of(case, batch_size=4, lr=1.0)
    before = loop.weights
    loop.step()
    torch.testing.assert_close(before - loop.weights, expected)


def test_pygs_own_loader_and_worker_processes():
    from torch_geometric.loader import DataLoader

    case = FAST["gcn"]()
    expected = clipped_sum(gradients_alone(case), 1.0)
    loop = Loop.of(case, loader=DataLoader(case.records, 8, shuffle=True, num_workers=1))
    torch.testing.assert_close(loop.epochs(1)[0], expected)


@pytest.mark.filterwarnings("ignore:backward")
def test_the_old_loader_and_a_reused_batch_are_refused():
    case = mlp()
    old = data.DataLoader(case.records, 12)
    loop = Loop.of(case, loader=old)
    with pytest.raises(PrivacyError, match="no fresh batch"):
        loop.step(next(iter(old)))
    loop.step(batch := next(iter(loop.loader)))
    weights = loop.weights
    for stale in (batch, [part.clone() for part in batch], next(iter(old))):
        with pytest.raises(PrivacyError, match="no fresh batch"):
            loop.step(stale)
    assert loop.weights.equal(weights)


def test_a_batch_may_be_moved_and_transformed():
    case = mlp()
    expected = clipped_sum(gradients_alone(case), 1.0)
    loop = Loop.of(case)
    x, y = next(iter(loop.loader))
    torch.testing.assert_close(loop.step([x * 1, y.clone()]), expected)


def test_skipped_batches_are_reported():
    loop = Loop.of(mlp(), batch_size=4, noise_multiplier=1.0)
    batches = iter(loop.loader)
    next(batches)
    with pytest.warns(UserWarning, match="skipped"):
        loop.step(next(batches))
    assert loop.engine.report(1e-5).assumptions[0].status == "unchecked"


def test_gradients_of_two_batches_make_no_step():
    loop = Loop.of(mlp(), batch_size=6)
    batches = iter(loop.loader)
    loop.case.loss(loop.model, next(batches)).backward()
    with pytest.raises(PrivacyError, match="BatchMemoryManager"):
        loop.case.loss(loop.model, next(batches)).backward()
    with pytest.raises(PrivacyError, match="two batches"):
        loop.optimizer.step()


def test_a_split_batch_gives_the_same_steps_at_the_same_cost():
    def train(most):
        torch.manual_seed(0)
        loop = Loop.of(mlp(30), batch_size=10, noise_multiplier=1.0, insecure_noise_seed=1)
        with BatchMemoryManager(
            data_loader=loop.loader, max_physical_batch_size=most, optimizer=loop.optimizer
        ) as parts:
            sizes = []
            for batch in parts:
                loop.optimizer.zero_grad()
                loop.case.loss(loop.model, batch).backward()
                loop.optimizer.step()
                sizes.append(len(batch[0]))
        assert len(sizes) == len(parts)
        assert max(sizes) <= most
        return loop.weights, loop.engine.get_epsilon(1e-5)

    torch.testing.assert_close(train(3), train(30))
