name: linkteller
_target_: privarena.attacks.links.LinkTeller
pairs: 200 # edges at most, and as many unlinked pairs. Each edge takes one query of the whole graph.
