defaults:
  - dp_sgd
  - _self_

name: disk
kappa: ${kappa}
gamma: null # a number selects the two-point form
keep_step_length: null # true is the form for a tuned rate; null is true only with automatic settings
