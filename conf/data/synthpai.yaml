# @package _global_
defaults:
  - override /model: none

data:
  name: synthpai
  _target_: privarena.data.corpora.synthpai
  task: text
  root: null
  attributes: null # all eight
  authors: null # only the first so many
