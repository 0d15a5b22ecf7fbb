name: none
_target_: privarena.training.Training
epochs: ${epochs}
batch_size: ${batch_size}
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: ${lr}
