import numpy as np
import pytest
import torch
from scipy.spatial.distance import correlation
from support.networks import communities
from torch_geometric.utils import to_undirected

from attacks.audit import one_run_audit
from attacks.links import candidate_pairs, link_stealing, linkteller, plant_canary_edges, score_canary_edges
from attacks.membership import score_membership
from privacy import PrivacyError
from privacy.graphs import fit_edge_private
from privacy.graphs.aggregation import NoisySums
from privarena.models import nodes


@pytest.fixture(scope="module")
def case():
    """A graph with canaries, an ordinary GCN of it, and an edge-private classifier."""
    torch.manual_seed(0)
    data = communities(degree=2)
    known = to_undirected(data.edge_index)
    canaries = plant_canary_edges(known, data.train_mask, 100)
    data.edge_index, network = canaries.edge_index, nodes.gcn((None, 6), 3, 16, 2, 0.5)
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    nodes.train(network, optimizer, data.x, data.edge_index, data.train_mask, data.y[data.train_mask], 20)
    private = fit_edge_private(data, epsilon=1, delta=1e-5, insecure_noise_seed=0)
    return data, canaries, lambda x: network.double()(x.double(), data.edge_index).softmax(1), private


def test_link_stealing_beats_the_floor_against_a_gcn_and_not_against_edge_privacy(case):
    data, _, gcn, private = case
    pairs, is_edge = candidate_pairs(data.edge_index, 300, 1000)
    exposed, defended, floor = (
        score_membership(link_stealing(chances, pairs), is_edge)
        for chances in (gcn(data.x), private.predict(data.x), private.predict(data.x, use_edges=False))
    )
    assert exposed.auc > floor.auc + 0.15
    assert 0.5 < floor.auc_interval[0] < defended.auc < floor.auc + 0.05
    pairs, is_edge = candidate_pairs(data.edge_index, 300, 1000, classes=data.y)
    assert score_membership(link_stealing(gcn(data.x), pairs), is_edge).auc_interval[0] > 0.55


def test_knowing_every_class_wins_on_any_pairs_and_not_on_pairs_of_the_same_classes():
    data = communities()
    plain, matched = (
        score_membership(link_stealing(torch.eye(3)[data.y], pairs), is_edge).auc
        for pairs, is_edge in (candidate_pairs(data.edge_index, 300, 300, classes=own) for own in (None, data.y))
    )
    assert (plain > 0.75, matched) == (True, pytest.approx(0.5))


def test_link_stealing_is_the_correlation_and_ranks_two_classes_too():
    chances = torch.rand(2, 5).softmax(1)
    assert link_stealing(chances, torch.tensor([[0], [1]])) == pytest.approx([1 - correlation(*chances)], abs=1e-6)
    near, far = link_stealing(torch.tensor([[0.9, 0.1], [0.8, 0.2], [0.6, 0.4]]), torch.tensor([[0, 0], [1, 2]]))
    assert near > far


def test_linkteller_wins_against_a_gcn_and_finds_no_influence_in_cached_sums(case):
    data, _, gcn, private = case
    pairs, is_edge = candidate_pairs(data.edge_index, 300, 50)
    assert score_membership(linkteller(gcn, data.x.double(), pairs), is_edge).auc > 0.97
    assert not linkteller(private.predict, data.x.double(), pairs).any()


def test_linkteller_follows_an_edges_direction_from_a_node_with_no_features_and_refuses_dropout():
    x, pairs = torch.zeros(2, 3, dtype=torch.float64), torch.tensor([[0, 1], [1, 0]])
    assert linkteller(lambda x: x.cumsum(0), x, pairs).tolist() == pytest.approx([3**0.5, 0])
    with pytest.raises(PrivacyError, match="eval mode"):
        linkteller(torch.rand_like, x, pairs)


def test_canary_edges_win_against_a_gcn(case):
    data, canaries, gcn, _ = case
    assert one_run_audit(linkteller(gcn, data.x.double(), canaries.pairs), canaries.included).epsilon(1e-5) > 1.5


@pytest.mark.parametrize(("directed", "too_loud"), [(False, 1), (True, 1), (False, 2)])
def test_canary_edges_come_near_an_honest_claim_and_refute_twice_the_sensitivity(directed, too_loud, monkeypatch):
    honest = NoisySums.__call__

    def faulty(self, vectors):
        return honest(self, vectors) + (too_loud - 1) * (self._edges @ vectors)

    monkeypatch.setattr(NoisySums, "__call__", faulty)
    data = communities(3000, degree=1)
    known, canaries = data.edge_index, plant_canary_edges(data.edge_index, data.train_mask, 1500, directed=directed)
    data.edge_index = canaries.edge_index
    model = fit_edge_private(data, epsilon=3, delta=1e-5, directed=directed, insecure_noise_seed=0)
    scores = score_canary_edges(model, known, canaries.pairs, directed=directed)
    inside, outside = scores[canaries.included], scores[~canaries.included]
    claimed = model.report.to_dict()["risk"]["gdp"]["mu"]
    assert (inside.mean() - outside.mean()) / outside.std() == pytest.approx(too_loud * claimed, abs=0.15)
    report = model.report.extended([one_run_audit(scores, canaries.included)])
    assert report.epsilon == (3 if too_loud == 1 else None)


def test_the_canaries_owe_nothing_to_the_edges_and_none_was_an_edge_already():
    mask, nothing = torch.arange(40) < 20, torch.zeros(2, 0, dtype=torch.int64)
    free = plant_canary_edges(nothing, mask, 10)
    taken = plant_canary_edges(free.pairs[:, :1].flip(0), mask, 10)
    assert (len(free.pairs.unique()), bool(mask[free.pairs[1]].any())) == (20, False)
    assert (taken.pairs.tolist(), taken.included.tolist()) == (free.pairs[:, 1:].tolist(), free.included[1:].tolist())
    with pytest.raises(PrivacyError, match="room for 20"):
        plant_canary_edges(nothing, mask, 21)


def test_candidates_are_distinct_and_rightly_marked_and_a_clique_has_none():
    edges = communities(30).edge_index
    pairs, is_edge = candidate_pairs(edges, 30, 1000)
    linked, asked = {*map(frozenset, edges.T.tolist())}, [*map(frozenset, pairs.T.tolist())]
    assert [one in linked for one in asked] == is_edge.tolist()
    assert (len(set(asked)), np.mean(is_edge), {*map(len, asked)}) == (len(asked), 0.5, {2})
    classes = torch.arange(30) % 4 - 1
    pairs, is_edge = candidate_pairs(edges, 30, 1000, classes=classes)
    kinds = [sorted(classes[pairs[:, own]].T.tolist()) for own in (is_edge, ~is_edge)]
    assert (kinds[0], int(classes[pairs[1]].min())) == (kinds[1], 0)
    with pytest.raises(PrivacyError, match="2 unlinked pairs"):
        candidate_pairs(torch.ones(5, 5).nonzero().T, 5, 10)
