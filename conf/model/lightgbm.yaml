# The same trees on log latency, with no physical base.
defaults:
  - boosted
  - _self_

name: lightgbm
