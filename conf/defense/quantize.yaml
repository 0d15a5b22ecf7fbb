defaults:
  - none
  - _self_

name: quantize
_target_: privarena.defenses.compression.Quantize
bits: 8
