# @package _global_
# All of Fashion-MNIST, with the network of Tramèr and Boneh (arXiv 2011.11660).
defaults:
  - override /model: cnn
  - override /data: fashion_mnist
  - override /attack: none

epochs: 40
batch_size: 2048
lr: 3.0
max_grad_norm: 0.1
data:
  held_out: 0
  planted: 0
model:
  standardise: true
  edges: true
  gains: [2, 2, 1, 12]
defense:
  average: 0.1
  optimizer:
    _target_: torch.optim.SGD
    momentum: 0.9
