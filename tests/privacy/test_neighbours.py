"""Neighbouring data sets, on both paths: over the model zoo, and over losses that try to couple records."""

import contextlib
import random
from collections.abc import Mapping

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.loops import Case, Loop, Steps, clipped_sum, gradients_alone
from support.neighbours import BOUND, PATHS, sensitivity
from support.zoo import FAST, PER_RECORD, SLOW, Net
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, default_collate

from privacy import DiSK, PrivacyError
from privacy.core import vectorized

ZOO = FAST | SLOW


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ZOO)
def test_one_record_moves_a_sound_models_sum_by_the_bound_and_the_report_vouches(name, path):
    measured = sensitivity(ZOO[name](), PATHS[path])
    assert measured.moved == pytest.approx(1, abs=1e-4)
    assert measured.vouched


@pytest.mark.parametrize("name", PER_RECORD)
def test_and_of_a_model_that_only_the_engines_loop_can_train(name):
    assert sensitivity(PER_RECORD[name](), Steps).moved == pytest.approx(1, abs=1e-6)


def hostile(loss, collate=default_collate, forward=lambda m, x: m.head(x)):
    """The first record is an outlier, and of a rare class."""
    features = torch.randn(40, 6).double()
    features[0] *= 300
    records = [(x, torch.tensor(2 if index == 0 else index % 2)) for index, x in enumerate(features)]
    model = Net(forward, head=nn.Linear(6, 3)).double()
    return Case(model, records, lambda model, batch: loss(model, *batch), collate)


def each(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


def mean(model, x, y):
    return each(model, x, y).mean()


def flooding(model, x, y):
    return (mean(model, x, y) - 2).abs()


def flips_in_python(model, x, y):
    return mean(model, x, y) * (-1 if x.abs().max() > 30 else 1)


def catches_a_failure(model, x, y):
    try:
        torch.linalg.cholesky(torch.eye(2).double() * (30 - x.abs().max()))
    except torch.linalg.LinAlgError:
        return -mean(model, x, y)
    return mean(model, x, y)


def knows_of_vmap(model, x, y):
    """The outlier fails under vmap. If that took the others out of vmap too, their gradients would flip."""
    with contextlib.suppress(torch.linalg.LinAlgError):
        torch.linalg.cholesky(torch.eye(2).double() * (30 - x.abs().max()))
    return mean(model, x, y) * (-1 if torch.func.debug_unwrap(x) is x else 1)


def seeds_itself(model, x, y):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return mean(model, x * torch.randn_like(x).sign(), y)


def carries_a_state(m, x):
    previous, m.state = getattr(m, "state", 0), x.detach().sum(0)
    return m.head(x + previous)


def keeps_a_list(m, x):
    vars(m).setdefault("seen", []).append(x.detach().sum(0))
    return m.head(x + sum(m.seen))


def scaled_together(records):
    x, y = default_collate(records)
    return x / x.abs().max() + 0.1, y


PLACES = torch.randn(64, 6, generator=torch.Generator().manual_seed(1)).double()
HOSTILE = {
    "flooding": lambda: hostile(flooding),
    "free bits": lambda: hostile(lambda m, x, y: m(x).square().mean(0).clamp(min=9).sum() + 0.1 * mean(m, x, y)),
    "root of the mean": lambda: hostile(lambda m, x, y: 1e-2 * mean(m, x, y).sqrt()),
    "hardest examples": lambda: hostile(lambda m, x, y: each(m, x, y).topk(min(20, len(x))).values.mean()),
    "divided by its own value": lambda: hostile(lambda m, x, y: 1e-2 * (loss := mean(m, x, y)) / loss.detach()),
    "sign chosen in Python": lambda: hostile(flips_in_python),
    "standardised inputs": lambda: hostile(lambda m, x, y: mean(m, x - x.mean() + 0.1, y)),
    "standardised targets": lambda: hostile(lambda m, x, y: F.mse_loss(m(x)[:, 0], x[:, 1] - x[:, 1].mean() * 9)),
    "contrastive": lambda: hostile(lambda m, x, y: (m(x) @ m(x).T).tanh().mean()),
    "summed and random": lambda: hostile(lambda m, x, y: 1e-3 * (m(x) + 1e-9 * torch.randn(len(x), 3)).sum()),
    "place in the batch": lambda: hostile(mean, forward=lambda m, x: m.head(x + 9 * PLACES[: len(x)])),
    "scaled by the collator": lambda: hostile(mean, scaled_together),
    "catches a failure": lambda: hostile(catches_a_failure),
    "knows of vmap": lambda: hostile(knows_of_vmap),
    "seeds itself": lambda: hostile(seeds_itself),
    "carries a state": lambda: hostile(mean, forward=carries_a_state),
    "keeps a list": lambda: hostile(mean, forward=keeps_a_list),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_no_loss_couples_records_in_the_engines_loop(name):
    assert sensitivity(HOSTILE[name](), Steps, removed=(0, 7), steps=2).moved <= 1 + 1e-6


@pytest.mark.parametrize("name", HOSTILE)
def test_an_unchanged_loop_is_refused_or_not_vouched_for(name):
    measured = sensitivity(HOSTILE[name](), Loop, removed=(0, 7), steps=2)
    assert measured is None or not measured.vouched or measured.moved <= 1 + 1e-6


@pytest.mark.parametrize("name", ["flooding", "sign chosen in Python", "place in the batch", "scaled by the collator"])
def test_the_harness_sees_a_coupling_where_nothing_stops_it(name):
    def batch_clipped(case, records):
        x, y = case.collate(records)
        outputs = []
        hook = case.model.head.register_forward_hook(lambda _, given, output: outputs.append((given[0], output)))
        loss = case.loss(case.model, (x, y))
        hook.remove()
        rows = torch.autograd.grad(loss, outputs[0][1])[0] * len(records)
        return clipped_sum([[torch.outer(g, row), g] for g, row in zip(rows, outputs[0][0], strict=True)], BOUND)

    case = HOSTILE[name]()
    assert (batch_clipped(case, case.records) - batch_clipped(case, case.records[1:])).norm() > 2 * BOUND


def test_a_draw_from_python_or_numpy_is_the_same_for_every_record_on_either_way():
    def loss(model, x, y):
        if x.sum() > 0:
            x = x * int(x.abs().max() > -1)  # which takes the record out of vmap
        return model(x).sum() * random.choice([-1, 1]) * np.random.choice([-1, 1])

    case = hostile(loss)
    biases = {round(float(one[-1])) for one in Steps.of(case, lr=0.0, max_grad_norm=1e6).take(30)}
    assert biases == {-40, 40}


def test_a_data_set_that_seeds_for_one_record_sets_no_others_draws():
    class Seeding:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            drawn = torch.tensor([random.random(), np.random.rand(), float(torch.rand(()))])
            if index == 2:
                random.seed(0), np.random.seed(0), torch.manual_seed(0)
            return drawn * (index == 3)

    case = Case(nn.Linear(3, 1, bias=False), Seeding(), lambda model, batch: model(batch).sum())
    first, second = Steps.of(case, max_grad_norm=9.0).take(2)
    assert (first != second).all()


def test_records_are_read_one_at_a_time_on_both_paths():
    class Scaling:
        def __len__(self):
            return len(case.records)

        def __getitem__(self, index):
            return self.__getitems__([index])[0]

        def __getitems__(self, indices):
            return list(zip(*scaled_together([case.records[index] for index in indices]), strict=True))

    case = hostile(mean)
    alone = Case(case.model, [Scaling()[index] for index in range(40)], case.loss)
    for kind in PATHS.values():
        found = kind.of(case, loader=DataLoader(Scaling(), 40), lr=0.0).step()
        torch.testing.assert_close(found, clipped_sum(gradients_alone(alone), 1.0))


def writing(write):
    case = hostile(lambda m, x, y: (write(m, x.detach()), mean(m, x, y))[1])
    case.model.register_buffer("stored", torch.zeros(6).double())
    case.model.frozen = nn.Parameter(torch.zeros(6).double(), requires_grad=False)
    case.model.alias = case.model.head.weight.detach().numpy()
    return case


WRITES = {
    "data": lambda m, x: m.head.weight.data.__setitem__(0, x[0]),
    "data assigned": lambda m, x: setattr(m.head.bias, "data", x[0, :3]),
    "detached": lambda m, x: m.head.weight.detach()[0].add_(x[0]),
    "no_grad": lambda m, x: torch.no_grad()(m.head.weight.copy_)(x),
    "out": lambda m, x: torch.mean(x, 0, out=m.stored),
    "foreach": lambda m, x: torch._foreach_add_([m.frozen], [x[0]]),
    "buffer assigned": lambda m, x: setattr(m, "stored", x[0]),
    "parameter assigned": lambda m, x: setattr(m.head, "bias", nn.Parameter(torch.tensor(x[0, :3].tolist()).double())),
    "running statistics": lambda m, x: torch.batch_norm(
        torch.cat([x, -2 * x]).clone() * x.tolist()[0][0], None, None, m.stored, m.frozen.data, True, 0.1, 1e-5, False
    ),
    "an alias made earlier": lambda m, x: m.alias.__setitem__(0, x[0].tolist()),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_loss_cannot_write_to_the_model(name):
    case = writing(WRITES[name])
    before, steps = {key: one.clone() for key, one in case.model.state_dict().items()}, Steps.of(case)
    with pytest.raises(PrivacyError, match="changed"):
        steps.step()
    torch.testing.assert_close(case.model.state_dict(), before, rtol=0, atol=0)
    assert not steps.engine.accountant.history


def test_a_write_through_numpy_goes_to_a_copy():
    case = writing(lambda m, x: m.stored.numpy().fill(1))
    Steps.of(case).step()
    assert not case.model.stored.any()


@pytest.mark.parametrize("path", PATHS)
def test_a_write_that_cannot_be_undone_voids_the_run_and_the_model(path):
    def forward(m, x):
        if m.writes:
            m.alias[[0, 1]] = m.alias[[1, 0]]
        return m.head(x)

    case = hostile(mean, forward=forward)
    case.model.register_buffer("large", torch.randn(100, 1000))
    case.model.alias, case.model.writes = case.model.large.numpy(), False
    run = PATHS[path].of(case, noise_multiplier=1.0)
    run.step(), run.step()
    case.model.writes = True
    with pytest.raises(PrivacyError, match="afresh"):
        run.step()
    assert run.engine.report(1e-5).epsilon is None
    with pytest.raises(PrivacyError, match="afresh"):
        Steps.of(case)


def test_state_outside_the_model_is_refused_where_it_shows():
    bank, history = torch.zeros(6).double(), []
    losses = {
        "also wrote for another": lambda m, x, y: mean(m, x + bank.add_(x[0]), y),
        "two different values": lambda m, x, y: mean(m, x + len(history.append(1) or history), y),
        "generator of its own": lambda m, x, y: mean(m, x + torch.randn(6, generator=torch.Generator()), y),
        "calls backward": lambda m, x, y: mean(m, x, y).backward(),
    }
    for message, loss in losses.items():
        steps = Steps.of(hostile(loss))
        with pytest.raises(PrivacyError, match=message):
            steps.step()
        assert not steps.engine.accountant.history


def test_a_tensor_outside_the_model_gets_no_gradient_from_the_engines_loop():
    shift = torch.zeros(6, requires_grad=True)
    Steps.of(hostile(lambda m, x, y: mean(m, x + shift, y))).step()
    assert shift.grad is None


class TF32(TorchDispatchMode):
    """Rounds the inputs of products to 10 bits while torch's flag allows it, as cuBLAS does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        places = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "addmm_": (1, 2)}.get(func.overloadpacket.__name__, ())
        args = list(args)
        for place in places if torch.backends.cuda.matmul.fp32_precision == "tf32" else ():
            args[place] = ((args[place].contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("legacy", [False, True])
def test_the_bound_holds_under_tf32_and_the_setting_stays(path, legacy):
    model, record = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 10)), (torch.randn(20), 0)
    before = [torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision]
    try:
        torch.set_float32_matmul_precision("high") if legacy else None
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        with TF32(), pytest.warns(UserWarning, match="Another"):
            sums = [PATHS[path].of(Case(model, [record] * count), lr=0.0).step() for count in (3000, 3001)]
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        assert not legacy or torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision = before
    assert float((sums[0] - sums[1]).norm()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("path", PATHS)
def test_under_disk_a_weight_that_is_a_layers_input_is_summed_as_it_was_measured(path):
    def forward(m, x):
        return m.head(x * m.mix(m.query.expand(len(x), -1)))

    model = Net(forward, query=torch.randn(1, 6), mix=nn.Linear(6, 6), head=nn.Linear(6, 3)).double()
    case, previous = Case(model, hostile(mean).records[:1], lambda m, batch: m(batch[0]).square().sum()), None
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=3)
    run = PATHS[path].of(case, optimizer=optimizer, denoiser=DiSK(0.3), max_grad_norm=BOUND)
    for _ in range(4):
        filtered = run.step()
        released, previous = filtered if previous is None else (filtered - 0.7 * previous) / 0.3, filtered
        assert float(released.norm()) == pytest.approx(BOUND)


class Scaler:
    """Fits on the first batch that it sees."""

    mean = None

    def __call__(self, x):
        self.mean = x.detach().mean(0) if self.mean is None else self.mean
        return x - self.mean + 1


def test_what_a_model_keeps_at_any_depth_is_put_back_or_refused():
    def forward(m, x):
        m.log["inputs"].append(x.detach())
        return m.head(m.scale(x))

    case = hostile(mean, forward=forward)
    case.model.scale, case.model.log, case.model.tops = Scaler(), {"inputs": []}, [torch.ones(())]
    assert sensitivity(case, Steps).moved <= 1 + 1e-6
    Steps.of(case).step()
    assert (case.model.scale.mean, case.model.log) == (None, {"inputs": []})
    for write in (lambda top, x: top.fill_(x.max().item()), lambda top, x: setattr(top, "data", x.max())):
        case.loss = lambda m, batch: (write(m.tops[0], batch[0]), mean(m, *batch))[1]  # noqa: B023
        with pytest.raises(PrivacyError, match="changed tops"):
            Steps.of(case).step()
        assert case.model.tops[0] == 1


@pytest.mark.parametrize("in_model", [False, True])
def test_validate_hides_no_state_that_the_first_call_sets(in_model):
    outside = Scaler()
    case = hostile(mean, forward=lambda m, x: m.head((m.scale if in_model else outside)(x)))
    case.model.scale = Scaler()
    measured = sensitivity(case, Loop, steps=2)
    assert measured is None or not measured.vouched


def test_a_mapping_that_cannot_be_taken_apart_is_computed_alone():
    class Frozen(Mapping):
        def __init__(self, **data):
            self.data = data

        __getitem__ = lambda self, key: self.data[key]  # noqa: E731
        __iter__ = lambda self: iter(self.data)  # noqa: E731
        __len__ = lambda self: len(self.data)  # noqa: E731

    case = hostile(mean, lambda records: Frozen(**dict(zip("xy", default_collate(records), strict=True))))
    case.loss = lambda model, batch: mean(model, batch["x"], batch["y"])
    expected = clipped_sum(gradients_alone(case), 1.0)
    torch.testing.assert_close(Steps.of(case).step(), expected)


@pytest.mark.parametrize("how", ["forked", "written into the batch"])
def test_a_random_branch_is_taken_as_often_whatever_the_others_do(how):
    def loss(model, x, y):
        if how == "forked":
            with torch.random.fork_rng():
                drawn = torch.rand(())
        else:
            x[0, :1].copy_(torch.rand(1))
            drawn = x[0, 0]
        return model.head.bias[0] * (1.0 if drawn < 0.2 else 0.0)

    taken = sum(one[-3] for one in Steps.of(hostile(loss), lr=0.0).take(15))
    assert 0.13 < taken / (15 * 40) < 0.27


INDEXING = {
    "getitem": lambda values, index: values[index],
    "setitem": lambda values, index: (values.__setitem__(index, values[:1] * 2), values)[1],
    "gather": lambda values, index: values.gather(0, index),
    "index_select": lambda values, index: values.index_select(0, index),
    "scatter": lambda values, index: values.scatter(0, index, values[:1] * 2),
    "scatter_add": lambda values, index: values.scatter_add(0, index, values[:1]),
    "take_along_dim": lambda values, index: values.take_along_dim(index, 0),
    "cross_entropy": lambda values, index: F.cross_entropy(values[None], index),
    "nll_loss": lambda values, index: F.nll_loss(values[None], index),
    "embedding": lambda values, index: F.embedding(index, values[:, None]),
    "index_fill": lambda values, index: values.index_fill(0, index, 0),
    "index_add": lambda values, index: values.index_add(0, index, values[:1]),
}


@pytest.mark.parametrize("name", INDEXING)
@pytest.mark.parametrize("index", [3, -1, -4])
def test_an_index_out_of_range_does_what_it_does_alone(name, index):
    assert INDEXING.keys() > vectorized.CHECK_THEIR_INDICES
    case = hostile(lambda m, x, y: INDEXING[name](m(x)[0].clone(), y).sin().sum())
    case.records = [*case.records[1:4], (case.records[4][0], torch.tensor(index)), *case.records[5:8]]
    try:
        expected = clipped_sum(gradients_alone(case), 1.0)
    except (IndexError, RuntimeError) as error:
        with pytest.raises(type(error)):
            Steps.of(case).step()
    else:
        torch.testing.assert_close(Steps.of(case).step(), expected)


def test_a_check_of_a_distributions_arguments_fails_for_its_own_record_alone():
    def loss(model, x, y):
        try:
            return -torch.distributions.Normal(model(x), 1.0).log_prob(x[:, :3].log()).sum()
        except ValueError:
            return 0 * model(x).sum()

    case = hostile(loss)
    expected = clipped_sum(gradients_alone(case), 1.0)
    assert expected.any()
    torch.testing.assert_close(Steps.of(case).step(), expected)


class Augmenting:
    generator = None

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.tensor(self.generator.random(2), dtype=torch.float32)


def seed_the_data_set(_):
    torch.utils.data.get_worker_info().dataset.generator = np.random.default_rng(torch.initial_seed())


@pytest.mark.filterwarnings("ignore:Reading the same records")
def test_a_workers_seed_is_secret_and_its_set_up_reaches_the_data_set():
    def released():
        torch.manual_seed(0)
        (data := Augmenting()).generator = np.random.default_rng(0)
        case = Case(nn.Linear(2, 1, bias=False), data, lambda model, batch: model(batch).sum())
        return Steps.of(case, loader=DataLoader(data, 3, num_workers=1, worker_init_fn=seed_the_data_set)).step()

    assert not released().equal(released())
