# @package _global_
defaults:
  - override /model: small_mlp

batch_size: ${oc.select:unset,64}
data:
  name: table
  _target_: privarena.data.encoding.table
  task: classification # or regression
  file: null # CSV, gzipped CSV, Parquet or Excel
  file_encoding: null # by default UTF-8, UTF-16 with its mark, or else Windows-1252
  label: null # the column to predict
  group: null # a column to split the attack's results by
  schema: null # a YAML file of public values and bounds, whole or partial
  classes: null # the label's values, if they are public
  schema_share: auto # of the budget, for learning what isn't stated: 0.1 to 0.3, by the table's size
  calibrate: true # the predicted probabilities
  drop: null # columns to leave out
  encoding: scaled # or bins, which PFGuard needs
  root: null
  train_size: null
  test_size: 0.2 # below 1, a share of the records
  held_out: 0.2
  planted: 0
