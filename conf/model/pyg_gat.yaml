defaults:
  - pyg_gcn
  - _self_

name: pyg_gat
heads: 2
edge_dim: null # 7 with data.bonds=true
