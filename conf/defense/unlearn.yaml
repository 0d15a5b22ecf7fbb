# @package _global_
defaults:
  - none@defense.training
  - _self_

defense:
  name: unlearn
  _target_: privarena.defenses.unlearn.Unlearning
  method: balanced_subnet # or subnet, greedy, fine_tune
  share: 0.16 # of the MLPs' weights, the most to zero
  steps: 200
  lr: null # each method has its own, and fine_tune takes the training's
  batch_size: 32
