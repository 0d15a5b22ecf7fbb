defaults:
  - gcn2
  - _self_

name: gat2
heads: 2
