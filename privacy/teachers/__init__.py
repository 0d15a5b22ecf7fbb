"""Teacher ensembles: disjoint shards, balanced sampling inside each, and noise added outside them all."""

from privacy.teachers.aggregator import Aggregator
from privacy.teachers.pate import pate_labels
from privacy.teachers.shards import Resampler, Shards

__all__ = ["Aggregator", "Resampler", "Shards", "pate_labels"]
