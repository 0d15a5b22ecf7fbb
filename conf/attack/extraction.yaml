# @package _global_
defaults:
  - override /data: arithmetic
  - override /defense: none

attack:
  name: extraction
  _target_: privarena.attacks.extraction.ExtractionAttack
  prefix: null # data.prefix
  relearn_steps: 40 # of fine-tuning, before it attacks again; 0 skips that
  lr: ${lr} # the training's; relearning takes a tenth of it
  show: 0 # extracted texts to put in the result and the report. They are private data.
