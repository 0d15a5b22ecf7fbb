"""Edge and node privacy on one graph: sensitivity by brute force, the noise, the ledger and the report."""

import copy
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from support.networks import accuracy, communities

from privacy import BudgetExceededError, LedgerFile, PrivacyError, Report
from privacy.counts import Counter
from privacy.graphs import (
    EdgeAggregator,
    NodeClassifier,
    edge_private,
    fit_edge_private,
    fit_node_private,
    node_private,
    regression,
)
from privacy.graphs.aggregation import to_receivers
from privacy.graphs.classifier import Layer
from privacy.graphs.inputs import adjacency

LEVEL = {"epsilon": 8, "delta": 1e-5}
SHAPES = {"star": [(0, leaf) for leaf in range(1, 6)], "clique": [*itertools.combinations(range(5), 2)]}


def untidy(pairs):
    """With repeats and self-loops, and every other edge listed both ways."""
    return [*pairs, *pairs[:3], *((second, first) for first, second in pairs[::2]), (0, 0), (3, 3)]


def index(pairs):
    return torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T


def tiny(pairs, kept=range(6)):
    kept, x = list(kept), torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    edges = [(kept.index(first), kept.index(second)) for first, second in pairs if {first, second} <= {*kept}]
    nodes = torch.tensor(kept)
    return SimpleNamespace(x=x[kept], y=nodes % 3, edge_index=index(edges), train_mask=nodes < 4)


def fixed_layer(inputs):
    return Layer(np.random.default_rng(0).normal(size=(inputs.shape[1], 3)), np.zeros(3))


@pytest.fixture
def exact(monkeypatch):
    """Collects each hop's sums before their noise, in units of the claimed sensitivity. Every graph gets the same
    answer, as composition requires."""
    seen = []

    def noisy(self, counts, share):
        seen.append(counts.copy())
        return np.tile([0.3, -1.0, 0.7], (len(counts), 1))

    monkeypatch.setattr(Counter, "noisy", noisy)
    return seen


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_no_edge_moves_a_hop_past_its_sensitivity_or_reaches_anything_else(shape, directed, exact, monkeypatch):
    monkeypatch.setattr(regression, "fit", lambda rows, *_, **__: (fixed_layer(rows), fixed_layer(rows)(rows)))
    monkeypatch.setattr(edge_private, "_learners", lambda count, classes: np.arange(count) % 2 == 1)

    def run(pairs):
        model = fit_edge_private(data := tiny(pairs), **LEVEL, hops=2, directed=directed)
        return np.stack([exact.pop(-2), exact.pop()]), model.predict(data.x), np.stack(model.sent)

    pairs, unit, moves = untidy(SHAPES[shape]), tuple if directed else frozenset, []
    sums, predictions, sent = run(pairs)
    for edge in set(map(unit, pairs)):
        other_sums, other_predictions, other_sent = run([pair for pair in pairs if unit(pair) != edge])
        moves += np.linalg.norm(sums - other_sums, axis=(1, 2)).tolist()
        assert torch.equal(predictions, other_predictions)
        assert np.array_equal(sent, other_sent)
    assert 1 - 1e-9 < max(moves) <= 1


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize(("shape", "cap"), [("star", 5), ("clique", 4)])
def test_no_node_moves_the_other_rows_past_their_sensitivity_or_changes_another_record(
    shape, cap, directed, exact, monkeypatch
):
    records = []

    def fit(self, inputs, offsets, steps):
        records.append(np.hstack([inputs, offsets, self.graph.labels[:, None]]))
        return fixed_layer(inputs)

    monkeypatch.setattr(node_private._Trainer, "fit", fit)
    monkeypatch.setattr(node_private, "calibrate_noise_multiplier", lambda *_: 1.0)

    def run(kept):
        exact.clear(), records.clear()
        data = tiny(untidy(SHAPES[shape]), kept)
        fit_node_private(data, **LEVEL, classes=3, hops=2, max_degree=cap, directed=directed)
        return np.stack(exact), [*records]

    (sums, whole), moves = run(range(6)), []
    for node in range(6):
        other_sums, others = run(kept := [one for one in range(6) if one != node])
        moves += np.linalg.norm(sums[:, kept] - other_sums, axis=(1, 2)).tolist()
        for stage, other in zip(whole, others, strict=True):
            assert np.allclose(stage[[one for one in kept if one < 4]], other, rtol=0, atol=1e-12)
    assert 1 - 1e-9 < max(moves) <= 1


@pytest.mark.parametrize("receives", [*itertools.product([False, True], repeat=2)])
def test_an_edge_stays_within_its_sensitivity_whichever_of_its_ends_get_sums(receives):
    weights = to_receivers(adjacency(index([(0, 1), (1, 0), (0, 1)]), 2, False), np.array(receives)).toarray()
    assert (weights**2).sum() == pytest.approx(2 * any(receives))


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=12),
    st.lists(st.floats(), min_size=10, max_size=10),
    st.booleans(),
)
def test_whatever_the_vectors_one_row_of_the_edge_list_moves_the_sums_by_the_sensitivity_at_most(
    pairs, values, directed
):
    vectors = torch.tensor(values, dtype=torch.float64).view(5, 2)
    first, second = (
        EdgeAggregator(index(own), 5, **LEVEL, directed=directed, insecure_noise_seed=0).sum(vectors)
        for own in (pairs, pairs[1:])
    )
    assert (first - second).norm() <= (1 if directed else math.sqrt(2)) + 1e-3  # the sums are rounded to a grid


def test_repeats_count_once_self_loops_never_and_one_way_edges_as_stated():
    edges = index([(0, 1), (0, 1), (1, 0), (2, 2), (2, 1)])
    assert adjacency(edges, 3, False).toarray().tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    assert adjacency(edges, 3, True).toarray().tolist() == [[0, 1, 0], [1, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize(("directed", "hops", "secure"), [(False, 1, False), (False, 3, True), (True, 2, False)])
def test_the_noise_that_is_drawn_gives_the_stated_epsilon_in_closed_form(directed, hops, secure):
    aggregator = EdgeAggregator(index([]), 20_000, **LEVEL, hops=hops, directed=directed, secure_mode=secure)
    drawn = torch.stack([aggregator.sum(torch.ones(20_000, 4)).flatten() for _ in range(hops)])
    assert drawn.std(1).tolist() == pytest.approx([aggregator.deviation] * hops, rel=0.015)
    assert hops == 1 or abs(torch.corrcoef(drawn)[0, 1]) < 0.02
    mu = math.sqrt(hops * (1 if directed else 2)) / aggregator.deviation
    assert 0.9e-5 < norm.cdf(mu / 2 - 8 / mu) - math.exp(8) * norm.cdf(-mu / 2 - 8 / mu) <= 1e-5
    assert (aggregator.report().epsilon, aggregator.report().basis) == (8, "testing")
    with pytest.raises(BudgetExceededError, match="planned hops"):
        aggregator.sum(torch.ones(20_000, 4))
    with pytest.raises(PrivacyError, match="spent twice"):
        copy.deepcopy(aggregator)


def test_the_ledger_is_charged_once_before_the_first_sum_and_holds_one_unit(tmp_path):
    file, edges = LedgerFile(tmp_path / "ledger.json", budget=9), index([(0, 1)])
    aggregator = EdgeAggregator(edges, 2, **LEVEL, hops=2, ledger=file)
    for _ in range(2):
        aggregator.sum(torch.eye(2))
        assert 7.99 < file.get_epsilon(1e-5) <= 8
    with pytest.raises(BudgetExceededError):
        EdgeAggregator(edges, 2, **LEVEL, ledger=file).sum(torch.eye(2))
    with pytest.raises(PrivacyError, match="one kind of edge"):
        EdgeAggregator(edges, 2, epsilon=1, delta=1e-5, directed=True, ledger=file).sum(torch.eye(2))
    with pytest.raises(PrivacyError, match="don't compose"):
        file.charge("counts", noise_multiplier=50)
    file.charge("degrees", noise_multiplier=50, neighbours="add_remove_edge")
    report = file.report(1e-5, group_size=2)
    assert "any group of 2 edges" in report.to_dict()["summary"][0]
    assert {one.status for one in report.assumptions} == {"unchecked"}


@pytest.fixture(scope="module")
def trained():
    """Large enough that some training nodes only send."""
    return (data := communities(900)), fit_edge_private(data, **LEVEL, insecure_noise_seed=0)


def test_edges_raise_the_accuracy_and_the_report_names_its_unit(trained):
    data, model = trained
    assert accuracy(model.predict(data.x), data) > 0.95 > 0.7 > accuracy(model.predict(data.x, use_edges=False), data)
    assert (int(model.receives.sum()), model.sums[0][~model.receives].any()) == (450 + 300, False)
    figures, text = model.report.to_dict(), " ".join(str(model.report).split())
    assert (figures["epsilon"], figures["basis"], figures["neighbours"]) == (8, "construction", "add_remove_edge")
    assert all(words in text for words in ("adding or removing any one edge", "ε protects edges only"))
    assert "teacher" not in text
    assert Report.recomputed(figures).to_dict() == figures


def test_it_learns_where_linked_nodes_differ_and_features_are_badly_scaled_and_reads_no_other_label():
    data = communities(shift=1)
    given = SimpleNamespace(**data.to_dict() | {"x": data.x * 10.0 ** torch.arange(-3, 3) + 1000})
    given.y = torch.where(data.train_mask, data.y, torch.nan)
    model = fit_edge_private(given, **LEVEL, hops=2, directed=True, insecure_noise_seed=0)
    assert accuracy(model.predict(given.x), data) > 0.85
    assert accuracy(model.predict(given.x, use_edges=False), data) > 0.55
    assert "any one directed edge" in model.report.to_dict()["summary"][0]
    assert "listed both ways is a group of 2" in model.report.assumptions[-1].detail


def test_the_regression_agrees_with_scikit_learns_and_survives_a_class_of_one_node():
    data = communities()
    x, y = data.x.double().numpy(), data.y.numpy()
    ours = np.exp(regression._solve(x, y, 3, 0, 2.0, None)[0](x))
    assert np.abs(ours - LogisticRegression(C=0.5).fit(x, y).predict_proba(x)).max() < 0.01
    layer, held_out = regression.fit(x[:30], np.array([*y[:29], 3]), 5)
    assert np.isfinite(held_out).all()
    assert held_out[29, 3] < layer(x[29:30])[0, 3]


def test_a_saved_classifier_predicts_the_same_and_refuses_other_nodes(trained, tmp_path):
    data, model = trained
    model.save(path := tmp_path / "model.safetensors")
    loaded = NodeClassifier.load(path)
    assert torch.allclose(loaded.predict(data.x.to_sparse()), model.predict(data.x))
    assert loaded.report.to_dict() == model.report.to_dict()
    assert loaded.predict(data.x[:5], use_edges=False).shape == (5, 3)
    with pytest.raises(PrivacyError, match="would be a new release"):
        loaded.predict(data.x[:5])
    with pytest.raises(PrivacyError, match="not the whole graph"):
        loaded.predict(data)
    with pytest.raises(PrivacyError, match=r"no file .*classifier\.safetensors"):
        NodeClassifier.load(tmp_path)
    path.write_bytes(path.read_bytes().replace(b'{\\"format\\": 1, \\"kind', b'{\\"format\\": 7, \\"kind'))
    with pytest.raises(PrivacyError, match="this version reads"):
        NodeClassifier.load(path)


def test_node_privacy_composes_its_stages_and_saves_no_nodes_row(tmp_path):
    import dp_accounting as dp

    data, file = communities(1200, degree=6), LedgerFile(tmp_path / "ledger.json", budget=9)
    settings = {"classes": 3, "hops": 1, "max_degree": 6, "directed": True, "steps": 24, "ledger": file}
    model = fit_node_private(data, **LEVEL, **settings, insecure_noise_seed=0)
    assert accuracy(model.predict(data.x), data) > accuracy(model.predict(data.x, use_edges=False), data) + 0.05
    stages = [one["segments"][0] for one in model.report.to_dict()["ledger"]["entries"] if one["kind"] == "training"]
    accountant = dp.pld.PLDAccountant(value_discretization_interval=0.005)
    accountant.compose(dp.GaussianDpEvent(model.deviation / math.sqrt(6)))
    for stage in stages:
        accountant.compose(
            dp.PoissonSampledDpEvent(0.25, dp.GaussianDpEvent(stage["noise_multiplier"])), stage["steps"]
        )
    assert [stage["steps"] for stage in stages] == [24, 6]
    assert [accountant.get_epsilon(1e-5), file.get_epsilon(1e-5)] == pytest.approx([8, model.report.epsilon], abs=0.03)
    text = " ".join(str(model.report).split())
    assert all(words in text for words in ("any one node", "that node alone", "cap on degrees", "by construction"))
    with pytest.raises(PrivacyError, match="Give each unit its own"):
        file.charge("subgraphs", noise_multiplier=50)
    model.save(tmp_path / "model.safetensors")
    assert {name.partition(".")[0] for name in load_file(tmp_path / "model.safetensors")} == {"weight", "bias"}
    spent = file.get_epsilon(1e-5)
    with pytest.raises(BudgetExceededError):
        fit_node_private(data, **LEVEL, **settings)
    assert file.get_epsilon(1e-5) == spent


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "state max_degree"), ({"max_degree": 4}, "isn't cut to fit"), ({"classes": 2}, "classes must be")],
)
def test_node_privacy_takes_no_cap_and_no_class_from_the_data(options, cause):
    with pytest.raises(PrivacyError, match=cause):
        fit_node_private(tiny(SHAPES["star"]), **LEVEL, **{"classes": 3, "hops": 1} | options)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"x": None}, {}, "data has no x"),
        ({"x": torch.full((6, 2), torch.nan)}, {}, "NaN or infinite"),
        ({"y": torch.zeros(1)}, {}, "one class for each of the 6 nodes"),
        ({"y": torch.full((6,), -1)}, {}, "out of train_mask"),
        ({"y": torch.rand(6)}, {}, "whole number"),
        ({"train_mask": None}, {}, "which nodes' labels"),
        ({"train_mask": torch.arange(6)}, {}, "True or False"),
        ({"edge_index": index([(0, 6)])}, {}, "outside 0 to 5"),
        ({"edge_index": index([(0, -1)])}, {}, "outside 0 to 5"),
        ({"edge_index": torch.zeros(3, 2, dtype=torch.int64)}, {}, r"shape \[2, edges\]"),
        ({}, {"directed": None}, "directed must be"),
        ({}, {"hops": 0}, "hops must be"),
        ({}, {"hops": 99}, "16 at most"),
        ({}, {"epsilon": 0}, "^epsilon must be"),
        ({}, {"delta": 1}, "delta must lie"),
        ({}, {"secure_mode": True, "insecure_noise_seed": 0}, "can't be combined"),
    ],
)
def test_bad_input_names_its_cause(change, options, cause):
    with pytest.raises(PrivacyError, match=cause):
        fit_edge_private(SimpleNamespace(**vars(tiny(SHAPES["star"])) | change), **LEVEL | options)
