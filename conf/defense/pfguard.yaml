name: pfguard
_target_: privarena.defenses.pfguard.Synthesis
private: true
fairness: balance # or, for a table, decouple
form: null # record, statistic or neural; null is record, or statistic if teachers is given
teachers: null # from a noisy count of the records
components: null
steps: 500 # of the neural form
votes: false
groups: known # or unknown
reference: null # public records for unknown groups; a third of the test set, up to 1,200
samples: null # as many as there are training records
epsilon: ${epsilon}
delta: ${delta}
secure_mode: false
ledger: ${ledger}
budget: ${budget}
insecure_noise_seed: ${insecure_noise_seed}
