# @package _global_
batch_size: 64
data:
  name: breast_cancer
  _target_: privarena.data.tabular.breast_cancer
  task: classification
  root: null
  train_size: null
  test_size: 120
  held_out: 60
  planted: 0
