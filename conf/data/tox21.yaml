# @package _global_
defaults:
  - override /model: gcn2

epochs: 10
batch_size: 256
lr: ${oc.select:unset,0.003}
data:
  name: tox21
  _target_: privarena.data.molecules.load
  task: classification
  file: tox21.csv
  label: SR-p53
  url: https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/tox21.csv.gz
  offline: ${offline}
  bonds: false # true gives each edge 7 features, for model=gine2 or model.edge_dim=7
  standardise: false # true centres and scales the atoms' features
  root: null
  train_size: null
  test_size: 300
  held_out: 0
  planted: 0
