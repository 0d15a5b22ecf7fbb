"""Attacks on the edges of one graph. Each scores pairs of nodes, [2, pairs], and higher means linked.

`attacks.membership.score_membership` and `attacks.audit.one_run_audit` set the scores against the truth.
"""

from attacks.links.canaries import CanaryEdges, plant_canary_edges, score_canary_edges
from attacks.links.candidates import candidate_pairs
from attacks.links.queries import link_stealing, linkteller

__all__ = [
    "CanaryEdges",
    "candidate_pairs",
    "link_stealing",
    "linkteller",
    "plant_canary_edges",
    "score_canary_edges",
]
