# @package _global_
# Ten classes, one of them five times scarcer.
defaults:
  - pfguard
  - _self_

out: outputs/bias_multiclass
data:
  bias:
    rare: 8
    ratio: 5
    rotated: 0
