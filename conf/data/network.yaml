# @package _global_
defaults:
  - override /model: gat2

epochs: 10
batch_size: 4
lr: ${oc.select:unset,0.003}
data:
  name: network
  _target_: privarena.data.networks.load
  task: classification
  nodes: null # a CSV file with an id, a label and categorical attributes
  edges: null # a CSV file with two ids in each row
  columns: [node, source, target]
  label: label
  classes: null # a private defense needs them stated
  attributes: null # all the other columns; a private defense needs their values, as in {town: [Graz, Linz]}
  words: {} # columns that list the places of ones, each with its width
  sizes: [10, 40] # the fewest and the most nodes of a client's subgraph
  file_encoding: null
  root: null
  train_size: null
  test_size: 20
  held_out: 0
  planted: 0
