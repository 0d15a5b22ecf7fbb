# @package _global_
defaults:
  - override /model: none

data:
  name: texts
  _target_: privarena.data.corpora.own
  task: text
  file: null # CSV or JSON Lines, with a field for each labelled attribute
  text: text
  author: null # a field; by default "author", if there is one
  anonymized: null # for defense=given: a file with the same rows
  anonymized_text: null # the field of the anonymized texts, in that file or in this one
  file_encoding: null
  root: null
  attributes: null # all eight
  authors: null # only the first so many
