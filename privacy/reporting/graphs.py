"""What a report says where the unit of privacy is an edge or a node of one graph."""

from collections.abc import Sequence

from privacy.accounting.ledger import (
    BY_DIRECTED_EDGE,
    EDGE_UNITS,
    GRAPH_UNITS,
    NODE,
    DeclaredEntry,
    Entry,
    is_aggregation,
)

Entries = Sequence[Entry | DeclaredEntry]
BOUNDED = "The engine bounded each node's vector, and read the edges only through noisy sums."
_PUBLIC = (
    "The nodes, features, labels and settings are public",
    "They get no noise, and must owe nothing to the edges: no degree or graph embedding among the features, and no "
    "node left out for having no edge.",
)
_ONE_EDGE = ("Each secret is one edge", "Someone's edges together are protected less, as a group of that many.")
_ONE_WAY = (_ONE_EDGE[0], f"{_ONE_EDGE[1]} A link that is listed both ways is a group of 2.")
_OWN_ROW = (
    "A node's prediction goes to that node alone",
    "Its noisy sums and its prediction show its own features and edges. ε covers what everyone else sees.",
)
_OWN_FEATURES = (
    "A node's features and split are its own",
    "They must owe nothing to other nodes or to edges, as a degree, a graph embedding or a fitted scaling would.",
)
_CAP = ("The cap on degrees is public", "The graph met it. It must hold by design, and not be read off the graph.")


def unit(entries: Entries) -> str | None:
    """None unless the entries, which share their neighbours, are about a graph's edges or its nodes."""
    return GRAPH_UNITS.get(entries[0].neighbours) if entries else None


def is_of_edges(entries: Entries) -> bool:
    return unit(entries) in EDGE_UNITS.values()


def conditions(entries: Entries) -> list[tuple[str, str]]:
    """The assumptions that nothing here can check."""
    if is_of_edges(entries):
        return [_PUBLIC, _ONE_WAY if entries[0].neighbours == BY_DIRECTED_EDGE else _ONE_EDGE]
    if unit(entries) != NODE:
        return []
    return [_OWN_FEATURES, _OWN_ROW, *[_CAP] * any(map(is_aggregation, entries))]


def warnings(entries: Entries) -> list[str]:
    if is_of_edges(entries):
        return ["ε protects edges only. The release can reveal which nodes there are, their features and their labels."]
    return ["ε covers the weights. Give each node's prediction to that node alone."] * (unit(entries) == NODE)
