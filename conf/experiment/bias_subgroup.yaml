# @package _global_
# Two classes, with a fifth of each rotated.
defaults:
  - pfguard
  - _self_

out: outputs/bias_subgroup
data:
  bias:
    classes: [3, 1]
