"""With no noise, a step equals a loop that backpropagates each example alone, clips it and sums."""

import weakref

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support.loops import Case, Loop, assert_exact, clipped_sum, flat, gradients_alone, labelled, mlp
from support.zoo import FAST, SLOW, Net, gnn, graphs, stack
from torch import nn
from torch.utils.data import DataLoader

from privacy import PrivacyEngine
from privacy.core.sampler import BatchPosition

ALL = FAST | SLOW


def tolerance(name):
    return 1e-5 if name.startswith(("gpt2", "llama")) else 1e-7  # Hugging Face computes these in float32 in part


def findings(case):
    loader = DataLoader(case.records, 4, collate_fn=case.collate)
    return PrivacyEngine().validate(case.model, loader, case.loss, **case.options)


@pytest.mark.parametrize("name", ALL)
def test_exact(name):
    assert_exact(ALL[name](), tolerance=tolerance(name))


@pytest.mark.parametrize("name", ALL)
def test_exact_at_every_batch_size(name):
    case = ALL[name]()
    gradients = gradients_alone(case)
    loop = Loop.of(case, lr=0.0, max_grad_norm=0.3)
    for place, members in enumerate([[2], [0, 1], [5, 4, 3], range(8), [7], [1, 3, 5, 7], [6, 2], range(1, 7)]):
        batch = case.collate([case.records[i] for i in members])
        loop.loader.draws.issue(batch, len(members), BatchPosition(0, place))
        expected = clipped_sum([gradients[i] for i in members], 0.3)
        assert (loop.step(batch) - expected).norm() <= tolerance(name) * expected.norm()


@pytest.mark.parametrize("name", FAST)
def test_fast_path_and_nothing_to_report(name):
    assert findings(FAST[name]()) == []


@pytest.mark.parametrize("name", SLOW)
def test_slow_path_is_listed(name):
    assert {finding.kind for finding in findings(SLOW[name]())} == {"slow"}


@pytest.mark.parametrize("clipping", ["per_layer", "automatic"])
@pytest.mark.parametrize("name", ["mlp", "conv2d, wide", "tied weights", "gat", "lstm"])
def test_other_clipping(name, clipping):
    assert_exact(ALL[name](), clipping)


def test_per_layer_bounds_from_a_list():
    case, bounds = mlp(), [0.1, 0.2, 0.3, 0.4]
    expected = clipped_sum(gradients_alone(case), bounds, "per_layer")
    loop = Loop.of(case, clipping="per_layer", max_grad_norm=bounds)
    torch.testing.assert_close(loop.step(), expected)
    assert loop.optimizer.max_grad_norm == pytest.approx(0.3**0.5)


@pytest.mark.parametrize("name", ["mlp", "conv2d", "conv2d, wide", "layer norm", "class token", "gcn", "gat", "lstm"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_example_contributes_zero(name, bad):
    case = ALL[name]()
    record = case.records[3]
    (record[0] if isinstance(record, tuple) else record.x).view(-1)[:] = bad
    loop = assert_exact(case)
    assert loop.weights.isfinite().all()


def test_steps_after_the_first_run_one_forward_and_one_backward_pass():
    case, passes = mlp(), []
    case.model[1].register_forward_hook(lambda *_: passes.append("forward"))
    case.model[1].register_full_backward_hook(lambda *_: passes.append("backward"))
    loop = Loop.of(case)
    loop.step()
    passes.clear()
    loop.step()
    assert passes == ["forward", "backward"]


def test_a_large_layer_forms_no_per_example_gradients():
    case = Case(
        nn.Sequential(nn.Linear(256, 256), nn.Flatten(), nn.Linear(1024, 3)).double(), labelled(torch.randn(64, 4, 256))
    )
    loop = Loop.of(case)
    with torch.profiler.profile(profile_memory=True) as profile:
        loop.step()
    assert (
        max(event.cpu_memory_usage for event in profile.events() if event.name.startswith("aten::")) < 8 * 256 * 256 * 8
    )


@pytest.mark.parametrize("size", [1e3, 1e5, 1e7])
def test_rows_that_cancel_in_float32_cannot_pass_the_bound(size):
    model = Net(lambda m, x: m.a(x[:, 0]) - m.a(x[:, 1]), a=nn.Linear(64, 64, bias=False))
    large = torch.randn(64) * size
    records = [(torch.stack([large, large + torch.randn(64)]),), (torch.zeros(2, 64),)]
    case = Case(model, records, lambda model, batch: model(batch[0]).sum(1).mean())
    assert 0 < Loop.of(case).step().norm() <= 1.001


@pytest.mark.parametrize("size", [1e3, 1e5, 1e7])
def test_nodes_that_cancel_in_float32_cannot_pass_the_bound(size):
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import global_add_pool

    model = Net(lambda m, x, batch: global_add_pool(m.a(x) * x[:, :1].sign(), batch), a=nn.Linear(64, 64, bias=False))
    large = torch.randn(2, 64) + torch.randn(64) * size
    large[:, 0] = torch.tensor([1, -1])
    records = [Data(x=torch.zeros(3, 64)), Data(x=large)]
    case = Case(model, records, lambda model, batch: model(batch.x, batch.batch).sum(1).mean(), Batch.from_data_list)
    assert 0 < Loop.of(case).step().norm() <= 1.001


@pytest.mark.parametrize("size", [1e3, 1e5, 1e7])
def test_pixels_that_cancel_in_float32_cannot_pass_the_bound(size):
    model = Net(lambda m, x: m.a(x).diff().flatten(1), a=nn.Conv1d(64, 64, 2, bias=False))
    records = [(torch.zeros(64, 3),), (torch.randn(64, 1) * size + torch.randn(64, 3),)]
    case = Case(model, records, lambda model, batch: model(batch[0]).sum(1).mean())
    assert 0 < Loop.of(case).step().norm() <= 1.001


@pytest.mark.parametrize("name", ["mlp", "conv2d", "class token"])
def test_bfloat16_autocast_is_close_and_within_the_bound(name):
    case = ALL[name]()
    case.model.float()
    case.records = [(x.float(), y) for x, y in case.records]
    expected, loss = clipped_sum(gradients_alone(case), 0.1), case.loss
    case.loss = torch.autocast("cpu", torch.bfloat16)(loss)
    assert (Loop.of(case, max_grad_norm=0.1).step() - expected).norm() < 0.1 * expected.norm()


@given(
    channels=st.integers(1, 6), out=st.integers(1, 12), groups=st.integers(1, 2), kernel=st.integers(1, 3),
    stride=st.integers(1, 3), padding=st.integers(0, 2), dilation=st.integers(1, 2), size=st.integers(5, 7),
)  # fmt: skip
def test_any_convolution(channels, out, groups, kernel, stride, padding, dilation, size):
    layer = nn.Conv2d(channels * groups, out * groups, kernel, stride, padding, dilation, groups)
    assert_exact(stack(layer, shape=(channels * groups, size, 5)), steps=1)


@given(
    geometry=st.lists(st.tuples(st.integers(2, 3), st.integers(0, 3), st.integers(1, 2)), min_size=1, max_size=3),
    transposed=st.booleans(),
)
@example([(3, 1, 1), (3, 1, 1)], False)
@example([(3, 0, 1), (2, 2, 2)], True)
def test_wide_convolutions_on_small_maps(geometry, transposed):
    kernel, padding, dilation = zip(*geometry, strict=True)
    out = [max(1, 2 * pad - gap * (size - 1) + 1) + (dim == 0) for dim, (size, pad, gap) in enumerate(geometry)]
    large = [side + gap * (size - 1) - 2 * pad for side, (size, pad, gap) in zip(out, geometry, strict=True)]
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{len(geometry)}d")
    layer = kind(24, 32, kernel, 1, padding, dilation=dilation)
    assert_exact(stack(layer, shape=(24, *(out if transposed else large))), steps=1)


def test_a_kernel_as_wide_as_its_image_takes_no_memory_for_pairs_of_pixels():
    case = stack(nn.Conv2d(1, 16, (3, 300)), shape=(1, 6, 300))
    with torch.profiler.profile(profile_memory=True) as profile:
        assert_exact(case, steps=1)
    assert max(event.cpu_memory_usage for event in profile.events()) < 4 * 1800**2


@given(sizes=st.lists(st.integers(1, 6), min_size=2, max_size=6), bound=st.floats(0.01, 2))
def test_one_graph_moves_the_sum_by_at_most_the_bound(sizes, bound):
    def total(records):
        torch.manual_seed(1)
        return Loop.of(gnn(lambda g: g.SAGEConv(24, 24), head=False, records=records), max_grad_norm=bound).step()

    records = graphs([*sizes, 40])
    records[-1].x *= 100
    assert (total(records) - total(records[:-1])).norm() <= bound * (1 + 1e-9)


def test_agrees_with_opacus():
    import opacus

    ours, theirs = (torch.manual_seed(0) and FAST["group norm"]() for _ in range(2))
    model, optimizer, loader = opacus.PrivacyEngine().make_private(
        module=theirs.model, optimizer=torch.optim.SGD(theirs.model.parameters(), lr=0.1),
        data_loader=DataLoader(theirs.records, 8), noise_multiplier=0.0, max_grad_norm=1.0,
    )  # fmt: skip
    theirs.loss(model, next(iter(loader))).backward()
    optimizer.step()
    loop = Loop.of(ours)
    loop.step()
    torch.testing.assert_close(loop.weights, flat(model.parameters()), atol=1e-6, rtol=0)


def test_the_backward_pass_frees_each_activation_as_it_goes():
    def forward(m, x):
        (h := m.a(x)).register_hook(lambda _: alive.append(later[-1]() is not None))
        later.append(weakref.ref(h := h.sin()))
        return h.sin()

    alive, later = [], []
    loop = Loop.of(Case(Net(forward, a=nn.Linear(5, 3)).double(), mlp().records))
    for _ in range(3):  # the first probes, and keeps its graph
        loop.step()
    assert not alive[-1]
