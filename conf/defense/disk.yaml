defaults:
  - dp_sgd
  - _self_

name: disk
kappa: 0.7
gamma: null # a number selects the two-point form
