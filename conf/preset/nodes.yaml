# @package _global_
# The defaults that data.task=nodes brings, in place of those for a network's subgraphs.
defaults:
  - override /model: node_gcn
  - override /defense: edge_dp
  - override /attack: link_stealing

epochs: 40 # of model, which defense=none and the baseline train. Each is one step on the whole graph.
lr: ${oc.select:unset,0.01}
data:
  _target_: privarena.data.nodes.load
  task: nodes
  directed: false # true makes each direction an edge of its own, from source to target
  test_size: 0.25
