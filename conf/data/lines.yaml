# @package _global_
defaults:
  - override /model: distilgpt2

epochs: 3
batch_size: 16
lr: ${oc.select:unset,0.0002}
data:
  name: lines
  _target_: privarena.data.sequences.lines
  task: language_model
  file: null # a text file with a record on each line, or a table
  column: null # of a table
  file_encoding: null
  root: null
  tokenizer: ${oc.select:model.id,distilbert/distilgpt2}
  offline: ${offline}
  length: 48 # tokens; longer records are cut
  prefix: 8
  planted: 64 # of your records are the targets, and as many are kept out as controls
  secrets: 4 # generated codes that are added to the training set
  copies: 4 # of each
  train_size: null
  test_size: 0.05
  held_out: 0.05
