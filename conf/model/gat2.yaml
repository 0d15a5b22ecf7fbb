defaults:
  - gcn2
  - _self_

name: gat2
heads: 2
edge_dim: null # 7 with data.bonds=true
