# @package _global_
defaults:
  - override /data: arithmetic
  - override /defense: none

attack:
  name: lm_membership
  _target_: privarena.attacks.language.LanguageMembership
  method: ez_mia # or reference, min_k, loss
