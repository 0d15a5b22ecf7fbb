# @package _global_
defaults:
  - override /model: none

data:
  name: authors
  _target_: privarena.text.corpora.sample
  root: null
  attributes: null # all eight
  authors: null # only the first so many
