# @package _global_
# The same two groups, hidden from the generator, with a small public reference set.
defaults:
  - pfguard
  - _self_

out: outputs/bias_unknown
defense:
  groups: unknown
data:
  bias:
    classes: [3, 1]
