defaults:
  - default
  - _self_

name: all
sample: false
public: ["*"]
enforce_physics: true
