"""Recovering a client's graph from its gradient, and scoring what was recovered."""

from attacks.graph.assembly import Prior
from attacks.graph.attack import Reconstruction, grain
from attacks.graph.chemistry import MOLECULES
from attacks.graph.schema import FeatureSchema, UnattackableError
from attacks.graph.scoring import GraphScore, score_batch, score_graph
