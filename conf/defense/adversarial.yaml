defaults:
  - rewrite
  - _self_

name: adversarial
_target_: privarena.defenses.anonymizers.Adversarial
rounds: 3
least_rouge: null # 0.5
stop_when_wrong: false # true uses the labels, which real users don't have
