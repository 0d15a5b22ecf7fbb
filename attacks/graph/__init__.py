"""Recovering a client's graph from its gradient, and scoring what was recovered. Needs the `graph` extra.

GRAIN (`attack.py`) goes through `reading`, `features`, `neighbourhoods`, `counting` and `assembling`, in that order.
`rebuilding.py` drives the last two, and `replay.py` runs the client's steps on a guess.
"""

from attacks.graph import _moved as _moved
from attacks.graph.assembling.assembly import Prior
from attacks.graph.assembling.chemistry import MOLECULES
from attacks.graph.attack import grain
from attacks.graph.baselines import dlg
from attacks.graph.reconstruction import Reconstruction
from attacks.graph.schema import FeatureSchema, UnattackableError
from attacks.graph.scoring import GraphScore, LeakScore, score_batch, score_graph, score_leak

__all__ = [
    "MOLECULES",
    "FeatureSchema",
    "GraphScore",
    "LeakScore",
    "Prior",
    "Reconstruction",
    "UnattackableError",
    "dlg",
    "grain",
    "score_batch",
    "score_graph",
    "score_leak",
]
