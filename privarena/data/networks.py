"""Citation and social networks, cut into the subgraphs that clients hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from attacks.graph import FeatureSchema
from generative.columns import is_blank, spelling
from privacy.errors import require_count
from privarena.data import network_files as files
from privarena.data.records import Records, Source, skipped
from privarena.data.tables import folded, read_table
from privarena.errors import UsageError

MOST_VALUES = 10_000
MOST_NODES = 200  # of a subgraph
_UNIT = (
    "Each record is a subgraph, and they were cut from the network without noise. ε protects a record, given that "
    "cut: it is not a guarantee for a person or an edge of the network."
)
_READ_OFF = (
    "The attributes' values or the classes were read off the private data, and the model's shape would give them away. "
    "State them, as in 'data.attributes={town:[Graz,Linz]}' 'data.classes=[no,yes]'."
)


@dataclass(frozen=True)
class Network:
    """Node i has the features `columns[i]`, a list of the places of its ones, and the class `labels[i]`."""

    graph: nx.Graph
    columns: list[list[int]]
    labels: Tensor
    fields: dict[str, int]
    multi_hot: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    classes: int | None = None  # None where they, or the fields, were read off the data

    def schema(self, largest: int) -> FeatureSchema:
        return FeatureSchema(self.fields | {"degree": largest}, "degree", self.multi_hot)

    def around(self, start: int, size: int, random: np.random.Generator, taken: set[int]) -> list[int]:
        """Up to `size` nodes that aren't `taken`, breadth first."""
        nodes = [start]
        for node in nodes:
            fresh = [one for one in self.graph[node] if one not in taken and one not in nodes]
            nodes += random.permutation(fresh)[: size - len(nodes)].tolist()
        return nodes

    def subgraph(self, nodes: list[int], largest: int) -> Data:
        """With each node's degree within it as a last field, and the nodes' classes as `y`."""
        adjacency = torch.from_numpy(nx.to_numpy_array(self.graph, nodes, dtype=int))
        x = torch.zeros(len(nodes), sum(self.fields.values()))
        for row, node in zip(x, nodes, strict=True):
            row[self.columns[node]] = 1
        x = torch.cat([x, F.one_hot(adjacency.sum(1), largest)], 1)
        return Data(x=x, edge_index=adjacency.nonzero().T, y=self.labels[nodes])

    def source(self, sizes: Sequence[int]) -> Source:
        """Disjoint subgraphs, each labelled with its commonest class. What is left in smaller pieces is dropped."""
        if not isinstance(sizes, Sequence) or len(sizes) != 2:
            raise UsageError(f"data.sizes must be the fewest and the most nodes, as in [10,40]; got {sizes!r}.")
        smallest = require_count("The first of data.sizes", sizes[0])
        if (largest := require_count("The second of data.sizes", sizes[1], least=smallest)) > MOST_NODES:
            raise UsageError(f"A subgraph can have {MOST_NODES} nodes at most; data.sizes asks for {largest}.")
        random, taken, graphs = np.random.default_rng(0), set[int](), []
        for start in random.permutation(len(self.columns)).tolist():
            if start not in taken:
                taken.update(nodes := self.around(start, int(random.integers(smallest, largest + 1)), random, taken))
                graphs += [self.subgraph(nodes, largest)] if len(nodes) >= smallest else []
        if not graphs:
            raise UsageError(
                " ".join([f"The network has no connected piece of {smallest} nodes. Lower data.sizes.", *self.notes])
            )
        labels = torch.stack([graph.pop("y").mode().values for graph in graphs])
        return Source(
            Records(graphs, labels),
            max(2, self.classes or int(self.labels.max()) + 1),
            schema=self.schema(largest),
            notes=[*self.notes, _UNIT],
            unprotected="" if self.classes else _READ_OFF,
            advice=f" A record is a subgraph of {smallest} to {largest} nodes, so lower data.sizes gives more.",
        )


def read(
    nodes: Path,
    edges: Path,
    label: str,
    attributes: Sequence[str] | Mapping[str, Sequence[Any]] | None,
    words: Mapping[str, int],
    names: Sequence[str],
    classes: Sequence[Any] | None = None,
    file_encoding: str | None = None,
) -> Network:
    """`names` are those of the node file's id column, and of the edge file's two. Edges are taken as undirected.

    Each of `attributes` is a category; by default, every other column is. Where they map to their values, all
    other values share one more place. A column in `words` lists the places of a
    node's ones among that many. Nodes whose label is empty, -1 or not among `classes` are left out.
    """
    table = read_table(nodes, [names[0], label, *(attributes or []), *words], files.COLUMNS, file_encoding)
    if attributes is None:
        attributes = files.other_columns(table, (names[0], label, *words))
    if not (attributes or words) or "degree" in attributes:
        raise UsageError(
            f"{nodes} needs an attribute column, and none that is called degree. List them in data.attributes."
        )
    ids, answers = list(map(files.node_id, table.column(names[0]))), list(map(spelling, table.column(label)))
    known = files.numbered(
        sorted(one for one in set(answers) - {"-1"} if not is_blank(one)) if classes is None else classes
    )
    kept = [row for row, answer in enumerate(answers) if ids[row] and answer in known]
    if not kept:
        raise UsageError(f"{nodes} holds no node with both a {names[0]} and a {label}.")
    place = files.places_of(table, names[0], ids, kept)
    columns, fields = [list[int]() for _ in kept], dict[str, int]()
    for name in (*attributes, *words):
        start = sum(fields.values())
        if name in words:
            own, fields[name] = files.words_in(table, name, words[name], kept), words[name]
        else:
            cells = np.array(list(map(spelling, table.column(name))), object)[kept]
            values = files.numbered(
                attributes[name] if isinstance(attributes, Mapping) else _in_order(table.column(name), kept)
            )
            fields[name] = len(values) + isinstance(attributes, Mapping)
            own = [[values.get(cell, len(values))] for cell in cells]
        for found, mine in zip(columns, own, strict=True):
            found += [start + one for one in mine]
    if sum(fields.values()) > MOST_VALUES:
        raise UsageError(f"{nodes} has over {MOST_VALUES:,} attribute values. List fewer columns in data.attributes.")
    (pairs, _, of_edges), graph = files.read_edges(edges, names[1:], place, file_encoding), nx.empty_graph(len(kept))
    graph.add_edges_from(pairs[:, pairs[0] != pairs[1]].T.tolist())
    left_out = sorted(set(table.lines).difference(table.lines[row] for row in kept)) + table.ragged
    notes = skipped(nodes, left_out, f"no {names[0]}, no {label} or too many cells") + of_edges
    labels, is_public = (
        torch.tensor([known[answers[row]] for row in kept]),
        isinstance(attributes, Mapping) or not attributes,
    )
    return Network(graph, columns, labels, fields, tuple(words), notes, len(known) if classes and is_public else None)


def _in_order(cells: list[str], rows: list[int]) -> list[str]:
    return sorted({folded(cells[row]) for row in rows})


def load(
    nodes: str | None,
    edges: str | None,
    root: str | None,
    sizes: Sequence[int],
    label: str = "label",
    attributes: Sequence[str] | Mapping[str, Sequence[Any]] | None = None,
    words: Mapping[str, int] | None = None,
    columns: Sequence[str] = ("node", "source", "target"),
    classes: Sequence[Any] | None = None,
    file_encoding: str | None = None,
) -> Source:
    paths = files.paths_of(nodes, edges, root, attributes, columns)
    return read(paths[0], paths[1], str(label), attributes, words or {}, columns, classes, file_encoding).source(sizes)


def generate(people: int, fields: Mapping[str, int]) -> Network:
    """An invented network: four clustered communities whose members tend to share attributes. It models no real one."""
    random, size = np.random.default_rng(0), require_count("data.people", people, least=40) // 4
    graph = nx.disjoint_union_all(nx.powerlaw_cluster_graph(size, 2, 0.3, seed=one) for one in range(4))
    graph.add_edges_from(pair for pair in random.integers(4 * size, size=(size // 2, 2)).tolist() if pair[0] != pair[1])
    labels, start = np.arange(4 * size) // size, 0
    values: list[Any] = []
    for name, width in fields.items():
        rank = random.zipf(1.5, len(labels)) - 1
        values.append(start + (rank + labels * max(1, require_count(f"data.fields.{name}", width) // 4)) % width)
        start += width
    note = "This social network is generated, and holds no real people."
    return Network(graph, np.stack(values, 1).tolist(), torch.from_numpy(labels), dict(fields), (), [note], 4)


def generated(people: int, fields: Mapping[str, int], sizes: Sequence[int], root: str | None = None) -> Source:
    return generate(people, fields).source(sizes)
