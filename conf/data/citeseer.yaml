# @package _global_
defaults:
  - override /model: gat2

epochs: 10
batch_size: 8
lr: ${oc.select:unset,0.003}
data:
  name: citeseer
  _target_: privarena.data.networks.load
  task: classification
  nodes: citeseer_nodes.csv
  edges: citeseer_edges.csv
  words:
    words: 3703
  classes: [0, 1, 2, 3, 4, 5]
  sizes: [10, 40]
  root: null
  train_size: null
  test_size: 20
  held_out: 0
  planted: 0
