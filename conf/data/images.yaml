# @package _global_
batch_size: 64
data:
  name: images
  _target_: privarena.data.own.images
  task: classification
  file: null # a folder with a folder for each class
  size: [1, 28, 28] # channels, height, width
  classes: null # their names, or their number; read off the data if not stated
  root: null
  train_size: null
  test_size: 0.2 # below 1, a share of the records
  held_out: 0.2
  planted: 0
