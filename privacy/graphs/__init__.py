"""Node classification on one graph, with an edge or a node as the unit of privacy. See docs/nodes.md."""

from privacy.graphs.aggregation import EdgeAggregator
from privacy.graphs.classifier import NodeClassifier
from privacy.graphs.edge_private import fit_edge_private
from privacy.graphs.node_private import fit_node_private

__all__ = ["EdgeAggregator", "NodeClassifier", "fit_edge_private", "fit_node_private"]
