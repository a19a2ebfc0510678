splits: [random, offgrid, shapes, beyond]
# The splits on which the ranges are scored too. That takes three fits in place of one.
range_splits: [beyond]
baselines: [roofline, lightgbm, forest]
# Each split refits a table once per model, so it runs on a spread of each op's tables, thinned to max_rows.
tables_per_op: 1
max_rows: 4000
# Leave each GPU out in turn, when there are several.
transfer: true
