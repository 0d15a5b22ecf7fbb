"""GRAIN against clients that do more than send one plain gradient."""

import copy
from dataclasses import replace

import networkx as nx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import (
    ASPIRIN,
    CAFFEINE,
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

from attacks.graph import (
    MOLECULES,
    FeatureSchema,
    LeakScore,
    Reconstruction,
    UnattackableError,
    dlg,
    grain,
    score_graph,
    score_leak,
)
from attacks.graph.assembling.ambiguity import may_hide_features
from attacks.graph.reading.network import Network
from privarena.data.molecules import BOND_FIELDS
from privarena.models import GCN, GINE, StockGNN

BONDS = replace(SCHEMA, edge_fields=BOND_FIELDS)
SMALL, SHAPE = "CC(=O)NCS", (None, W)


def attack(model, given, schema=SCHEMA, **options):
    return grain(model, given, schema, time_limit=120, prior=MOLECULES, **options)


def update(model, *graphs, steps=5, **options):
    """FedAvg's client, by torch's own optimizer."""
    client = copy.deepcopy(model)
    optimizer = torch.optim.SGD(client.parameters(), **{"lr": 0.01} | options)
    for _ in range(steps):
        for parameter, own in zip(client.parameters(), gradient(client, *graphs).values(), strict=True):
            parameter.grad = own
        optimizer.step()
    return {name: one - client.state_dict()[name] for name, one in model.state_dict().items()}


def stars(graph, centres):
    rows = [tuple(row) for row in graph.x.tolist()]
    return {(rows[v], *sorted(rows[u] for u in graph.edge_index[0, graph.edge_index[1] == v])) for v in centres}


def named_stars(found):
    rows = [tuple(row) for row in found.nodes.tolist()]
    return {(rows[centre], *sorted(rows[one] for one in others)) for centre, *others in found.neighbourhoods}


@pytest.mark.parametrize("heads", [0, 2])
def test_five_local_steps(heads):
    model, truth = GCN(SHAPE, 2, 200, 2, "mean", heads), molecule(NICOTINE)
    before = copy.deepcopy(model.state_dict())
    found = attack(model, update(model, truth), local_steps=5, lr=0.01)
    assert (found.stopped, same(found.graph, truth)) == ("solved", True)
    assert all(torch.equal(before[key], value) for key, value in model.state_dict().items())


@pytest.mark.parametrize(("options", "lr"), [({}, None), ({"momentum": 0.5}, 0.01)])
def test_steps_that_cannot_be_run_again_are_never_called_solved(options, lr):
    model, truth = gcn(width=200), molecule(SMALL)
    found = attack(model, update(model, truth, **options), local_steps=5, lr=lr)
    assert (found.stopped, found.likely, same(found.graph, truth)) == ("approximate", False, True)
    assert "local steps" in found.reason


def test_local_steps_on_several_graphs_leak_their_neighbourhoods():
    model, truths = gcn(width=200), [molecule(SMALL), molecule("OCCCl")]
    found = attack(model, update(model, *truths), local_steps=5, lr=0.01, graph_count=2)
    assert (found.stopped, "can't be told apart" in found.reason) == ("partial", True)
    assert all(stars(one, range(len(one.x))) <= named_stars(found) for one in truths)


class Encoded(nn.Module):
    """Encoders for atoms and for bonds, and edge_attr in third place under another name."""

    def __init__(self):
        super().__init__()
        self.atoms, self.bonds, self.head = nn.Linear(W, 96), nn.Linear(7, 96), nn.Linear(96, 2)
        self.convs = nn.ModuleList(pyg.GINEConv(pyg.MLP([96, 128, 96], norm=None), eps=0.2) for _ in range(2))

    def forward(self, x, edge_index, edge_attr, batch):
        x, edge_attr = self.atoms(x), self.bonds(edge_attr)
        for conv in self.convs:
            x = conv(x, edge_index, edge_attr).relu()
        return self.head(pyg.global_add_pool(x, batch))


@pytest.mark.parametrize(
    "make", [Encoded, lambda: GINE(SHAPE, 2, 128, 2, 7, encoder=False), lambda: GCN(SHAPE, 2, 128, 2, "mean", 2, 0, 7)]
)
def test_bonds_are_recovered_with_the_graph(make):
    model, truth = make(), molecule("N#CC=CC(C)=O", bonds=True)
    found = attack(model, gradient(model, truth), BONDS)
    assert (found.stopped, same(found.graph, truth)) == ("solved", True)
    assert score_leak([truth], found, BONDS) == LeakScore(1, 1, 1, 1)


@settings(max_examples=5)
@given(st.integers(0, 10_000), st.integers(2, 8))
def test_with_edge_features_what_is_solved_gives_the_gradient_and_what_is_unique_is_the_truth(seed, size):
    torch.manual_seed(seed)
    truth, schema = coloured(nx.gnm_random_graph(size, size, seed), seed), replace(PLAIN, edge_fields={"kind": 3})
    truth.edge_attr = F.one_hot(truth.edge_index.prod(0) % 3, 3).float()
    given = gradient(model := GINE((None, PLAIN.width), 2, 96, 2, 3, "sum"), truth)
    found = grain(model, given, schema, time_limit=120)
    assert found.stopped == "solved"
    assert all(torch.allclose(one, given[key], atol=1e-5) for key, one in gradient(model, found.graph).items())
    assert not found.unique or same(found.graph, truth)


def test_a_graph_with_its_bonds_in_other_places_is_not_exact():
    truth = molecule("C1=CC=CC=CC=C1", bonds=True)
    single, double = truth.edge_attr.unique(dim=0)
    is_first_half = (truth.edge_index.min(0).values < 4) & (truth.edge_index.max(0).values <= 4)
    ring = Data(truth.x, truth.edge_index, torch.where(is_first_half[:, None], single, double))
    assert (score_graph(truth, ring, BONDS).edge_recall, score_graph(truth, ring, BONDS).exact) == (1, False)
    assert score_graph(truth, ring, SCHEMA).exact
    assert score_graph(truth, truth, BONDS).exact


def standardised(smiles):
    x = torch.cat([molecule(one).x for one in (ASPIRIN, CAFFEINE, NICOTINE, SMALL, "C[N+](C)(C)CBr", "N#CF")])
    truth = molecule(smiles)
    truth.x = (truth.x - x.mean(0)) / x.std(0).where(x.std(0) > 0, 1)
    return truth, replace(SCHEMA, mean=x.mean(0), std=x.std(0))


@pytest.mark.parametrize(("heads", "steps"), [(2, 1), (0, 5)])
def test_standardised_inputs(heads, steps):
    model, (truth, schema) = GCN(SHAPE, 2, 200, 2, "mean", heads), standardised(NICOTINE)
    given = gradient(model, truth) if steps == 1 else update(model, truth, lr=1e-3)
    found = attack(model, given, schema, local_steps=steps, lr=1e-3)
    assert (found.stopped, same(found.graph, truth)) == ("solved", True)
    assert torch.equal(found.values, molecule(NICOTINE).x.any(0))
    assert score_graph(truth, found.graph, schema).exact


def test_a_model_that_standardises_for_itself_and_in_which_every_value_occurs():
    schema, norm = FeatureSchema({"colour": 2, "degree": 3}, degree="degree"), nn.BatchNorm1d(5).eval()
    norm.running_mean, norm.running_var = torch.rand(5), torch.rand(5) + 0.1
    model = gcn(5)
    model.register_forward_pre_hook(lambda own, args: (own.norm(args[0]), *args[1:]))
    model.norm, graph = norm, nx.path_graph(4)
    graph.add_node(4)
    truth = coloured(graph, 1, schema)
    assert truth.x.any(0).all()
    assert same(grain(model, gradient(model, truth), schema, time_limit=120).graph, truth)


@pytest.mark.parametrize("last", [True, False])
def test_a_loss_on_some_nodes_leaks_them_and_their_neighbours(last):
    model, truth = gcn(width=200, pool=None, last=last), molecule("OCCN(C)CC(=O)CSCCl")
    F.cross_entropy(model(truth.x, truth.edge_index, None)[[0, 3]], torch.tensor([0, 1])).backward()
    found = attack(model, {name: one.grad for name, one in model.named_parameters()})
    assert (found.stopped, "only some nodes" in found.reason) == ("partial", True)
    assert named_stars(found) == stars(truth, range(6))


@pytest.mark.parametrize("heads", [0, 2])
def test_pygs_own_models_with_two_layers(heads):
    model, truth = StockGNN(SHAPE, 2, 128, 2, heads=heads), molecule("CC(C)C(=O)NCS")
    found = attack(model, gradient(model, truth))
    assert (found.stopped, same(found.graph, truth)) == ("solved", True)
    assert "No activation follows body.convs.1" in found.reason


@pytest.mark.parametrize("kind", [pyg.GCN, pyg.GAT])
def test_pygs_own_two_layers_that_give_each_nodes_logits(kind):
    model, truth = kind(W, 128, 2, 3), molecule(SMALL)
    F.cross_entropy(model(truth.x, truth.edge_index), torch.arange(6) % 3).backward()
    found = attack(model, {name: one.grad for name, one in model.named_parameters()})
    assert (found.stopped, same(found.graph, truth)) == ("uncounted", True)


def test_dropout_after_each_layer():
    model, truth = GCN(SHAPE, 2, 300, 2, "mean", heads=2, dropout=0.5), molecule("CC(C)C(=O)NCS")
    found = attack(model, gradient(model, truth))
    assert (found.stopped, same(found.graph, truth), model.training) == ("approximate", True, True)
    assert "Dropout after the first convolution" in found.reason


def test_dropout_before_the_head_hides_nothing():
    model, truth = gcn(width=200), molecule(NICOTINE)
    model.head = nn.Sequential(nn.Dropout(), model.head)
    found = attack(model, gradient(model, truth))
    assert (found.stopped, same(found.graph, truth)) == ("solved", True)


def test_dropout_in_pygs_own_models():
    truth = molecule(SMALL)
    plain, attending = (StockGNN(SHAPE, 2, 300, 2, heads=heads, dropout=0.2) for heads in (0, 2))
    assert same(attack(plain, gradient(plain, truth)).graph, truth)
    found = attack(attending, gradient(attending, truth))
    assert (found.stopped, found.graph, "attention weights" in found.reason) == ("partial", None, True)
    assert torch.equal(found.values, truth.x.any(0))


def test_a_batch_of_eight():
    truths = [
        molecule(one) for one in ("CCO", "CCCN", "CC(C)=O", "OCCCS", "CC(N)CCO", "CSC(C)=O", "CCCCOCN", "NCC(C)(C)CCO")
    ]
    model = GCN(SHAPE, 2, 200, 2, "mean", heads=2)
    found = attack(model, gradient(model, *truths))
    assert (found.stopped, len(found.graphs), found.unique is True) == ("solved", 8, False)
    assert all(any(same(truth, graph) for graph in found.graphs) for truth in truths)


def test_leaks_against_counts_by_hand():
    schema, rows = FeatureSchema({"colour": 4}), torch.eye(4)
    path = Data(rows[:3], torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]]))
    found = Reconstruction("partial", rows.any(0), rows[[1, 0, 3, 2]], [(1, 0), (0, 1, 2)])
    assert score_leak([path], found, schema) == LeakScore(0.75, 1, 0.5, 1 / 3)


def test_bad_input_names_its_cause():
    plain, bonded = gcn(width=16), GINE(SHAPE, 2, 16, 2, 7)
    given, with_bonds = gradient(plain, molecule("CO")), gradient(bonded, molecule("CO", bonds=True))
    for call, cause in [
        (lambda: grain(plain, given, SCHEMA, local_steps=0), "local_steps"),
        (lambda: grain(plain, given, SCHEMA, lr=-1), "lr"),
        (lambda: grain(plain, given, SCHEMA, graph_count=1.5), "graph_count"),
        (lambda: grain(plain, {"head.bias": torch.ones(3)}, SCHEMA, local_steps=2), "of shape"),
        (lambda: replace(SCHEMA, mean=[0.0]), "each of the 155 columns"),
        (lambda: replace(SCHEMA, std=-torch.ones(W)), "none below 0"),
        (lambda: replace(SCHEMA, edge_fields={"a": 20, "b": 20}), "400 kinds of edge"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    for call, cause in [
        (lambda: grain(bonded, with_bonds, SCHEMA), "state the schema's edge_fields"),
        (lambda: grain(plain, given, BONDS), "edge_attr"),
        (lambda: dlg(bonded, with_bonds, BONDS, [2]), "baselines don't recover edge features"),
    ]:
        with pytest.raises(UnattackableError, match=cause):
            call()


@pytest.mark.parametrize("last", [False, True])
def test_a_graph_that_lacks_a_lone_node_is_not_called_solved(last):
    model = Stack(pair(pyg.SAGEConv), nn.Linear(128, 2), pyg.global_add_pool, last=last)
    assert attack(model, gradient(model, molecule(SMALL))).stopped == "solved"
    found = attack(model, gradient(model, salt := molecule(SMALL + ".[Na+]")))
    assert same(found.graph, salt) or (found.stopped, found.likely, found.unique) == ("approximate", False, None)


def test_one_graph_is_not_unique_for_a_client_that_holds_two():
    model = gcn(pool=pyg.global_add_pool)
    given = gradient(model, molecule(SMALL), molecule(SMALL), labels=torch.tensor([0, 0]))
    assert (attack(model, given).unique, attack(model, given, graph_count=2).unique) == (True, None)


def test_a_linear_encoder_leaves_features_as_hidden_as_without_it():
    """Nodes 0 and 1 have the same neighbours and each other, so a GCN only ever sums their features."""
    body = Stack(pair(pyg.GCNConv, 64, 64), nn.Linear(64, 2), pyg.global_add_pool)
    layers = [(nn.Linear(PLAIN.width, 64), "x -> x"), (body, "x, edge_index, batch -> x")]
    model = pyg.Sequential("x, edge_index, batch", layers)
    one = coloured(nx.Graph([(0, 1), (0, 2), (1, 2), (2, 3)]))
    one.x[:2, :11] = torch.eye(11)[[0, 1]] + torch.eye(11)[[6, 7]]
    other = one.clone()
    other.x[:2, :6] = one.x[[1, 0], :6]
    assert not same(one, other)
    torch.testing.assert_close(gradient(model, one), gradient(model, other))
    assert may_hide_features(Network(model, PLAIN), one)
