# @package _global_
# An overfitted model, with enough non-members for a false-positive rate of 0.1%.
defaults:
  - override /data: fashion_mnist
  - override /model: mlp
  - override /defense: none

epochs: 50
batch_size: 128
lr: 0.001
out: outputs/membership
model:
  hidden: [256]
data:
  train_size: 10000
  held_out: 10000
  planted: 0

hydra:
  mode: MULTIRUN
sweeps:
  - attack=loss,rmia
  - attack=lira attack.online=true,false
