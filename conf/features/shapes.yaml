defaults:
  - default
  - _self_

name: shapes
groups: [sizes]
