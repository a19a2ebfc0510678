defaults:
  - data: default # default, sample, all
  - features: default # default, shapes
  - model: boosted # boosted, roofline, lightgbm, forest
  - engine_fit: if_better # if_better, always, never
  - evaluation: standard # standard, full, none
  - tracking: sqlite # sqlite, none
  - parallel: local # local, dask
  - _self_

seed: 0
output_dir: "" # blank: outputs/<model>-<data>, and -<features> unless default. `dvc repro` always uses outputs/dvc
fit_cache: outputs/fit-cache # null: keep no fits

# The public tables are data files inside the wheel that `data` pins. Nothing in it is installed or imported.
source:
  cache_dir: null # null: $XDG_CACHE_HOME/opcost or ~/.cache/opcost

tuning:
  trials: 0 # Optuna trials over the model's settings before training
  max_rows: 10000 # per table, in a trial
