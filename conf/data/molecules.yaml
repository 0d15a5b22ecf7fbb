# @package _global_
defaults:
  - override /model: gcn2

epochs: 10
batch_size: 8
lr: ${oc.select:unset,0.003}
data:
  name: molecules
  _target_: privarena.data.molecules.load
  task: classification
  file: null # a CSV or .smi file
  column: smiles
  label: null # a column; with none, the label is computed from the molecule
  classes: [0, 1] # the label's values
  file_encoding: null
  bonds: false # true gives each edge 7 features, for model=gine2 or model.edge_dim=7
  standardise: false # true centres and scales the atoms' features
  root: null
  train_size: null
  test_size: 20
  held_out: 0
  planted: 0
