# @package _global_
defaults:
  - override /model: cnn

epochs: 10
batch_size: 1024
data:
  name: mnist
  _target_: privarena.data.idx.load
  task: classification
  folder: mnist
  url: https://storage.googleapis.com/cvdf-datasets/mnist/
  root: null
  offline: ${offline}
  train_size: null
  test_size: null # the publisher's test set
  held_out: 5000
  planted: 200
