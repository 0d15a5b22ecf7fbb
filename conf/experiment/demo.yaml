# @package _global_
# Trains long enough that an undefended model memorises the planted records.
defaults:
  - override /data: digits
  - override /attack: loss

epochs: 100
out: outputs/demo
sweeps:
  - defense=none,dp_sgd,disk epsilon=2,4,8
