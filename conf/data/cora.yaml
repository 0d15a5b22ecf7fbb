# @package _global_
defaults:
  - override /model: gat2

epochs: 10
batch_size: 8
lr: ${oc.select:unset,0.003}
data:
  name: cora
  _target_: privarena.data.networks.load
  task: classification
  nodes: cora_nodes.csv
  edges: cora_edges.csv
  words:
    words: 1433
  classes: [0, 1, 2, 3, 4, 5, 6]
  sizes: [10, 40]
  root: null
  train_size: null
  test_size: 20
  held_out: 0
  planted: 0
