"""Recovering a client's graph from its gradient, and scoring what was recovered. Needs the `graph` extra."""

from attacks.graph.assembly import Prior
from attacks.graph.attack import Reconstruction, grain
from attacks.graph.chemistry import MOLECULES
from attacks.graph.matching import dlg
from attacks.graph.schema import FeatureSchema, UnattackableError
from attacks.graph.scoring import GraphScore, score_batch, score_graph

__all__ = [
    "MOLECULES",
    "FeatureSchema",
    "GraphScore",
    "Prior",
    "Reconstruction",
    "UnattackableError",
    "dlg",
    "grain",
    "score_batch",
    "score_graph",
]
