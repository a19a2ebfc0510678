defaults:
  - standard
  - _self_

range_splits: [random, offgrid, shapes, beyond]
max_rows: 8000
