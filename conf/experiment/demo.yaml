# @package _global_
# Trains long enough that an undefended model memorises the planted records.
defaults:
  - override /data: digits
  - override /attack: loss

epochs: 100
out: outputs/demo
sweeps:
  - defense=none,dp_sgd epsilon=2,4,8
  - defense=disk epsilon=2,4,8 lr=0.0073 # under Adam, the same steps as 0.01 without DiSK: see docs/tuning.md
