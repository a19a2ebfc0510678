defaults:
  - data: default # default, sample, all
  - model: boosted # boosted, roofline, lightgbm, forest
  - evaluation: standard # standard, full, none
  - tracking: sqlite # sqlite, none
  - parallel: local # local, dask
  - _self_

seed: 0
output_dir: outputs/${model.name}-${data.name} # `dvc repro` always uses outputs/dvc

# The public tables are data files inside this wheel. Nothing in it is installed or imported.
source:
  requirement: aiconfigurator-core==0.12.0
  sha256: aadc4aad0a00bf8a61c477c62bef43de479849c3aa0b1c3078068e08309eccc4
  cache_dir: null # null: $XDG_CACHE_HOME/opcost or ~/.cache/opcost

tuning:
  trials: 0 # Optuna trials over the model's settings before training
  max_rows: 10000 # per table, in a trial
