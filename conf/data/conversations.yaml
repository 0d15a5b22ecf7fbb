# @package _global_
defaults:
  - override /model: none

data:
  name: conversations
  _target_: privarena.text.corpora.conversations
  root: null
  attributes: null # all eight
  authors: null # only the first so many
