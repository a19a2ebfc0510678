# `configure` resolves conf/ and the overrides in params.yaml. Each later stage names the keys that it reads.
stages:
  configure:
    cmd: python -m opcost.pipeline configure
    deps:
      - conf
      - data
      - models/estimators.py
      - pipeline/__main__.py
      - pipeline/config.py
    params:
      - overrides
    outs:
      - outputs/dvc/config.yaml: {cache: false}
      - outputs/dvc/own_files.json: {cache: false}

  fetch:
    cmd: python -m opcost.pipeline fetch
    deps:
      - pipeline/stages/fetch.py
      - pipeline/workspace.py
    params:
      - outputs/dvc/config.yaml: [data.wheel, data.amd_wheel, data.public, data.skip, data.paths]
    outs:
      - outputs/dvc/public

  ingest:
    cmd: python -m opcost.pipeline ingest
    deps:
      - data/contributed
      - data/sample
      - features/dtypes.py
      - features/engine_names.py
      - features/ops
      - opcost/files/gpu_specs.py
      - opcost/files/nccl_tests.py
      - opcost/files/op_tables
      - opcost/files/rows.py
      - opcost/files/sheet.py
      - opcost/files/tabular.py
      - opcost/files/text.py
      - opcost/hardware
      - pipeline/ops/reading.py
      - pipeline/ops/wide_tables.py
      - pipeline/own_files.py
      - pipeline/stages/ingest.py
      - pipeline/workspace.py
      - outputs/dvc/own_files.json
      - outputs/dvc/public
    params:
      - outputs/dvc/config.yaml: [data]
    outs:
      - outputs/dvc/tables
    metrics:
      - outputs/dvc/metrics/data.json: {cache: false}

  featurize:
    cmd: python -m opcost.pipeline featurize
    deps:
      - features/dtypes.py
      - features/matrix.py
      - features/ops
      - models/estimators.py
      - pipeline/stages/featurize.py
      - pipeline/workspace.py
      - outputs/dvc/tables
    params:
      - outputs/dvc/config.yaml: [features]
    outs:
      - outputs/dvc/features

  # When it reruns, the fit cache still spares every table that the change does not touch.
  train:
    cmd: python -m opcost.pipeline train
    deps:
      - features/dtypes.py
      - features/matrix.py
      - features/ops
      - models
      - pipeline/ops/recipes.py
      - pipeline/ops/table_fits.py
      - pipeline/ops/tune.py
      - pipeline/stages/train.py
      - pipeline/workspace.py
      - outputs/dvc/features
    params:
      - outputs/dvc/config.yaml: [seed, features, model, tuning, data.enforce_physics]
    outs:
      - outputs/dvc/model

  evaluate:
    cmd: python -m opcost.pipeline evaluate
    deps:
      - features/ops
      - models
      - pipeline/ops
      - pipeline/stages/evaluate.py
      - pipeline/workspace.py
      - outputs/dvc/features
      - outputs/dvc/model
    params:
      - outputs/dvc/config.yaml: [seed, features, model.name, evaluation]
    outs:
      - outputs/dvc/evaluation
      - outputs/dvc/plots/held_out.csv
      - outputs/dvc/plots/holdout_by_op.csv
    metrics:
      - outputs/dvc/metrics/ops.json: {cache: false}

  clean_runs:
    cmd: python -m opcost.pipeline clean_runs
    deps:
      - data/runs
      - opcost/architectures
      - opcost/cases
      - opcost/engines
      - opcost/files
      - opcost/hardware
      - opcost/spec
      - pipeline/own_files.py
      - pipeline/stages/clean_runs.py
      - pipeline/runs
      - pipeline/workspace.py
      - outputs/dvc/own_files.json
      - outputs/dvc/public
    params:
      - outputs/dvc/config.yaml: [data.add, data.gpu, data.engine]
    outs:
      - outputs/dvc/runs

  fit_engines:
    cmd: python -m opcost.pipeline fit_engines
    deps:
      - data/runs
      - features
      - models
      - opcost/architectures
      - opcost/cases
      - opcost/context.py
      - opcost/doubt.py
      - opcost/files
      - opcost/hardware
      - opcost/spec
      - opcost/engines
      - opcost/serving
      - pipeline/runs
      - pipeline/stages/fit_engines.py
      - pipeline/workspace.py
      - outputs/dvc/model
      - outputs/dvc/runs
    params:
      - outputs/dvc/config.yaml: [engine_fit]
    outs:
      - outputs/dvc/engines
    metrics:
      - outputs/dvc/metrics/serving.json: {cache: false}

  score_memory:
    cmd: python -m opcost.pipeline score_memory
    deps:
      - data/runs
      - features
      - opcost/architectures
      - opcost/engines
      - opcost/hardware
      - opcost/spec
      - pipeline/stages/score_memory.py
      - pipeline/workspace.py
    outs:
      - outputs/dvc/score_memory
    metrics:
      - outputs/dvc/metrics/memory.json: {cache: false}

  score_training:
    cmd: python -m opcost.pipeline score_training
    deps:
      - data/runs
      - data/sample
      - features
      - models
      - opcost/architectures
      - opcost/cases
      - opcost/context.py
      - opcost/doubt.py
      - opcost/files
      - opcost/hardware
      - opcost/spec
      - opcost/serving/forward
      - opcost/training
      - pipeline/runs
      - pipeline/stages/score_training.py
      - pipeline/workspace.py
      - outputs/dvc/model
      - outputs/dvc/runs
    params:
      - outputs/dvc/config.yaml: [data.public]
    outs:
      - outputs/dvc/score_training
      - outputs/dvc/plots/training_sweep.csv
    metrics:
      - outputs/dvc/metrics/training.json: {cache: false}

  # `persist` keeps DVC from deleting the previous export before the new one is whole.
  export:
    cmd: python -m opcost.pipeline export
    deps:
      - models/export.py
      - pipeline/stages/export.py
      - outputs/dvc/engines
      - outputs/dvc/metrics/memory.json
      - outputs/dvc/metrics/ops.json
      - outputs/dvc/metrics/serving.json
      - outputs/dvc/metrics/training.json
      - outputs/dvc/model
      - outputs/dvc/score_training
      - outputs/dvc/tables/fingerprint.json
    params:
      - outputs/dvc/config.yaml: [seed, data, features, model.name]
    outs:
      - outputs/dvc/export: {persist: true}

  track:
    cmd: python -m opcost.pipeline track
    deps:
      - pipeline/stages/track.py
      - pipeline/tracking
      - outputs/dvc/engines
      - outputs/dvc/evaluation
      - outputs/dvc/export
      - outputs/dvc/metrics/data.json
      - outputs/dvc/model
      - outputs/dvc/score_memory
      - outputs/dvc/score_training
      - outputs/dvc/tables/data_quality.csv
    params:
      - outputs/dvc/config.yaml: [tracking]
    outs:
      - outputs/dvc/tracked.json: {cache: false}

plots:
  - outputs/dvc/plots/held_out.csv:
      title: Predicted against measured, on the random split
      template: scatter
      x: log10_measured_ms
      y: log10_predicted_ms
  - outputs/dvc/plots/holdout_by_op.csv:
      title: Mean error on the random split (%)
      template: bar_horizontal
      x: mean_error_pct
      y: op
  - outputs/dvc/plots/training_sweep.csv:
      title: Training sweep, tokens/s (in sample)
      template: scatter
      x: measured_tokens_per_s
      y: tokens_per_s
