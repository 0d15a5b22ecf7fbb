defaults:
  - pfguard_fair
  - _self_

name: pfguard_neither
fairness: none
