defaults:
  - pfguard
  - _self_

name: pfguard_fair
private: false
epsilon: null
ledger: null
budget: null
