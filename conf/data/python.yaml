# @package _global_
batch_size: 64
data:
  name: python
  _target_: privarena.data.own.python
  task: classification
  dataset:
    _target_: builtins.list # yours: it gives (features, label) pairs, or PyG graphs
    _partial_: true
  classes: null # their names, or their number; read off the data if not stated
  root: null
  train_size: null
  test_size: 0.2 # below 1, a share of the records
  held_out: 0.2
  planted: 0
