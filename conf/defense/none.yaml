name: none
_target_: privarena.defenses.training.NoDefense
epochs: ${epochs}
batch_size: ${batch_size}
average: ${oc.select:unset,0} # 0.1 releases a moving average of the weights, over about the last tenth of the steps
class_weight: null # balanced, or weights by class
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: ${lr}
