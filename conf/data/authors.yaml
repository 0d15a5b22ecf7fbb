# @package _global_
defaults:
  - override /model: none

data:
  name: authors
  _target_: privarena.data.corpora.sample
  task: text
  root: null
  attributes: null # all eight
  authors: null # only the first so many
