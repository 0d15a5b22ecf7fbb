"""The import paths of earlier releases."""

from privacy.forwarding import Forwarding

MODULES = {
    "ambiguity": ["assembling.ambiguity"],
    "assembly": ["assembling.assembly"],
    "chemistry": ["assembling.chemistry"],
    "colours": ["neighbourhoods.colours"],
    "convolutions": ["reading.convolutions"],
    "counts": ["counting.counts"],
    "fit": ["counting.fit"],
    "gradients": ["reading.gradients"],
    "matching": ["baselines"],
    "network": ["reading.network", "reading.probing"],
    "nodes": ["features.nodes"],
    "spans": ["reading.spans"],
    "stars": ["neighbourhoods.stars", "neighbourhoods.climbing"],
    "tally": ["assembling.tally"],
    "words": ["features.words"],
}
Forwarding("attacks.graph", MODULES, {}).install()
