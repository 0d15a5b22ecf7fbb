# @package _global_
defaults:
  - override /model: gat2

epochs: 10
batch_size: 16
lr: ${oc.select:unset,0.003}
data:
  name: social
  _target_: privarena.data.networks.generated
  task: classification
  people: 8000
  fields: { gender: 2, public: 2, age: 80, region: 180, height: 100, weight: 120, job: 265 }
  sizes: [10, 40]
  root: null
  train_size: null
  test_size: 40
  held_out: 0
  planted: 0
