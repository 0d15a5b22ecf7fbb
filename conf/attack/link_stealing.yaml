name: link_stealing
_target_: privarena.attacks.links.LinkStealing
pairs: 5000 # edges at most, and as many unlinked pairs
