"""Dropout masks and augmentations must not follow a seed that others may know."""

import itertools
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.loops import Loop, mlp
from support.zoo import net
from torch.utils.data import DataLoader

from privacy import BatchMemoryManager, DiSK, PrivacyError
from privacy.core.sampler import BatchPosition

DRAWS = {"torch": lambda: float(torch.rand(())), "numpy": np.random.rand, "python": random.random}


def seed():
    for one in (random.seed, np.random.seed, torch.manual_seed):
        one(0)


def drawn(where, draw, **options):
    """What `draw` gives at `where` in each of two steps of a seeded script."""

    def at(place, value=None):
        found.extend([draw()] * (place == where))
        return value

    seed()
    found, case, plain = [], net(lambda m, x: m.head(at("forward", x)), 6), mlp().collate
    case.collate = lambda records: at("collate_fn", plain(records))
    loop, steps = Loop.of(case, **options), []
    found.clear()
    for x, y in (batch for _ in range(2) for batch in loop.loader):
        F.cross_entropy(loop.model(at("the loop", x)), y).backward()
        loop.optimizer.step()
        steps.append(found[0])
        found.clear()
    return steps


@pytest.mark.parametrize("library", DRAWS)
@pytest.mark.parametrize("where", ["collate_fn", "the loop", "forward"])
def test_draws_within_a_step_ignore_the_global_seed(where, library):
    assert len({value for _ in range(3) for value in drawn(where, DRAWS[library])}) >= 5


def test_an_insecure_seed_repeats_them():
    first, again, other = (drawn("forward", DRAWS["torch"], insecure_noise_seed=one) for one in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize("denoiser", [None, DiSK(0.7, 0.5)])
def test_seeding_just_before_the_model_is_called_does_not_fix_its_masks(denoiser):
    def closure():
        loop.case.loss(loop.model, batch).backward()

    loop = Loop.of(net(lambda m, x: m.head(F.dropout(x)), 6), lr=0.0, denoiser=denoiser)
    sums = set()
    for batch in (batch for _ in range(3) for batch in loop.loader):  # noqa: B007
        seed()
        loop.optimizer.step(closure)
        sums.add(round(float(loop.model.head.weight.grad.sum(1)[0]), 9))
    assert len(sums) == 3


def test_workers_get_secret_seeds():
    def first_batch():
        seed()
        case = mlp()
        loader = DataLoader(case.records, 12, collate_fn=lambda records: torch.rand(len(records)), num_workers=1)
        return next(iter(Loop.of(case, loader=loader).loader))

    assert not first_batch().equal(first_batch())


@pytest.mark.parametrize("leaves_early", [False, True])
def test_the_scripts_own_draws_go_on_as_if_there_had_been_no_step(leaves_early):
    loop = Loop.of(net(lambda m, x: m.head(F.dropout(x)), 6), batch_size=4)
    seed()
    expected = [draw() for draw in DRAWS.values()]
    seed()
    loop.step() if leaves_early else loop.epochs(2)
    assert [draw() for draw in DRAWS.values()] == expected


def ahead(loader):
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


@pytest.mark.parametrize("batches", [list, ahead, lambda loader: (next(iter(loader)) for _ in range(3))])
def test_the_loops_draws_are_secret_however_it_fetches(batches):
    def run():
        loop, found = Loop.of(mlp(), batch_size=4), set()
        seed()
        for batch in batches(loop.loader):
            found.add(tuple(draw() for draw in DRAWS.values()))
            loop.step(batch)
        return found, [draw() for draw in DRAWS.values()]

    (first, after), (second, _) = run(), run()
    assert len({value for values in first | second for value in values}) == 18
    seed()
    assert after == [draw() for draw in DRAWS.values()]


@pytest.mark.parametrize("order", [1, -1])
def test_two_engines_keep_each_others_draws_secret_and_give_the_generators_back(order):
    def run():
        loops, found = [Loop.of(mlp(), batch_size=6) for _ in range(2)], set()
        seed()
        for batches in zip(*(loop.loader for loop in loops), strict=True):
            for loop, batch in [*zip(loops, batches, strict=True)][::order]:
                found.add(np.random.rand())
                loop.step(batch)
        return found

    assert len(run() | run()) == 8
    assert (torch.initial_seed(), np.random.rand()) == (0, np.random.RandomState(0).rand())


def test_a_collator_that_seeds_torch_leaves_nothing_behind():
    def collate(records):
        torch.manual_seed(np.random.randint(2**31))
        return plain(records)

    case = mlp()
    plain, case.collate = case.collate, collate
    seed()
    Loop.of(case, batch_size=4).epochs(1)
    assert (torch.initial_seed(), np.random.rand()) == (0, np.random.RandomState(0).rand())


def test_an_unused_batch_does_not_undo_a_later_seed():
    unused = Loop.of(mlp())
    next(iter(unused.loader))
    loop = Loop.of(mlp())
    seed()
    loop.epochs(1)
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_seeding_before_the_loop_changes_a_batch_is_warned_of():
    loop = Loop.of(mlp())
    x, y = next(iter(loop.loader))
    seed()
    with pytest.warns(UserWarning, match="Seed once"):
        loop.step((x + torch.randn_like(x), y))


def test_all_of_torchs_state_is_secret_and_not_32_bits_of_it():
    next(iter(Loop.of(mlp()).loader))
    found = torch.randint(2**62, (4,))
    torch.manual_seed(torch.initial_seed())
    assert not set(found.tolist()) & set(torch.randint(2**62, (100,)).tolist())


def from_a_thread(loader):
    def fetch():
        for batch in loader:
            waiting.put(batch)
        waiting.put(None)

    waiting = queue.Queue(1)
    threading.Thread(target=fetch, daemon=True).start()
    return iter(waiting.get, None)


def test_a_thread_that_fetches_during_a_step_draws_in_secret():
    def collate(records):
        if threading.current_thread() is not threading.main_thread():
            stepped.acquire()  # so that each later fetch spans the step on the batch before it
            found.extend(draw() for draw in DRAWS.values())
        return plain(records)

    case, stepped, found = mlp(), threading.Semaphore(1), []
    plain, case.collate = case.collate, collate
    loop = Loop.of(case, batch_size=4)
    seed()
    public = [draw() for _ in range(100) for draw in DRAWS.values()]
    seed()
    with pytest.warns(UserWarning, match="num_workers"):  # noqa: PT031
        for batch in from_a_thread(loop.loader):
            loop.step(batch)
            stepped.release()
    assert len(found) == 9
    assert not set(found) & set(public)
    assert [draw() for draw in DRAWS.values()] == public[:3]


def test_a_thread_that_fetches_leaves_torchs_masks_alone_and_hides_the_other_generators():
    loop = Loop.of(mlp(), batch_size=4)
    batches = iter(loop.loader)
    next(batches)
    before = torch.get_rng_state()
    np.random.seed(0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, batches).result()
    assert torch.get_rng_state().equal(before)
    assert np.random.rand() != np.random.RandomState(0).rand()


@pytest.mark.parametrize("poisson", [False, True])
def test_a_loop_that_fetches_ahead_may_transform_batches_of_equal_size(poisson):
    loop = Loop.of(mlp(40), batch_size=8, poisson_sampling=poisson, insecure_noise_seed=3)
    for x, y in (batch for _ in range(8) for batch in ahead(loop.loader)):
        loop.step((x / 2, y))
        assert loop.loader.draws.source(x).spent


@pytest.mark.filterwarnings("ignore:The loop has changed")
def test_a_guess_between_two_batches_leaves_the_sampling_unchecked():
    loop = Loop.of(net(lambda m, x, mask: m.head(x * mask), 6), batch_size=4, poisson_sampling=False)
    ones = torch.ones(4, 6, dtype=torch.float64)
    batches = [(torch.randn_like(ones), ones.clone()) for _ in range(2)]
    draws = [loop.loader.draws.issue(batch, 4, BatchPosition(0, number)) for number, batch in enumerate(batches)]
    loop.model(batches[1][0] / 2, ones).mean().backward()
    assert draws[0].guessed
    assert not loop.optimizer._recorder.recording.recognised


@pytest.mark.parametrize(("options", "most"), [({"bands": 2}, 10**6), ({}, 4)])
def test_bands_and_split_batches_refuse_to_guess(options, most):
    loop = Loop.of(mlp(40), batch_size=8, insecure_noise_seed=0, **options)
    with BatchMemoryManager(data_loader=loop.loader, max_physical_batch_size=most, optimizer=loop.optimizer) as parts:
        pairs = (pair for _ in range(50) for pair in itertools.pairwise(parts))
        x, y = next(second for first, second in pairs if len(first[0]) == len(second[0]) > 1)
        with pytest.raises(PrivacyError, match="no telling"), pytest.warns(UserWarning, match="no telling"):
            loop.step((x / 2, y))
