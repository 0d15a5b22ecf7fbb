name: digits
_target_: privarena.data.embedded.digits
task: classification
root: null
train_size: null # all that are left
test_size: 300
held_out: 200 # for validation, and as the attack's non-members
planted: 100 # twice this many records are mislabelled, and a fair coin puts each in or out of training
