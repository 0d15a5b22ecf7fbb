defaults:
  - pfguard
  - _self_

name: pfguard_private
fairness: none
