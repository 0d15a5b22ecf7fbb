# @package _global_
defaults:
  - override /model: gcn2

epochs: 10
batch_size: 256
lr: ${oc.select:unset,0.003}
data:
  name: bbbp
  _target_: privarena.data.molecules.load
  task: classification
  file: bbbp.csv
  label: p_np
  url: https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/BBBP.csv
  offline: ${offline}
  bonds: false # true gives each edge 7 features, for model=gine2 or model.edge_dim=7
  standardise: false # true centres and scales the atoms' features
  root: null
  train_size: null
  test_size: 300
  held_out: 0
  planted: 0
