# `configure` resolves conf/ and the overrides in params.yaml. Each later stage names the keys that it reads.
stages:
  configure:
    cmd: python -m opcost.pipeline configure
    deps:
      - conf
      - pipeline/config.py
    params:
      - overrides
    outs:
      - outputs/dvc/config.yaml: {cache: false}

  fetch:
    cmd: python -m opcost.pipeline fetch
    deps:
      - pipeline/stages/fetch.py
      - pipeline/workspace.py
    params:
      - outputs/dvc/config.yaml: [source.requirement, source.sha256, data.public, data.paths]
    outs:
      - outputs/dvc/public

  ingest:
    cmd: python -m opcost.pipeline ingest
    deps:
      - data
      - features
      - pipeline/stages/ingest.py
      - pipeline/workspace.py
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
      - features
      - pipeline/stages/featurize.py
      - pipeline/workspace.py
      - outputs/dvc/tables
    outs:
      - outputs/dvc/features

  train:
    cmd: python -m opcost.pipeline train
    deps:
      - features
      - models
      - pipeline/stages/train.py
      - pipeline/ops/tune.py
      - pipeline/workspace.py
      - outputs/dvc/features
    params:
      - outputs/dvc/config.yaml: [seed, model, tuning, data.enforce_physics]
    outs:
      - outputs/dvc/model

  evaluate:
    cmd: python -m opcost.pipeline evaluate
    deps:
      - features
      - models
      - pipeline/stages/evaluate.py
      - pipeline/stages/train.py
      - pipeline/workspace.py
      - outputs/dvc/features
      - outputs/dvc/model
    params:
      - outputs/dvc/config.yaml: [seed, model.name, evaluation]
    outs:
      - outputs/dvc/evaluation
      - outputs/dvc/plots/held_out.csv
      - outputs/dvc/plots/holdout_by_op.csv
    metrics:
      - outputs/dvc/metrics/ops.json: {cache: false}

  clean_runs:
    cmd: python -m opcost.pipeline clean_runs
    deps:
      - pipeline/stages/clean_runs.py
      - pipeline/runs/measured_runs.py
      - pipeline/workspace.py
      - outputs/dvc/public
    outs:
      - outputs/dvc/runs

  fit_engines:
    cmd: python -m opcost.pipeline fit_engines
    deps:
      - features
      - models
      - opcost/architectures
      - opcost/estimate
      - opcost/plan/space.py
      - pipeline/runs/engine_fitting.py
      - pipeline/stages/fit_engines.py
      - pipeline/runs/measured_runs.py
      - pipeline/runs/score_disaggregated.py
      - pipeline/runs/scoring.py
      - pipeline/workspace.py
      - outputs/dvc/model
      - outputs/dvc/runs
    outs:
      - outputs/dvc/engines
    metrics:
      - outputs/dvc/metrics/serving.json: {cache: false}

  score_training:
    cmd: python -m opcost.pipeline score_training
    deps:
      - data/sample/h100_training_sweep.json
      - data/sample/sweep_model.json
      - features
      - models
      - opcost/architectures
      - opcost/estimate
      - pipeline/stages/score_training.py
      - pipeline/runs/scoring.py
      - pipeline/workspace.py
      - outputs/dvc/model
    outs:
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
      - outputs/dvc/metrics/ops.json
      - outputs/dvc/metrics/serving.json
      - outputs/dvc/metrics/training.json
      - outputs/dvc/model
      - outputs/dvc/tables/fingerprint.json
    params:
      - outputs/dvc/config.yaml: [seed, data, model.name]
    outs:
      - outputs/dvc/export: {persist: true}

  track:
    cmd: python -m opcost.pipeline track
    deps:
      - pipeline/tracking/figures.py
      - pipeline/tracking/model.py
      - pipeline/tracking/store.py
      - pipeline/stages/track.py
      - outputs/dvc/engines
      - outputs/dvc/evaluation
      - outputs/dvc/export
      - outputs/dvc/metrics/data.json
      - outputs/dvc/model
      - outputs/dvc/plots/training_sweep.csv
      - outputs/dvc/tables/data_quality.csv
    params:
      - outputs/dvc/config.yaml: [tracking]
    outs:
      - outputs/dvc/tracked.json: {cache: false}

plots:
  - outputs/dvc/plots/held_out.csv:
      title: Predicted against measured, on hidden shapes
      template: scatter
      x: log10_measured_ms
      y: log10_predicted_ms
  - outputs/dvc/plots/holdout_by_op.csv:
      title: Mean error on hidden shapes (%)
      template: bar_horizontal
      x: mean_error_pct
      y: op
  - outputs/dvc/plots/training_sweep.csv:
      title: Training sweep, tokens/s (in sample)
      template: scatter
      x: measured_tokens_per_s
      y: tokens_per_s
