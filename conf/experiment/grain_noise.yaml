# @package _global_
# GRAIN and the canary audit, from noise that hides nothing to noise that gives a useful ε.
defaults:
  - override /data: nci
  - override /model: gcn2

epochs: 5
out: outputs/grain_noise
data:
  held_out: 0
  planted: 0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      defense: none,clip,prune,quantize,dp_sgd,disk
      attack: grain,canary
      noise_multiplier: 1e-7,1e-6,1e-5,1e-4,1e-3,1e-2,0.1,1,4
