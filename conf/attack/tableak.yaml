defaults:
  - dlg
  - _self_

name: tableak
runs: 10
