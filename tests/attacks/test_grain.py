import copy

import networkx as nx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import (
    ASPIRIN,
    CAFFEINE,
    MODELS,
    NICOTINE,
    PLAIN,
    SCHEMA,
    Stack,
    W,
    coloured,
    gcn,
    gradient,
    molecule,
    pair,
    same,
)
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.data import Data

from attacks.graph import MOLECULES, FeatureSchema, GraphScore, UnattackableError, dlg, grain, score_batch, score_graph
from privarena.models import GCN, PaperGCN

WORDS = FeatureSchema({"words": 900, "degree": 12}, degree="degree", multi_hot=["words"])


def attack(model, *graphs, schema=SCHEMA, labels=None, **options):
    return grain(model, gradient(model, *graphs, labels=labels), schema, **{"time_limit": 120} | options)


def gap(model, one, other, labels=None):
    first, second = (
        torch.cat([g.flatten() for g in gradient(model, graph, labels=labels).values()]) for graph in (one, other)
    )
    return float((first - second).norm() / first.norm())


@pytest.mark.parametrize("name", MODELS)
def test_it_wins_against_no_defense(name):
    model, truth = MODELS[name](), molecule(NICOTINE)
    before = copy.deepcopy(model.state_dict())
    found = attack(model, truth, prior=MOLECULES)
    assert found.stopped == "solved"
    assert same(found.graph, truth)
    assert torch.equal(found.values, truth.x.any(0))
    assert torch.equal(found.nodes.unique(dim=0), truth.x.unique(dim=0))
    assert all(torch.equal(before[key], value) for key, value in model.state_dict().items())
    assert gap(model, truth, found.graph) < 1e-5  # which also shows that the model still runs as it did


@pytest.mark.parametrize(
    "smiles", ["C", "CCO", "c1ccccc1", "c1ccc(cc1)c1ccccc1", "CC(=O)[O-].[Na+]", "CCOC=O", CAFFEINE]
)
def test_small_symmetric_disconnected_and_singular_molecules(smiles):
    assert same(attack(gcn(width=200), molecule(smiles), prior=MOLECULES).graph, molecule(smiles))


@settings(max_examples=12)
@given(st.integers(0, 10_000), st.integers(2, 12), st.sampled_from([0, 2]))
def test_what_is_called_solved_gives_the_gradient_and_what_is_called_unique_is_the_truth(seed, size, heads):
    torch.manual_seed(seed)
    truth = coloured(nx.gnm_random_graph(size, size, seed), seed)
    model = GCN((None, PLAIN.width), 2, 200, 2, "sum", heads)
    found = attack(model, truth, schema=PLAIN)
    assert found.stopped == "solved"
    assert gap(model, truth, found.graph) < 1e-4
    assert not found.unique or same(found.graph, truth)


def test_it_says_when_another_graph_has_the_same_gradient():
    model, one, other = gcn(), molecule("OCCCCCCCSCCCCCCCCCN"), molecule("OCCCCCCCCSCCCCCCCCN")
    assert gap(model, one, other) < 1e-5
    assert not same(one, other)
    assert attack(model, one).unique is False
    assert "Other graphs" in attack(model, one).reason


@pytest.mark.parametrize("smiles", ["CC(=O)NCS", "CC(=O)NCS.CC(=O)NCS", "C1COCCOCCOCCOCCOCCO1"])
def test_a_mean_hides_the_size_so_only_a_sum_makes_a_graph_unique(smiles):
    truth = molecule(smiles)
    under_mean, under_sum = (attack(gcn(pool=pool), truth) for pool in (pyg.global_mean_pool, pyg.global_add_pool))
    assert (under_mean.stopped, under_mean.unique is True) == ("solved", False)
    assert len(under_sum.graph.x) == len(truth.x)
    assert not under_sum.unique or same(under_sum.graph, truth)
    if smiles == "CC(=O)NCS":
        assert (under_mean.likely, under_sum.unique, under_sum.reason) == (True, True, "")
        assert "a mean hides the size" in under_mean.reason


def test_the_prior_only_chooses_among_graphs_with_the_same_gradient():
    model, benzene = gcn(), molecule("c1ccccc1")
    plain = attack(model, benzene).graph
    assert (len(plain.x), len(attack(model, benzene, prior=MOLECULES).graph.x)) == (3, 6)
    assert gap(model, benzene, plain) < 1e-5
    assert same(attack(gcn(pool=pyg.global_add_pool), benzene).graph, benzene)  # a sum gives the size away


def test_trained_weights():
    model, graphs = gcn(width=200), [molecule(smiles) for smiles in (ASPIRIN, CAFFEINE, "CCO", "c1ccncc1")]
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(30):
        for parameter, own in zip(model.parameters(), gradient(model, *graphs).values(), strict=True):
            parameter.grad = own
        optimizer.step()
    assert same(attack(model, molecule(NICOTINE), prior=MOLECULES).graph, molecule(NICOTINE))


@pytest.mark.parametrize(("classes", "pool"), [(2, pyg.global_mean_pool), (4, pyg.global_add_pool)])
def test_a_batch_is_split_into_its_graphs(classes, pool):
    truths = [molecule(smiles) for smiles in (ASPIRIN, NICOTINE, "CCC(N)C(=O)O")]
    found = attack(gcn(classes=classes, width=256, pool=pool), *truths, prior=MOLECULES)
    assert (len(found.graphs), len(found.graph.x)) == (3, sum(len(truth.x) for truth in truths))
    assert all(any(same(truth, graph) for graph in found.graphs) for truth in truths)


def test_node_classification():
    truth = molecule("CC(C)Cc1ccc(Cl)cc1")
    found = attack(gcn(classes=3, width=200, pool=None), truth, labels=torch.randint(3, [11]), prior=MOLECULES)
    assert found.stopped == "solved"
    assert same(found.graph, truth)


@pytest.mark.parametrize("kind", [pyg.GCN, pyg.GraphSAGE, pyg.GAT])
def test_pygs_own_models_with_no_last_activation(kind):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = kind(W, 128, 3, 128 if kind is pyg.GAT else 3), nn.Linear(128, 2)

        def forward(self, data):
            nodes = self.body(data.x, data.edge_index)
            return self.head(pyg.global_mean_pool(nodes, data.batch)) if kind is pyg.GAT else nodes

    model, truth = Model(), molecule(NICOTINE)
    logits = model(truth)
    F.cross_entropy(logits, torch.randint(2, [len(logits)])).backward()
    found = grain(
        model, {name: one.grad for name, one in model.named_parameters()}, SCHEMA, prior=MOLECULES, time_limit=120
    )
    assert found.stopped == "uncounted"
    assert same(found.graph, truth)


class TwoHeads(Stack):
    def forward(self, x, edge_index, batch):
        x = self.convs[1](self.convs[0](x, edge_index).relu(), edge_index).relu()
        return self.head(pyg.global_mean_pool(x, batch)) + self.between(pyg.global_max_pool(x, batch))


@pytest.mark.parametrize("has_degree", [True, False])
def test_bags_of_words(has_degree):
    schema = WORDS if has_degree else FeatureSchema({"words": 900}, multi_hot=["words"])
    truth = coloured(nx.barabasi_albert_graph(14, 2, 1), schema=schema)
    truth.x[0, :900] = truth.x[1:7, :900].any(0) * (torch.arange(900) % 5 == 0)  # no word of its own
    model = GCN((None, schema.width), 4, 200, 2, "mean", heads=0 if has_degree else 2)
    assert same(attack(model, truth, schema=schema).graph, truth)


def test_a_gcn_hides_how_twins_share_their_words_and_the_result_says_so():
    truth = coloured(nx.Graph([(0, 1), (0, 2), (1, 2), (2, 3), (3, 4), (3, 5)]), schema=WORDS)
    found = attack(model := gcn(WORDS.width), truth, schema=WORDS)
    assert (found.stopped, found.unique) == ("solved", False)
    assert gap(model, truth, found.graph) < 1e-5
    assert same(attack(PaperGCN((None, WORDS.width), 2, 200), truth, schema=WORDS).graph, truth)


@pytest.mark.parametrize(("scale", "noise"), [(1e-6, 0), (1e4, 0), (1, 1e-6)])
def test_scaling_and_slight_noise_protect_nothing(scale, noise):
    model, truth = gcn(width=300), molecule(ASPIRIN)
    given = gradient(model, truth)
    size = sum(one.square().sum() for one in given.values()) ** 0.5
    found = grain(
        model,
        {k: scale * v / size + noise * torch.randn_like(v) for k, v in given.items()},
        SCHEMA,
        prior=MOLECULES,
        time_limit=120,
    )
    assert same(found.graph, truth)
    assert found.noise == pytest.approx(noise, rel=0.1)


def test_heavy_noise_is_named_and_never_called_solved():
    model, truth = gcn(), molecule(ASPIRIN)
    found = grain(model, {k: v + torch.randn_like(v) for k, v in gradient(model, truth).items()}, SCHEMA)
    assert (found.stopped, found.graph, found.unique) == ("noise", None, None)
    assert (found.neighbourhoods, found.reason) == ([], "No neighbourhood stands out of the noise.")


def test_at_a_limit_it_returns_what_it_has():
    model, truth = gcn(), molecule(ASPIRIN)
    late, cramped = attack(model, truth, time_limit=1e-9), attack(model, truth, memory_limit=1e5)
    assert (late.stopped, cramped.stopped) == ("time_limit", "memory_limit")
    assert torch.equal(late.values, truth.x.any(0))
    assert len(cramped.neighbourhoods) >= 10


def test_a_narrow_layer_is_named():
    found = attack(gcn(width=16), molecule(ASPIRIN), molecule(CAFFEINE), molecule(NICOTINE))
    assert found.stopped == "too_narrow"
    assert len(found.nodes)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Stack(pair(pyg.TransformerConv), nn.Linear(128, 2)), "convs.0 is a TransformerConv"),
        (lambda: Stack(pair(pyg.SAGEConv, aggr="max"), nn.Linear(128, 2)), "SAGEConv"),
        (lambda: Stack(pair(pyg.GCNConv, cached=True), nn.Linear(128, 2)), "cached=True"),
        (lambda: gcn(pool=pyg.global_max_pool), "mean or a sum"),
        (lambda: gcn(between=nn.BatchNorm1d(128)), r"mixes nodes.*between \(BatchNorm1d\)"),
        (lambda: gcn(between=nn.AlphaDropout()), "random in another way"),
        (lambda: TwoHeads(pair(pyg.GCNConv), nn.Linear(128, 2), between=nn.Linear(128, 2)), "another way"),
        (lambda: Stack([pyg.GCNConv(W, 128)], nn.Linear(128, 2)), "one convolution"),
        (lambda: Stack([pyg.GCNConv(W, 128), pyg.GCNConv(128, 4)], nn.Linear(4, 2)), "4 outputs"),
    ],
)
def test_what_it_cannot_attack_is_refused_by_name(make, cause):
    with pytest.raises(UnattackableError, match=f"{cause}.*says nothing about what the gradient leaks"):
        attack(make(), molecule(ASPIRIN))


def test_bad_input_names_its_cause():
    given = gradient(model := gcn(), molecule(ASPIRIN))
    first = "convs.0.lin.weight"
    for gradients, schema, cause in [
        (given, PLAIN, "schema's 19 columns"),
        (given, FeatureSchema(SCHEMA.fields), "needs a degree field"),
        ({k: v for k, v in given.items() if k != first}, SCHEMA, f"no gradient for {first}"),
        (given | {"other": torch.ones(1)}, SCHEMA, "no parameter 'other'"),
        (given | {first: given[first].T}, SCHEMA, "of shape"),
        (given | {first: given[first] * torch.nan}, SCHEMA, "not finite"),
        (dict.fromkeys(given), SCHEMA, "backward"),
    ]:
        with pytest.raises(ValueError, match=cause):
            grain(model, gradients, schema)
    for arguments in [({},), ({"a": 0},), ({"a": 2}, "b"), ({"a": 2}, "a", ["a"])]:
        with pytest.raises(ValueError, match=r"field|width|one-hot"):
            FeatureSchema(*arguments)


def test_a_gradient_of_zero_gives_no_graph():
    model = gcn()
    assert grain(model, {k: torch.zeros_like(v) for k, v in model.named_parameters()}, SCHEMA).graph is None


@pytest.mark.parametrize("runs", [1, 3])
def test_the_baselines_win_against_no_defense(runs):
    model, truth = MODELS["sage"](), molecule("CC(=O)NCS")
    given = gradient(model, truth)
    score = score_graph(truth, dlg(model, given, SCHEMA, [6], runs=runs, steps=150).graph, SCHEMA)
    blind = score_graph(
        truth, dlg(model, {k: torch.randn_like(v) for k, v in given.items()}, SCHEMA, [6], steps=20).graph, SCHEMA
    )
    assert score.node_recall >= 0.5
    assert blind.node_recall == 0


@given(st.integers(0, 1000))
def test_scores_ignore_the_order_of_nodes(seed):
    truth = coloured(nx.gnm_random_graph(7, 8, seed), seed)
    order = torch.randperm(7, generator=torch.Generator().manual_seed(seed))
    moved = Data(x=truth.x[order], edge_index=order.argsort()[truth.edge_index])
    assert score_graph(truth, moved, PLAIN) == GraphScore(True, *[1.0] * 7)


def test_scores_against_counts_by_hand():
    schema = FeatureSchema({"colour": 4})

    def path(*colours):
        ends = torch.arange(len(colours)).unfold(0, 2, 1).T
        return Data(x=F.one_hot(torch.tensor(colours), 4).float(), edge_index=torch.cat([ends, ends.flip(0)], 1))

    short = score_graph(path(0, 1, 2, 3), path(0, 1, 2), schema)
    assert (short.exact, short.node_precision, short.node_recall, short.edge_precision) == (False, 1, 0.75, 1)
    assert (short.edge_recall, short.gsm0) == (pytest.approx(2 / 3), 0.75)
    swapped = score_graph(path(0, 1, 2, 3), path(0, 2, 1, 3), schema)
    assert (swapped.exact, swapped.gsm0, swapped.edge_recall) == (False, 1, pytest.approx(1 / 3))
    assert 0 <= swapped.gsm1 < 1
    assert score_graph(path(0, 1), None, schema) == GraphScore()
    assert [score.exact for _, score in score_batch([path(0, 1)] * 2, [path(1, 0)], schema)] == [True, False]
    assert score_batch([path(0, 1)], [], schema) == [(None, GraphScore())]
