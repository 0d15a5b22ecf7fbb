# @package _global_
defaults:
  - override /model: none

data:
  name: synthpai
  _target_: privarena.text.corpora.synthpai
  root: null
  attributes: null # all eight
  authors: null # only the first so many
