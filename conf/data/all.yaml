defaults:
  - default
  - _self_

name: all
sample: false
public: ["*"]
drop_impossible: true
