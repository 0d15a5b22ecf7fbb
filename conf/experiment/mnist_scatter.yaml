# @package _global_
# A linear model on scattering features of all of MNIST, after Tramèr and Boneh (arXiv 2011.11660).
defaults:
  - override /data: mnist
  - override /model: mlp
  - override /attack: none

epochs: 40
batch_size: 8192
lr: 8.0
max_grad_norm: 0.1
data:
  features: upright_scattering
  held_out: 0
  planted: 0
model:
  hidden: []
defense:
  average: 0.1
  optimizer:
    _target_: torch.optim.SGD
    momentum: 0.9
