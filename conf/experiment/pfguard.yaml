# @package _global_
# PFGuard's ablation, with a fifth of every class rotated. Add data=mnist or data=fashion_mnist for the full size.
defaults:
  - override /defense: pfguard
  - override /attack: nearest

epsilon: 10
out: outputs/pfguard
data:
  test_size: null
  held_out: 40
  planted: 0
  bias:
    classes: null
    rare: null
    ratio: 1
    rotated: 0.2

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      defense: pfguard_neither,pfguard_private,pfguard_fair,pfguard
      seed: 0,1,2
