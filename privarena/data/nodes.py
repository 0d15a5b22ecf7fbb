"""`data.task=nodes`: a whole network, from its node and edge files. The nodes never depend on the edges."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from generative.columns import Column, Number, column, is_blank, spelling
from privacy.graphs.inputs import MOST_CLASSES, adjacency
from privarena.data import network_files as files
from privarena.data.encoding import column_of_cells
from privarena.data.records import skipped
from privarena.data.tables import Table, folded, read_table, require_no_typo
from privarena.errors import UsageError

MOST_CELLS = 250_000_000  # nodes × features
# Names of the columns that tools such as Gephi, igraph and NetworkX compute from the edges.
_OF_THE_EDGES = re.compile(
    r"degree|page.?rank|centrality|betweenness|closeness|eccentricity|coreness|clustering|triangles|modularity|louvain"
    r"|leiden|node2vec|deepwalk|neighbou?rs|friends|followers|(?<![a-z])(in|out)?deg(?![a-z])",
    re.IGNORECASE,
)
_READ_OFF = (
    "Node privacy needs the classes and each attribute's values or range stated, or the model would give them away, as "
    "in 'data.classes=[no,yes]' 'data.attributes={town:[Graz,Linz],age:{min:0,max:100}}'."
)


@dataclass(frozen=True, repr=False, eq=False)
class NodeSource:
    """`edge_index` has no repeat and no self-loop, and lists an undirected edge both ways. A label of −1 is none.

    `unprotected` says why there can be no node privacy, if there can't. `encoding` and `caveats` go into a release, so
    they owe nothing to the edges, and to the nodes only if it is `unprotected`.
    """

    task: ClassVar[str] = "nodes"
    x: Tensor
    labels: Tensor
    edge_index: Tensor
    directed: bool
    ids: Sequence[str]
    classes: Sequence[str]
    notes: Sequence[str] = ()
    unprotected: str = ""
    encoding: Mapping[str, Any] | None = None
    caveats: Sequence[str] = ()
    uncovered: ClassVar[Sequence[str]] = ()

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.x.shape, self.directed, self.ids, self.classes)).encode())
        for part in (self.x, self.labels, self.edge_index):
            digest.update(part.contiguous().numpy().data)
        return digest.hexdigest()


def load(
    nodes: str | None = None,
    edges: str | None = None,
    root: str | None = None,
    directed: bool = False,
    label: str = "label",
    attributes: Sequence[str] | Mapping[str, Any] | None = None,
    words: Mapping[str, int] | None = None,
    columns: Sequence[str] = ("node", "source", "target"),
    classes: Sequence[Any] | None = None,
    file_encoding: str | None = None,
    people: int | None = None,
    fields: Mapping[str, int] | None = None,
    sizes: Any = None,
    **others: Any,
) -> NodeSource:
    """It takes the keys of `networks.load` and of `networks.generated`, but cuts nothing into `sizes`.

    Each of `attributes` is a number or a category, as in a table; by default, every other column is one. Nodes whose
    label is empty, -1 or not among `classes` stay in the graph, and get a prediction.
    """
    if sizes is None:
        raise UsageError("data.task=nodes needs one network. Use data=cora, citeseer or social, or data=network.")
    if others:
        raise UsageError(f"data.task=nodes has no key data.{min(others)}. To choose columns, list data.attributes.")
    if people is not None:
        return _generated(people, fields or {}, directed)
    (node_file, edge_file), words, label = (
        files.paths_of(nodes, edges, root, attributes, columns),
        words or {},
        str(label),
    )
    table = read_table(node_file, [columns[0], label, *(attributes or []), *words], files.COLUMNS, file_encoding)
    ids = [*map(files.node_id, table.column(columns[0]))]
    rows = [row for row, one in enumerate(ids) if one]
    places = files.places_of(table, columns[0], ids, rows)
    notes = skipped(
        node_file, np.delete(table.lines, rows).tolist() + table.ragged, f"no {columns[0]} or too many cells"
    )
    labels, names = _labels(table, label, rows, classes)
    if unlabelled := int((labels < 0).sum()):
        notes.append(f"{unlabelled:,} nodes have no {label} among the classes. They are predicted, but not scored.")
    if lone := int((labels[labels >= 0].bincount() == 1).sum()):
        notes.append(f"{lone:,} classes have only one node. Check the spelling in {label}, or list data.classes.")
    if attributes is None:
        attributes = _default_attributes(files.other_columns(table, (columns[0], label, *words)), notes)
    if folded(label) in map(folded, [*attributes, *words]):
        raise UsageError(f"{label} is the label, so it can't be a feature too. Leave it out of data.attributes.")
    readers = _readers(table, rows, attributes, notes)
    x = encoded(table, rows, readers, words, notes)
    pairs, listed, of_edges = files.read_edges(edge_file, columns[1:], places, file_encoding)
    edge_index = _simple(pairs, len(rows), directed, of_edges)
    if not edge_index.numel():
        raise UsageError(f"{edge_file} has no edge between two nodes of {node_file}. Do both use the same ids?")
    if (lost := listed - pairs.shape[1]) > listed / 10:
        notes.append(
            f"Warning: {lost:,} of the {listed:,} edges in {edge_file.name} name a node that {node_file.name} "
            "lacks. Do both use the same ids, in the same letter case?"
        )
    is_stated = classes is not None and (not attributes or isinstance(attributes, Mapping))
    encoding = {"kind": "nodes", "columns": {one.name: one.spec() for one in readers}, "words": words, "classes": names}
    unprotected = _READ_OFF * (not is_stated)
    return NodeSource(x, labels, edge_index, directed, [*places], names, notes + of_edges, unprotected, encoding)


def _default_attributes(names: list[str], notes: list[str]) -> list[str]:
    """By their names alone. Comparing their values with the edges would make the choice depend on the edges."""
    if derived := [*filter(_OF_THE_EDGES.search, names)]:
        notes.append(
            f"Left out, as they seem to be computed from the edges, which they would reveal: {', '.join(derived)}. "
            "If they aren't, list the columns to use in data.attributes."
        )
    kept = [name for name in names if name not in derived]
    if kept:
        shown = ", ".join(kept[:20]) + f" and {len(kept) - 20:,} more" * (len(kept) > 20)
        notes.append(f"Read as attributes, which must owe nothing to the edges: {shown}.")
    return kept


def _labels(table: Table, label: str, rows: list[int], classes: Sequence[Any] | None) -> tuple[Tensor, list[str]]:
    """A class keeps the name under which it was first written."""
    cells = table.column(label)
    spelled = {cell: spelling(cell) for cell in dict.fromkeys(cells[row] for row in rows)}
    given = [cell for cell, one in spelled.items() if one != "-1" and not is_blank(one)]
    names: dict[str, str] = {}
    for name in sorted(given, key=spelling) if classes is None else map(str, classes):
        names.setdefault(spelling(name), files.node_id(name))
    require_no_typo(names.keys() - spelled.values(), (cell for cell in given if spelled[cell] not in names))
    known = files.numbered(names)
    labels = torch.tensor([known.get(spelled[cells[row]], -1) for row in rows], dtype=torch.int64)
    if not 2 <= len(names) <= MOST_CLASSES or not (labels >= 0).any():
        raise UsageError(
            f"{table.path} needs nodes with a {label}, of 2 to {MOST_CLASSES:,} classes; it has {len(names):,}. "
            "Check data.label and data.classes."
        )
    return labels, [*names.values()]


def _readers(table: Table, rows: list[int], attributes: Any, notes: list[str]) -> list[Column]:
    readers, unusable = [], []
    for name in attributes:
        if isinstance(attributes, Mapping):
            own = attributes[name]
            readers.append(column(name, own if isinstance(own, Mapping) else {"values": own}))
        elif reader := column_of_cells(name, table.cells[table.place(name)].iloc[rows]):
            readers.append(reader)
        else:
            unusable.append(name)
    if unusable:
        notes.append(f"Left out, as they are empty or have too many different values: {', '.join(unusable)}.")
    return readers


def encoded(
    table: Table, rows: list[int], columns: Sequence[Column], words: Mapping[str, int], notes: list[str]
) -> Tensor:
    """A category is one-hot, and a number runs from −1 to 1. A missing cell is zeros."""
    readers = [(one, table.cells[table.place(one.name)].iloc[rows]) for one in columns]
    if strays := [f"{count:,} of {one.name}" for one, cells in readers if (count := sum(one.strays(cells)))]:
        notes.append(f"Cells that are unreadable, or outside what was stated: {', '.join(strays)}.")
    bags = [files.words_in(table, name, width, rows) for name, width in words.items()]
    widths = [1 if isinstance(one, Number) else one.size - 1 for one, _ in readers] + [*words.values()]
    if not widths:
        raise UsageError(f"{table.path} gives 0 features. Add a column of numbers or categories that describe a node.")
    if sum(widths) * len(rows) > MOST_CELLS:
        raise UsageError(
            f"{table.path} gives {sum(widths):,} features for each of {len(rows):,} nodes. There can be "
            f"{MOST_CELLS:,} values at most. List the columns to use in data.attributes."
        )
    x = np.zeros((len(rows), sum(widths)), np.float32)
    parts = np.hsplit(x, np.cumsum(widths)[:-1])
    for part, (reader, cells) in zip(parts, readers, strict=False):
        if isinstance(reader, Number):
            part[:, 0] = reader.scaled(cells)
        else:
            part[:] = reader.encode(cells)[:, None] == np.arange(reader.size - 1)
    for part, bag in zip(parts[len(readers) :], bags, strict=True):
        for row, ones in zip(part, bag, strict=True):
            row[ones] = 1
    return torch.from_numpy(x)


def _simple(pairs: np.ndarray, nodes: int, directed: bool, notes: list[str]) -> Tensor:
    """By the rules of `privacy.graphs`, so that a model with no defense gets the same graph."""
    edges = adjacency(pairs, nodes, directed)
    loops, count = int((pairs[0] == pairs[1]).sum()), edges.nnz // (1 if directed else 2)
    if repeats := pairs.shape[1] - loops - count:
        either = "" if directed else ", one way or the other (data.directed=true keeps the two ways apart)"
        notes.append(f"{repeats:,} rows repeat an edge{either}. Each edge counts once.")
    if loops:
        notes.append(f"Edges from a node to itself are left out: {loops:,}.")
    return torch.from_numpy(np.stack(edges.nonzero()[::-1])).long()


def _generated(people: int, fields: Mapping[str, int], directed: bool) -> NodeSource:
    from privarena.data.networks import generate

    network = generate(people, fields)
    count, notes = len(network.labels), [*network.notes]
    x = sum(F.one_hot(places, sum(fields.values())).float() for places in torch.tensor(network.columns).T)
    if (accuracy := _accuracy_without_edges(torch.as_tensor(x), network.labels)) > 0.95:
        notes.append(
            f"The attributes alone give the class of {accuracy:.1%} of these nodes, so accuracy can't show what the "
            "edges are worth. Give each of data.fields fewer values, such as 4, or use data=cora."
        )
    edge_index = _simple(np.array(network.graph.edges).T, count, directed, notes)
    ids, classes = [*map(str, range(count))], [*map(str, range(network.classes or 0))]
    return NodeSource(torch.as_tensor(x), network.labels, edge_index, directed, ids, classes, notes)


def _accuracy_without_edges(x: Tensor, labels: Tensor) -> float:
    """Of naive Bayes for classes of one size, fitted on every other node and scored on the rest."""
    counts = F.one_hot(labels[::2]).float().T @ x[::2]
    return float(((x[1::2] @ counts.log1p().T).argmax(1) == labels[1::2]).float().mean())
