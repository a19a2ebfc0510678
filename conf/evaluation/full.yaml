defaults:
  - standard
  - _self_

tables_per_op: 3
max_rows: 40000
