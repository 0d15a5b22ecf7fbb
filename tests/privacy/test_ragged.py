"""Graphs in the engine's own loop, against a loop over one graph at a time."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from hypothesis import given
from hypothesis import strategies as st
from support.loops import Case, Steps, clipped_sum, gradients_alone, mlp
from support.neighbours import sensitivity
from support.zoo import FAST, Net, Rounded, gin, gnn, graphs
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import dropout_edge, softmax

from privacy import DiSK, PrivacyError
from privacy.core.fetch import fetch
from privacy.core.ragged.batches import collate_one
from privacy.core.randomness import Randomness


def why_slow(case, **options):
    """After checking that the sum is exact."""
    expected, steps = clipped_sum(gradients_alone(case), 0.1), Steps.of(case, max_grad_norm=0.1, **options)
    torch.testing.assert_close(steps.step(), expected)
    return steps.steps.why_slow


def of_nodes(function, records=None):
    """A loss on `function(h, graph)`, where h is a linear layer's output."""
    model = Net(lambda m, g: function(m.a(g.x), g), a=nn.Linear(24, 4)).double()
    return Case(model, records or graphs(), lambda model, batch: model(batch).sin().sum(), Batch.from_data_list)


@pytest.mark.parametrize(
    "name", ["gcn", "gat with edge features", "gatv2", "sage, no head", "gin, learnt eps", "node labels"]
)
def test_the_usual_layers_are_computed_together(name):
    assert why_slow(FAST[name]()) is None


@pytest.mark.parametrize(
    ("make", "edges"),
    [
        (lambda g: g.SAGEConv(24, 24, aggr="max", normalize=True), False),
        (lambda g: g.GraphConv(24, 24), False),
        (lambda g: g.TransformerConv(24, 12, heads=2, edge_dim=2, beta=True), True),
        (lambda g: g.GINEConv(gin(g).nn, edge_dim=2), True),
        (lambda g: g.TAGConv(24, 24, K=2), False),
        (lambda g: g.ResGatedGraphConv(24, 24), False),
        (lambda g: g.EdgeConv(nn.Linear(48, 24)), False),
    ],
)
def test_layers_that_it_was_not_written_for(make, edges):
    assert why_slow(gnn(make, edges=edges)) is None


NORM = pyg.GraphNorm(4).double().requires_grad_(False)
TOGETHER = {
    "mean over nodes": lambda h, g: h - h.mean(0, keepdim=True) * h.amax(0) + h.max(),
    "operators": lambda h, g: (
        (1 - h) / 2 + 3 / (2 + h**2) - 2 * h * ((h > 0) & ~(h >= 1) | (h == 3)) + (-h).__iadd__(1)
    ),
    "by the number of nodes": lambda h, g: h.sum(0) / g.num_nodes + h.sum() * len(g),
    "branch on the size": lambda h, g: h * 2 if h.size(0) > 4 else h.exp(),
    "size from the indices": lambda h, g: pyg.global_add_pool(h, torch.arange(h.size(0)).clamp(max=2)),
    "mask from the weights": lambda h, g: h[h[:, 0] > 0],
    "first node": lambda h, g: h[g.ptr[:-1]][g.batch] * h,
    "attention": lambda h, g: pyg.global_max_pool(softmax(h, g.batch) * h, g.batch),
    "joined": lambda h, g: torch.cat([h, h[g.edge_index[0]], h.mean(0)[None]]).t().unsqueeze(0)[..., 1:3, :],
    "stacked": lambda h, g: torch.stack(h.view(-1, 2, 2).unbind(1)).flatten(2).softmax(0).norm(2, -1),
    "in place": lambda h, g: (
        torch.zeros(h.size(0), 4).double().index_add_(0, g.edge_index[1], h[g.edge_index[0]]).mul_(h)
    ),
    "weighted edges": lambda h, g: pyg.APPNP(1, 0.1)(h, g.edge_index, g.edge_attr[:, 0].abs()),
    "an index from the end": lambda h, g: h[g.edge_index[0] - 1] * torch.arange(30.0)[-g.edge_index[1]][:, None],
    "graph norm": lambda h, g: NORM(h, g.batch),
}
ALONE = {
    "a node by its number": lambda h, g: h[0] * h[-1],
    "all pairs": lambda h, g: h @ h.T,
    "sorted": lambda h, g: h.sort(0).values.cumsum(0),
    "softmax over nodes": lambda h, g: h.softmax(0)[:, 0],
    "nodes mixed by a view": lambda h, g: h.view(4, -1)[0],
    "a loop over nodes": lambda h, g: sum(h[node] * node for node in range(len(h))),
    "a custom function": lambda h, g: Rounded.apply(h),
    "the list of graphs": lambda h, g: h * g.to_data_list()[0].x[:, :4],
    "the size as a number": lambda h, g: h / h.size(0) ** 0.5,
    "the size in a tensor": lambda h, g: h * torch.tensor(h.shape[0]),
    "the number of values": lambda h, g: h / torch.numel(h),
}


@pytest.mark.parametrize("name", TOGETHER | ALONE)
def test_any_function_of_one_graph(name):
    assert (why_slow(of_nodes((TOGETHER | ALONE)[name])) is None) == (name in TOGETHER)


def test_squeezing_some_dimensions_keeps_track_of_the_nodes():
    """These graphs have as many nodes in all as a node has features."""
    assert why_slow(of_nodes(lambda h, g: h.t()[None].squeeze((0, 1)).sum(0).exp(), graphs([2, 2]))) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda h, g: h * torch.ones(1).expand(h.size(0)).masked_fill_(g.x[:, 0] > 5, -1)[:, None],
        lambda h, g: (total := h.sum(0)).expand_as(h) + 0 * total.mul_(2),
        lambda h, g: (h.t().contiguous().mul_(-3), h)[1],  # a copy, unless there is only one node
        lambda h, g: (h[:, :2].unsqueeze(2).expand(-1, 2, 1).flatten(1)[:, :1].mul_(-3), h)[1],
    ],
)
@pytest.mark.filterwarnings("ignore:Use of masked_fill_ on expanded")
def test_a_write_to_what_may_be_a_view_is_made_on_one_graph_at_a_time(function):
    records = [Data(x=graph.x) for graph in graphs([1, 3, 4])]
    records[0].x[0, 0] = 9
    assert "writes to" in why_slow(of_nodes(function, records))


@pytest.mark.parametrize("read", [lambda h, g: float(h.size(0)), lambda h, g: len(g.name[0])])
def test_a_refusal_to_be_read_counts_even_if_the_loss_catches_it(read):
    def function(h, g):
        try:
            return h * read(h, g)
        except TypeError:
            return h

    assert why_slow(of_nodes(function, [Data(x=graph.x, name="abc") for graph in graphs([2, 3])]))


def test_a_sparse_field_is_still_a_tensor():
    records = [Data(x=graph.x, extra=graph.x.to_sparse()) for graph in graphs([2, 3])]
    assert why_slow(of_nodes(lambda h, g: h * (1 + torch.is_tensor(g.extra)), records))


@pytest.mark.parametrize("function", [lambda h, g: h, lambda h, g: h[0]])
def test_a_data_set_may_fill_one_graph_with_each_record_in_turn(function):
    case, template = of_nodes(function, graphs([3, 3, 3])), Data(x=torch.zeros(3, 24).double())

    class Refilled(list):
        def __getitem__(self, index):
            template.x.copy_(super().__getitem__(index).x)
            return template

    why_slow(case, loader=DataLoader(Refilled(case.records), 3))


@pytest.mark.parametrize(
    ("wrap", "collate", "unwrap"),
    [
        (lambda x: x, lambda records: records[0][None], lambda batch: batch),
        (lambda x: {"x": x.numpy()}, list, lambda batch: torch.tensor(np.stack([one["x"] for one in batch]))),
        (lambda x: Data(x=x[None], extra=x.numpy()), DataLoader([]).collate_fn, lambda g: torch.tensor(g.extra[0])),
    ],
)
def test_no_unit_keeps_memory_that_the_data_set_fills_again(wrap, collate, unwrap):
    rows, buffer = torch.randn(3, 5).double(), torch.zeros(5).double()
    case = Case(mlp().model, [*map(wrap, rows)], lambda model, batch: model(unwrap(batch)).sin().sum(), collate)

    class Refilled(list):
        def __getitem__(self, index):
            return wrap(buffer.copy_(rows[index]))

    why_slow(case, loader=torch.utils.data.DataLoader(Refilled(case.records), 3, collate_fn=collate))


@pytest.mark.parametrize("value", [1e20, 1e18, 1e15])
def test_a_large_graph_does_not_decide_whose_norm_overflows(value):
    """With it, the gradients are formed. Without it, they stay in factors."""
    records = [Data(x=torch.randn(99, 24)), *[Data(x=torch.full((2, 24), value))] * 4]
    scale = 1e-3 if value == 1e20 else 1
    case = Case(nn.Linear(24, 24, bias=False), records, lambda m, g: m(g.x).sum() * scale, Batch.from_data_list)
    assert sensitivity(case, Steps).moved == pytest.approx(1, abs=1e-4)


def test_a_caught_error_after_a_draw_is_refused_even_if_the_loss_then_leaves_vmap():
    def loss(model, batch):
        try:
            return model.w.sum() * torch.linalg.cholesky(torch.rand(1, 1) - batch[0]).sum()
        except RuntimeError:
            return model.w.sum() * batch[0].item()

    with pytest.raises(PrivacyError, match="catches an error after a random draw"):
        Steps.of(Case(Net(None, w=torch.zeros(1)), [(torch.tensor([-1.0]),), (torch.tensor([2.0]),)], loss)).step()


def test_a_draw_counts_even_where_it_takes_nothing_from_the_generator():
    model = Net(lambda m, x: m.w.sum() * (2 if torch.poisson(x).sum() > 0 else 1), w=torch.zeros(1))
    assert "random draw" in why_slow(Case(model, [(torch.zeros(1),)] * 2, lambda m, batch: m(*batch)))


def test_a_worker_does_not_send_the_data_set_along_with_a_graph():
    records = graphs([3] * 20)
    stacks = fetch(records, DataLoader(records).collate_fn, [[0]], Randomness(int).masks(0))
    assert len(pickle.dumps(stacks)) < 2 * len(pickle.dumps(records[0]))


@given(st.lists(st.integers(1, 6), min_size=2, max_size=6), st.sampled_from(["GCNConv", "GATConv", "SAGEConv"]))
def test_graphs_of_any_sizes_through_pygs_loader(sizes, layer):
    case = gnn(lambda g: getattr(g, layer)(24, 24), records=graphs(sizes))
    for number, graph in enumerate(case.records):
        graph.name, graph.num_nodes = f"graph {number}", sizes[number]
    assert why_slow(case, loader=DataLoader(case.records, len(sizes))) is None


def test_a_graph_left_uncollated_has_the_fields_that_pyg_gives_it():
    graph, collate = graphs()[0], DataLoader([]).collate_fn
    light, label = collate_one(collate, (graph, 2))
    torch.testing.assert_close([light.fields, label], [collate([graph]).to_dict(), torch.tensor([2])])


def test_a_field_of_text_is_each_graphs_own():
    case = of_nodes(lambda h, g: h * len(g.name[0]))
    for number, graph in enumerate(case.records):
        graph.name = "x" * number
    assert why_slow(case, loader=DataLoader(case.records, 8))


def test_an_edge_that_leaves_its_graph_is_an_error_and_reaches_no_other():
    case = of_nodes(lambda h, g: h[g.edge_index[0]])
    case.records[0].edge_index[0, 0] = len(case.records[0].x)
    with pytest.raises(IndexError):
        Steps.of(case).step()


def test_one_graph_moves_the_sum_by_at_most_the_bound_even_with_a_nan():
    case = FAST["gat"]()
    case.records[1].x[0, 0] = torch.nan
    assert sensitivity(case, Steps, removed=(0, 1, 2)).moved == pytest.approx(1)


def test_a_users_graphs_are_one_unit_and_both_of_disks_points_are_taken():
    def run(function):
        torch.manual_seed(0)
        steps = Steps.of(of_nodes(function), user_ids=[0, 0, 1, 1, 2, 2, 3, 4], batch_size=5, denoiser=DiSK(0.6, 0.3))
        return torch.stack(steps.take(2)), steps.steps.why_slow

    together, alone = (
        run(lambda h, g: pyg.global_mean_pool(h, g.batch)),
        run(lambda h, g: pyg.global_mean_pool(h + 0 * h[0], g.batch)),
    )
    torch.testing.assert_close(together[0], alone[0])
    assert (together[1], bool(alone[1])) == (None, True)


def test_dropout_differs_between_graphs_and_a_size_never_follows_a_draw():
    def loss(model, batch):
        return pyg.global_add_pool(F.dropout(batch.x[:, :1].expand(-1, 400) * 0 + 1) * model.w, batch.batch).sum()

    steps = Steps.of(
        Case(Net(None, w=torch.zeros(400)).double(), graphs([1, 1]), loss, Batch.from_data_list), max_grad_norm=1e3
    )
    assert (set(steps.step().tolist()), steps.steps.why_slow) == ({0, 2, 4}, None)
    (steps := Steps.of(of_nodes(lambda h, g: h[dropout_edge(g.edge_index)[0][0]]))).step()
    assert "random draw" in steps.steps.why_slow


def test_a_graph_without_edges_takes_the_same_path_alone_as_beside_others():
    def function(h, g):
        F.dropout(h)[g.edge_index[0]].mul_(2)  # with no edges, this and edge_index both have the address 0
        return h[g.edge_index[0][g.edge_index[0] > 0]]

    for sizes in ([1, 1], [1, 1, 3]):
        records = [Data(x=one.x, edge_index=one.edge_index) for one in graphs(sizes)]
        assert why_slow(of_nodes(function, records)) is None


def test_what_the_loss_keeps_of_one_call_is_of_no_use_in_the_next():
    kept = []
    steps = Steps.of(of_nodes(lambda h, g: (kept.append(h.detach()), h + kept[len(kept) // 2].mean())[1]))
    with pytest.raises((RuntimeError, PrivacyError)):
        steps.take(3)
