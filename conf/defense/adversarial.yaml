defaults:
  - rewrite
  - _self_

name: adversarial
_target_: privarena.defenses.anonymizers.Adversarial
rounds: 3
least_rouge: null # 0.8 for small edits, and 0.5 for a model that rewrites
stop_when_wrong: false # true uses the labels, which real users don't have
