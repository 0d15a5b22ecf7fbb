defaults:
  - none
  - _self_

name: prune
_target_: privarena.defenses.compression.Prune
share: 0.9 # of each tensor is zeroed
