"""The `champion` alias, which only a better run takes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import mlflow
from mlflow.entities.model_registry import ModelVersion

from opcost.pipeline.config import flatten

_ALIAS = "champion"
# Each is measured on rows or runs that the fit never saw.
_HEADLINES = {
    "all_ops_error_pct": "ops/holdout_error_pct/all",
    "all_serving_error_pct": "serving/source_left_out/kinds/all/tpot_mean_pct",
    "all_training_error_pct": "training/source_left_out/all/tokens_per_s_mean_pct",
}


def headline_errors(metrics_by_stage: Mapping[str, Any]) -> dict[str, Any]:
    metrics = dict(flatten(metrics_by_stage, "/"))
    return {name: metrics[key] for name, key in _HEADLINES.items() if key in metrics}


def _beats(errors: Mapping[str, float], tables: int, champion: Mapping[str, float]) -> bool:
    """It must cover as much, or a run on a few easy tables would win. Then the product of the errors decides."""
    contested = champion.keys() & _HEADLINES.keys()
    if tables < champion.get("data/tables", 0) or contested - errors.keys():
        return False
    return math.prod(errors[name] for name in contested) < math.prod(champion[name] for name in contested)


def challenge(version: ModelVersion, errors: Mapping[str, float], tables: int) -> bool:
    """Give `version` the alias if nothing has it or if it is better, and say whether it got it."""
    client = mlflow.MlflowClient()
    if holder := client.get_registered_model(version.name).aliases.get(_ALIAS):
        run_id = client.get_model_version(version.name, holder).run_id
        if run_id and not _beats(errors, tables, client.get_run(run_id).data.metrics):
            return False
    client.set_registered_model_alias(version.name, _ALIAS, version.version)
    return True
