defaults:
  - default
  - _self_

name: sample
public: []
