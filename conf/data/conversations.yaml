# @package _global_
defaults:
  - override /model: none

data:
  name: conversations
  _target_: privarena.data.corpora.conversations
  task: text
  root: null
  attributes: null # all eight
  authors: null # only the first so many
