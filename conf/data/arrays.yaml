# @package _global_
batch_size: 64
data:
  name: arrays
  _target_: privarena.data.own.arrays
  task: classification
  file: null # an .npz of features, labels and any groups
  classes: null # their names, or their number; read off the data if not stated
  root: null
  train_size: null
  test_size: 0.2 # below 1, a share of the records
  held_out: 0.2
  planted: 0
