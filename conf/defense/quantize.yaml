defaults:
  - none
  - _self_

name: quantize
_target_: privarena.compression.Quantize
bits: 8
