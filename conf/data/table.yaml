# @package _global_
batch_size: 64
data:
  name: table
  _target_: privarena.data.encoding.table
  task: classification
  file: null # CSV or Parquet
  label: null # the column to predict
  group: null # a column to split the attack's results by
  schema: null # a YAML file of public values and bounds; without it they are read off the data, outside ε
  drop: null # columns to leave out
  encoding: scaled # or bins, which PFGuard needs
  root: null
  train_size: null
  test_size: 0.2 # below 1, a share of the records
  held_out: 0.2
  planted: 0
