defaults:
  - none
  - _self_

name: pate
_target_: privarena.defenses.pate.Pate
teachers: 60
queries: 40 # test records that serve, unlabelled, as the public queries
steps: 40 # for each teacher, and for the student
balanced: true
epsilon: ${epsilon}
delta: ${delta}
secure_mode: false
ledger: ${ledger}
budget: ${budget}
insecure_noise_seed: ${insecure_noise_seed}
