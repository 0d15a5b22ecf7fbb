# @package _global_
defaults:
  - override /model: cnn

epochs: 10
batch_size: 1024
data:
  name: fashion_mnist
  _target_: privarena.data.idx.load
  task: classification
  folder: fashion_mnist
  url: https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/
  root: null
  offline: ${offline}
  train_size: null
  test_size: null # the publisher's test set
  held_out: 5000
  planted: 200
