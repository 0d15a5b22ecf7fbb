defaults:
  - edge_dp
  - _self_

name: node_dp
_target_: privarena.defenses.graphs.NodePrivacy
hops: 0 # features alone
max_degree: null # for hops: a public cap that the graph already meets
steps: 100
batch_size: null # a quarter of the training nodes, and 4096 at most
