# @package _global_
defaults:
  - override /model: gcn

epochs: 10
data:
  name: nci
  _target_: privarena.data.embedded.nci
  task: classification
  root: null
  train_size: null
  test_size: 700
  held_out: 500
  planted: 100
