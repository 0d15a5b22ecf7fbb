defaults:
  - dp_sgd
  - _self_

name: disk
kappa: ${kappa}
gamma: null # a number selects the two-point form
