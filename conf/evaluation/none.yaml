# Hold-out errors are still recorded, since training needs them for the ranges.
defaults:
  - standard
  - _self_

splits: []
transfer: false
