# @package _global_
# Two classes, one of them half as common.
defaults:
  - pfguard
  - _self_

out: outputs/bias_binary
data:
  bias:
    classes: [3, 1]
    rare: 1
    ratio: 2
    rotated: 0
