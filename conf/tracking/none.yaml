defaults:
  - sqlite
  - _self_

enabled: false
