defaults:
  - gcn
  - _self_

name: gcn2
width: 300
layers: 2
pool: mean
