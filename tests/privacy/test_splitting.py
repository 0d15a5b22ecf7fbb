"""A split batch takes the passes that it needs. Their number tells its size, so it must stay out of the weights."""

import os

import numpy as np
import pytest
import torch
from support.loops import Case, Loop, classify, marks, mlp
from torch import nn
from torch.utils.data import DataLoader, Dataset

from privacy import PrivacyError
from privacy.accounting.ledger import Sampling
from privacy.tracing.splitting import Splitting


@pytest.mark.filterwarnings("ignore:Each batch gets")
def test_single_records_take_as_many_passes_as_were_drawn():
    loop = Loop.of(mlp(400), batch_size=8)
    draws = [loop.loader.draws.source(x) for x, _ in loop.loader.split(1)]
    assert len(draws) <= 1.01 * sum(len(draw.records) for draw in draws)
    assert sum(draw.place.part == 0 for draw in draws) == 50


def test_the_length_is_right_whether_it_is_asked_before_or_after_each_pass():
    loader = Loop.of(mlp(40), batch_size=8).loader
    before, after = loader.split(2, padded=False), loader.split(2, padded=False)
    for _ in range(4):
        assert len(before) == sum(1 for _ in before)
        assert len(list(after)) == len(after)


def test_the_length_that_lightning_keeps_is_enough_and_not_much_more():
    splitting = Splitting(Sampling("poisson", 8000, 8), 1, 1, padded=False)
    drawn = np.random.default_rng(0).binomial(8000, 1e-3, (200, 1000)).clip(1).sum(1)
    assert drawn.max() < splitting.parts_of_longest_pass(1000) < 1.15 * 8000


@pytest.mark.filterwarnings("ignore")
def test_lightning_takes_every_update_of_every_epoch_with_a_logged_penalty():
    lightning = pytest.importorskip("lightning")

    def penalised(model, batch):
        return classify(model, batch) + model[0].weight.abs().mean()

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            self.log("loss", loss := penalised(self.model, batch), on_epoch=True)
            return loss

        def configure_optimizers(self):
            return loop.optimizer

    loop = Loop.of(mlp(24), batch_size=8, noise_multiplier=1.0)
    assert loop.engine.validate(loop.model, loop.loader, penalised) == []
    (module := Module()).model = loop.model
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(module, loop.loader.split(4, padded=False))
    assert (loop.engine.accountant.history, marks(loop)["sampling"]) == ([(1.0, 1 / 3, 6)], "counted")


def scheduled(padded, counts_parts):
    loop = Loop.of(mlp(16), batch_size=8, noise_multiplier=1.0, insecure_noise_seed=0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(loop.optimizer, 0.9)
    for batch in (parts := loop.loader.split(3, padded=padded)):
        classify(loop.model, batch).backward()
        loop.optimizer.step()
        if counts_parts or not loop.optimizer.step_was_skipped:
            scheduler.step()
    return marks(loop)["sampling"], scheduler.last_epoch, len(parts)


def test_a_schedule_that_counts_parts_is_refused_and_both_remedies_work():
    with pytest.raises(PrivacyError, match="step_was_skipped"):
        scheduled(False, True)
    assert scheduled(False, False)[:2] == ("counted", 2)
    assert scheduled(True, True) == scheduled(None, True) == ("checked", 12, 12)


@pytest.mark.parametrize("has_shaped", [False, True])
def test_a_counted_schedule_voids_the_run_only_if_it_has_shaped_an_update(has_shaped):
    loop = Loop.of(mlp(60), batch_size=30, noise_multiplier=1.0)
    parts = iter(loop.loader.split(4, padded=False))
    if has_shaped:
        while classify(loop.model, next(parts)).backward() or loop.optimizer.step() or loop.optimizer.step_was_skipped:
            pass
        loop.optimizer.param_groups[0]["lr"] /= 2
    classify(loop.model, next(parts)).backward()
    loop.optimizer.step()
    loop.optimizer.param_groups[0]["lr"] /= 2
    with pytest.raises(PrivacyError, match="padded=True"):
        loop.step(next(parts))
    assert loop.engine.get_epsilon(1e-5) == (torch.inf if has_shaped else 0)


def test_batches_are_padded_if_the_length_is_asked_for_and_otherwise_there_is_a_warning():
    loader = Loop.of(mlp(16), batch_size=8).loader
    assert len(parts := loader.split(3)) == sum(1 for _ in parts) == 12
    with pytest.warns(UserWarning, match="step_was_skipped"):
        assert len(pytest.importorskip("tqdm").tqdm(loader.split(1), disable=True)) < 32


class Workers(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([os.getpid(), index])


def test_persistent_workers_outlast_each_pass_and_read_the_records_that_were_drawn():
    loader = DataLoader(Workers(), 2, num_workers=1, persistent_workers=True, prefetch_factor=3)
    loader, workers = Loop.of(Case(nn.Linear(2, 1), []), loader=loader).loader, set()
    for length in (4, 1, 4):  # one pass is left while the worker is ahead
        for _, batch in zip(range(length), loader, strict=False):
            assert batch[:, 1].tolist() == (loader.draws.source(batch).records or [0])
            workers.add(int(batch[0, 0]))
    assert len(workers - {os.getpid()}) == 1


@pytest.mark.filterwarnings("error")
def test_time_major_batches_of_one_length_are_not_taken_for_padded_ones():
    records = list(torch.randn(40, 7, 3))
    case = Case(nn.Linear(3, 1), records, lambda m, x: m(x).square().mean(), lambda rows: torch.stack(rows, 1))
    loop = Loop.of(case, batch_size=10, batch_first=False)
    loop.epochs(1)
    assert marks(loop)["model"] == "checked"
