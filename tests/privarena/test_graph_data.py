from pathlib import Path

import pytest
import torch
from support.graphs import ASPIRIN, molecule, same

from privarena.data import molecules, networks, tables
from privarena.errors import UsageError

SHARED = Path(__file__).parents[3] / "shared" / "data" / "graphs"
CLEAN = f"name,smiles,toxic\naspirin,{ASPIRIN},1\nethanol,CCO,0\n"
NODES = "node,label,town,job\n" + "".join(f"p{n},{'ab'[n % 2]},t{n % 3},j{n % 4}\n" for n in range(8))
EDGES = "source,target\n" + "".join(f"p{n},p{n + 1}\n" for n in range(7))


def written(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(folder / name)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace("\n", "\r\n"),
        "\ufeff" + CLEAN.replace(",", "\t").replace("smiles", " SMILES "),
        "Assay results, 2026\n\n" + CLEAN.replace("\n", ",\n,,,\n"),
        CLEAN.replace(",1", ",TRUE").replace(",0", ",0.0").replace("CCO", '"CCO"'),
    ],
)
def test_molecules_as_people_save_them(tmp_path, text):
    source = molecules.load(written(tmp_path, "m.csv", text), None, "toxic")
    assert (source.records.labels.tolist(), list(source.notes)) == ([1, 0], [])
    assert same(source.records.features[0], molecule(ASPIRIN))


def test_features_against_chemistry():
    graph = molecule("C[NH3+]")
    values = {name: graph.x[:, part].argmax(1).tolist() for name, part in molecules.SCHEMA.columns.items()}
    assert (values["element"], values["charge"], values["hydrogens"]) == ([6, 7], [3, 4], [3, 3])
    assert graph.edge_index.tolist() == [[0, 1], [1, 0]]


def test_unreadable_rows_are_counted_and_their_contents_stay_out(tmp_path):
    text = CLEAN + "secret,C1CC,1\nb,,0\nc,CC,\nd,CC,1,extra\ne,CC O,1\n"
    source = molecules.load(written(tmp_path, "m.csv", text), None, "toxic")
    assert len(source.records) == 2
    assert "4 of its rows, with no readable molecule of up to 500 atoms (line 4, 5, 7, 8)" in source.notes[0]
    assert "1 of its rows, with toxic not among data.classes=[0, 1] (line 6)" in source.notes[1]
    listed = molecules.load(written(tmp_path, "m.SMI", f"SMILES Name\n{ASPIRIN} aspirin\n\nxyz\nCCO\t2\n"), None)
    assert (len(listed.records), "(line 4)" in listed.notes[0]) == (2, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("name,smile,toxic\na,C,1\n", "no column smiles.*Did you mean smile"),
        ("smiles,smiles,toxic\nC,C,1\n", "2 columns called smiles"),
        ("smiles,toxic\nC,high\n", "no usable molecule.*data.classes"),
        ('smiles,toxic\n"C,1\nCC,0\n', "quotes"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        molecules.load(written(tmp_path, "m.csv", text), None, "toxic")


def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MOST_BYTES", 10)
    with pytest.raises(UsageError, match="the limit is 10"):
        molecules.load(written(tmp_path, "m.csv", CLEAN), None)


def test_a_network_is_undirected_and_its_odd_rows_are_counted(tmp_path):
    nodes = written(tmp_path, "n.csv", NODES.replace("t0,j3", "T0,j3") + "p8,,t0,j0\n")
    edges = written(tmp_path, "e.csv", EDGES + "p1,p0\np2,p2\np7,p8\np0,nobody\n")
    source = networks.load(nodes, edges, None, [8, 8])
    (graph,) = source.records.features
    assert source.schema.fields == {"town": 3, "job": 4, "degree": 8}
    assert (
        sorted(graph.x[:, 7:].argmax(1).tolist()) == sorted(graph.edge_index[0].bincount().tolist()) == [1, 1] + [2] * 6
    )
    assert "n.csv: 1 of its rows" in source.notes[0]
    assert "e.csv: 2 of its rows" in source.notes[1]
    assert "not a guarantee for a person" in source.notes[2]


@pytest.mark.parametrize(
    ("nodes", "options", "cause"),
    [
        (NODES + "p0,a,t0,j0\n", {}, "same node twice, the second time on line 10"),
        (NODES, {"sizes": [9, 20]}, "no connected piece of 9"),
        (NODES, {"sizes": [9, 2000]}, "200 nodes at most"),
        (NODES, {"words": {"job": 5}}, "line 2: job must list numbers below 5"),
        (NODES, {"label": "class"}, "no column class"),
    ],
)
def test_a_bad_network_names_its_cause(tmp_path, nodes, options, cause):
    with pytest.raises(UsageError, match=cause):
        networks.load(
            written(tmp_path, "n.csv", nodes), written(tmp_path, "e.csv", EDGES), None, **{"sizes": [2, 4]} | options
        )


def test_no_node_is_in_two_subgraphs():
    network = networks.generate(400, {"kind": 4})
    named = networks.Network(network.graph, [[node] for node in range(400)], network.labels, {"id": 400})
    uses = torch.cat([graph.x for graph in named.source([5, 12]).records.features])[:, :400].sum(0)
    assert uses.max() == 1
    assert "generated" in network.source([5, 12]).notes[0]


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public graph data isn't here")
def test_the_public_files():
    files = SHARED / "citeseer_nodes.csv", SHARED / "citeseer_edges.csv"
    network = networks.read(*files, "label", None, {"words": 3703}, ["node", "source", "target"])
    assert (len(network.graph), int(network.labels.max()), len(network.columns[0])) == (3327 - 15, 5, 31)
    assert 1470 < len(molecules.load("clintox.csv", str(SHARED), "CT_TOX").records) <= 1484
