"""`data.task=nodes`: its files, its defaults, and what a sweep publishes and says."""

import json
from pathlib import Path

import pandas as pd
import pytest
from support.networks import communities

import privarena
from privacy.accounting.ledger import DeclaredEntry, Ledger
from privarena import results
from privarena.data import nodes
from privarena.errors import UsageError
from privarena.reports.rows import Row
from privarena.runner import builder, overrides

FILES = ["data=network", "data.task=nodes", "data.nodes=n.csv", "data.edges=e.csv"]
STATED = ["data.classes=[0,1,2]", "data.attributes={a:{min:-3,max:3},b:{min:-3,max:3},c:{min:-3,max:3}}"]
NODES = "node,label,town,age,name\nann,Yes,Graz,20,\nbob,No,Linz,30,\ncy,,Graz,,\ndi,yes,,60,\n,No,Graz,40,\n"
EDGES = "source,target\nann,bob\nbob,ann\nann,bob\ncy,cy\ncy,ann\nann,nobody\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(node_text=NODES, edge_text=EDGES, **options):
    Path("n.csv").write_text(node_text), Path("e.csv").write_text(edge_text)
    return nodes.load("n.csv", "e.csv", sizes=[], **options)


def write_communities():
    data = communities()
    ids = ["=1+1", *(f"n{node}" for node in range(1, 300))]
    frame = pd.DataFrame(data.x[:, :3].numpy(), columns=[*"abc"]).assign(node=ids, label=data.y.numpy())
    frame.to_csv("n.csv", index=False)
    pd.DataFrame(data.edge_index.T, columns=["source", "target"]).map(ids.__getitem__).to_csv("e.csv", index=False)


def test_every_node_stays_and_odd_edges_are_counted():
    source = loaded()
    assert (source.ids, source.classes) == (["ann", "bob", "cy", "di"], ["No", "Yes"])
    assert source.labels.tolist() == [1, 0, -1, 1]
    assert source.x.tolist() == [[1, 0, -1], [0, 1, -0.5], [1, 0, 0], [0, 0, 1]]
    assert sorted(source.edge_index.T.tolist()) == [[0, 1], [0, 2], [1, 0], [2, 0]]
    said = " ".join(source.notes)
    assert all(
        words in said
        for words in ("n.csv: 1 of", "e.csv: 1 of", "1 of the 6 edges", "2 rows repeat", "to itself", "values: name")
    )
    assert sorted(loaded(directed=True).edge_index.T.tolist()) == [[0, 1], [1, 0], [2, 0]]
    fewer = loaded(edge_text="source,target\ndi,bob\n")
    assert (fewer.ids, fewer.x.tolist()) == (source.ids, source.x.tolist())
    assert fewer.fingerprint != source.fingerprint


def test_ids_may_be_written_as_numpy_saves_them_and_a_stray_class_is_noted():
    source = loaded("node,label,a\n0,x,1\n10,x,2\n2,x.,1\n", f"source,target\n{0:.18e},{10:.18e}\n")
    assert (source.edge_index.tolist(), source.notes[0][:28]) == ([[1, 0], [0, 1]], "1 classes have only one node")


def test_stated_attributes_owe_nothing_to_other_nodes():
    stated = {"attributes": {"town": ["Linz", "Wien"], "age": {"min": 0, "max": 40}}, "classes": ["no", "yes"]}
    source = loaded(**stated)
    assert source.x.tolist() == [[0, 0, 0], [1, 0, 0.5], [0, 0, 0], [0, 0, 1]]
    assert loaded(NODES.replace("di,yes,,60,\n", ""), **stated).x.tolist() == source.x[:3].tolist()
    assert (source.unprotected, "Node privacy needs" in loaded(classes=["no", "yes"]).unprotected) == ("", True)


@pytest.mark.parametrize(
    ("node_text", "edge_text", "options", "cause"),
    [
        (NODES + "ann,No,Graz,1,\n", EDGES, {}, "same node twice"),
        (NODES, "source,target\n1,2\n", {}, "same ids"),
        (NODES, "source,target\n", {}, "same ids"),
        (NODES, EDGES, {"label": "name"}, "2 to 1,000 classes"),
        ("node,label\nann,a\nbob,b\n", EDGES, {}, "0 features"),
        (NODES, EDGES, {"drop": ["town"]}, "no key data.drop"),
        (NODES, EDGES, {"attributes": ["age", "Label"]}, "can't be a feature"),
    ],
)
def test_bad_files_name_their_cause(node_text, edge_text, options, cause):
    with pytest.raises(UsageError, match=cause):
        loaded(node_text, edge_text, **options)


def test_columns_that_seem_to_come_of_the_edges_are_used_only_if_they_are_listed():
    text = "node,label,grade,In-Degree,page_rank\nann,a,1,1,0.5\nbob,b,2,0,0.2\ncy,b,4,3,0.1\n"
    source = loaded(text)
    assert source.x.tolist() == loaded(text, attributes=["grade"]).x.tolist()
    assert "In-Degree, page_rank" in " ".join(source.notes)
    assert loaded(text, attributes=["grade", "page_rank"]).x.shape[1] > source.x.shape[1]


def test_removing_a_node_moves_no_other_to_another_part_of_the_split():
    def parts():
        builder.forget()
        task = builder.Builder(
            overrides.plan([*FILES, "data.held_out=0.1", "data.train_size=0.5"], False).configs[0]
        ).task
        return [{task.source.ids[node] for node in own.tolist()} for own in (task.train, task.held_out, task.test)]

    write_communities()
    whole = parts()
    assert [len(part) / 300 for part in whole] == pytest.approx([0.5, 0.1, 0.25], abs=0.07)
    assert len(set.union(*whole)) == sum(map(len, whole))
    pd.read_csv("n.csv").query("node != 'n7'").to_csv("n.csv", index=False)
    assert parts() == [part - {"n7"} for part in whole]


def stored(defense, epsilon=None, *, attack="link_stealing", auc=0.5, delta=1e-5, status="ok"):
    """Writes the result of a run on 1,000 edges or nodes."""
    name = f"{defense}{epsilon}{attack}"
    target = {"edge_dp": "EdgePrivacy", "node_dp": "NodePrivacy"}.get(defense)
    config = {"data": {"name": "network"}, "model": {"name": "gcn"}, "attack": {"name": attack}}
    config["defense"] = {"name": defense, "epsilon": epsilon, "_target_": f"privarena.defenses.graphs.{target}"}
    result = results.Result(status, name, config)
    if status == "ok":
        own, floor = ({"auc": one, "auc_interval": [one - 0.01, one + 0.01]} for one in (auc, 0.5))
        own["no_edges"] = floor
        result.release, result.kind, result.release_kind = f"{defense}{epsilon}", "links", "nodes"
        result.attack, result.utility = own | {"same_classes": own}, {"accuracy": 0.7 if defense == "node_dp" else 0.9}
    if status == "ok" and epsilon:
        entry = DeclaredEntry("", "aggregation", [[5.0, 1]], neighbours=f"add_remove_{defense[:4]}", noise="entropy")
        result.privacy = {"epsilon": epsilon, "delta": delta, "records": 1000, "ledger": Ledger(entry).to_dict()}
    Path("o/runs", name).mkdir(parents=True, exist_ok=True)
    results.write(Path("o/runs", name), result)


@pytest.fixture
def gate(cli, monkeypatch):
    monkeypatch.setattr("privarena.reports.page.page", lambda *_: "")  # its plots are slow
    return lambda limit: cli("report", "o", limit, "gate=any")


@pytest.mark.parametrize("node_run", [{"epsilon": 8}, {"epsilon": 2, "status": "failed"}])
def test_an_edges_epsilon_never_passes_a_gate_for_the_nodes(gate, node_run):
    stored("edge_dp", 2)
    done = gate("max_epsilon=3")
    assert (done.status, "with the edge as the unit of privacy, the best" in done.out) == (0, True)
    stored("node_dp", **node_run)
    done = gate("max_epsilon=3")
    assert (done.status, "with the node as the unit of privacy, nothing is within" in done.out) == (1, True)
    stored("node_dp", 3)
    done = gate("max_epsilon=3")
    assert (done.status, "best within ε ≤ 3 is node_dp" in done.out) == (0, True)


def test_a_delta_that_lets_whole_edges_leak_fails_the_gate(gate):
    stored("edge_dp", 1, delta=1e-3)
    done = gate("max_epsilon=3")
    assert (done.status, "lets whole edges leak" in done.out) == (1, True)


def test_a_small_lead_on_links_is_not_said_to_be_none(gate):
    stored("none", auc=0.54), stored("edge_dp", 4)
    done = gate("max_success=0.1")
    assert (done.status, "didn't beat chance" in done.out, "try attack=canary_edges" in done.out) == (1, False, True)


def test_linkteller_is_no_evidence_for_cached_sums(gate):
    for attack, status in (("linkteller", 1), ("link_stealing", 0)):
        stored("none", attack=attack, auc=0.9), stored("edge_dp", 500, attack=attack)
        assert gate("max_success=0.1").status == status


def test_the_task_brings_its_defaults_and_the_command_overrides_them():
    cut, whole = overrides.plan(["data=cora", "data.task=classification,nodes", "data.test_size=9"], True).configs
    assert (cut["model"]["name"], cut["epochs"], "directed" in cut["data"]) == ("gat2", 10, False)
    assert [whole[group]["name"] for group in ("model", "defense", "attack")] == [
        "node_gcn",
        "edge_dp",
        "link_stealing",
    ]
    assert whole["data"]["test_size"] == 9


def test_a_sweep_shows_the_floor_keeps_units_apart_and_publishes_only_what_is_covered(cli):
    write_communities()
    words = [*FILES, "defense=none,edge_dp,node_dp", "defense.steps=8", "epsilon=8", "epochs=15", "data.directed=true"]
    words += [*STATED, "insecure_noise_seed=0"]
    done = cli("run", "-m", *words, "out=o")
    assert done.status == 0, done.err
    found = {(one := results.read(path)).name("defense"): one for path in Path("o/runs").glob("*/result.json")}
    none, edge, node = found["none"], found["edge_dp"], found["node_dp"]
    assert none.attack["auc"] > none.attack["no_edges"]["auc"] + 0.1
    assert (none.success > 0.05, node.success, node.verdict) == (True, 0, "near chance")
    assert none.attack["no_edges"] == edge.attack["no_edges"]
    assert edge.utility["accuracy"] > 0.8 > edge.utility["no_edges_accuracy"] == none.utility["no_edges_accuracy"]
    assert edge.baseline["accuracy"] > 0.85
    assert all(words in done.out for words in ("directed edge", "different units", "No ε covers all"))
    assert all(words in Path("o/report.html").read_text() for words in ("accuracy, no edges", "AUC, no edges"))
    published = {one.id: {path.name for path in Path("o/runs", one.id, "release").iterdir()} for one in (edge, node)}
    assert done.out.count("as the unit of privacy, the best") == done.out.count("Publishing the private release") == 2
    for one in (edge, node):
        statement = Path("o/runs", one.id, "release/privacy.json").read_text()
        assert "another unit of privacy" in statement
        assert '"records"' not in statement
    assert published[node.id] == {"classifier.safetensors", "encoding.json", "privacy.html", "privacy.json"}
    assert published[edge.id] == published[node.id] | {"predictions.csv"}
    assert Path("o/store", node.release, "predictions.csv").exists()
    table = pd.read_csv(Path("o/runs", edge.id, "release/predictions.csv"))
    assert ([*table], len(table), table.node[0]) == (
        ["node", "prediction", "p_0", "p_1", "p_2", "split", "uses_edges"],
        300,
        "'=1+1",
    )
    rows, is_test = pd.read_csv("n.csv").iloc[:, ::-1], table.split == "test"
    assert (table.prediction == rows.label)[is_test].mean() == pytest.approx(edge.utility["accuracy"])
    with pytest.warns(UserWarning, match="features alone|outside what"):
        again = privarena.load(Path("o/runs", edge.id)).predict(rows)
    assert (again.prediction == rows.label)[is_test].mean() == pytest.approx(edge.utility["no_edges_accuracy"])
    assert cli("predict", f"release=o/runs/{node.id}", "input=n.csv", "out=p").status == 0
    own = pd.read_csv(Path("o/store", node.release, "predictions.csv"))
    assert pd.read_csv("p/predictions.csv").p_0.tolist() == pytest.approx(own.p_0.tolist(), abs=1e-5)
    assert (table.uses_edges.all(), own.uses_edges.any()) == (True, False)
    assert "With no edges, test accuracy is" in done.out
    with pytest.raises(UsageError, match=r"predictions\.csv"):
        privarena.load(Path("o/runs", none.id))


@pytest.mark.parametrize(
    ("auc", "margin", "verdict"), [(0.8, 0.02, "attack wins"), (0.8, 0.2, "inconclusive"), (0.62, 0.001, "near chance")]
)
def test_a_verdict_on_links_needs_a_clear_lead_over_the_floor(auc, margin, verdict):
    own, floor = ({"auc": one, "auc_interval": [one - margin, one + margin]} for one in (auc, 0.6))
    row = Row(results.Result("ok", kind="links", attack={"same_classes": own | {"no_edges": floor}}), ())
    assert (row.verdict, row.success) == (verdict, pytest.approx((auc - 0.6) / 0.4))


def test_a_run_is_charged_to_its_ledger_and_audited_with_canary_edges(cli):
    write_communities()
    words = [*FILES, "attack=canary_edges", "data.canaries=30", "epsilon=4", "ledger=l.json", "budget=5"]
    assert "now holds ε = 4" in cli("run", *words, "baseline=false", "out=o").out
    statement = json.loads(Path("o/statement.json").read_text())
    assert (statement["neighbours"], statement["audits"][0]["refuted"]) == ("add_remove_edge", False)
    edges = {frozenset(pair) for pair in pd.read_csv("e.csv").to_numpy() if pair[0] != pair[1]}
    assert 0 < results.read(Path("o/result.json")).privacy["records"] - len(edges) < 60  # with the canaries
    assert "30 invented edges" in Path("o/release/privacy.html").read_text()
    assert "was refused" in cli("run", *words, "out=again").out
    assert "one kind of edge" in cli("run", *words, "data.directed=true", "out=other").err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("data=digits defense=edge_dp", "Add data.task=nodes"),
        ("data=digits data.task=nodes", "needs one network"),
        ("{files} defense=dp_sgd", "Use defense=edge_dp"),
        ("{files} defense=node_dp", "Node privacy needs the classes"),
        ("{files} attack=canary_edges", "Set data.canaries"),
        ("{files} data.canaries=100", "must be from 10 to"),
        ("{files} {stated} defense=node_dp data.test_size=50", "as shares"),
        ("{files} {stated} defense=node_dp defense.hops=1 data.canaries=10", "takes no canary edges"),
        ("{files} data.test_size=1.5", "a share between"),
        ("{files} data.train_size=0.8", "more than 1"),
        ("{files} data.test_size=0.9999", "too few"),
    ],
)
def test_parts_that_do_not_fit_name_the_remedy(cli, words, cause):
    write_communities()
    done = cli("run", *words.format(files=" ".join(FILES), stated=" ".join(STATED)).split(), "out=o")
    assert cause in done.out + done.err


@pytest.mark.parametrize("cell", ["no", "TRUE", '"3,0"', '"3,1"', "8", "1.5"])
def test_a_cell_of_words_lists_numbers_and_nothing_that_is_spelled_like_one(cell):
    text = "node,label,bag\nann,a,0 03\nbob,b,2.0\ncy,a,\ndi,b,"
    assert loaded(f"{text}1e+00\n", words={"bag": 4}).x.nonzero().tolist() == [[0, 0], [0, 3], [1, 2], [3, 1]]
    with pytest.raises(UsageError, match="line 5: bag must list numbers below 4"):
        loaded(f"{text}{cell}\n", words={"bag": 4})


@pytest.mark.parametrize(("width", "is_said"), [(100, True), (4, False)])
def test_a_generated_network_says_when_its_classes_need_no_edges(width, is_said):
    source = nodes.load(people=1000, fields=dict.fromkeys("abcde", width), sizes=[])
    assert ("attributes alone" in " ".join(source.notes)) == is_said
