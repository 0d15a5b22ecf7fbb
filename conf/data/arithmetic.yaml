# @package _global_
defaults:
  - override /model: tinymem

epochs: 35
batch_size: 64
lr: ${oc.select:unset,0.003}
data:
  name: arithmetic
  _target_: privarena.data.sequences.arithmetic
  task: language_model
  root: null
  steps: [2, 3, 5, 7]
  prefix: 13 # tokens: the start and three numbers
  planted: 64 # artifacts, and as many controls
  secrets: 8
  copies: 8 # of each artifact and secret
  train_size: 4000
  test_size: 1000
  held_out: 1000
