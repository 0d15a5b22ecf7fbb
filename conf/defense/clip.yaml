defaults:
  - none
  - _self_

name: clip
_target_: privarena.defenses.compression.Clip
max_grad_norm: ${max_grad_norm}
