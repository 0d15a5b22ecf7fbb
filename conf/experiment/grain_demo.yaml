# @package _global_
# Molecules from one gradient each, at three levels of noise.
defaults:
  - override /data: nci
  - override /model: gcn2
  - override /defense: dp_sgd
  - override /attack: grain

epochs: 3
batch_size: 128
out: outputs/grain_demo
data:
  train_size: 1024
  test_size: 200
  held_out: 0
  planted: 0
attack:
  clients: 8

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      defense: none,dp_sgd
      noise_multiplier: 1e-6,1e-3,1
