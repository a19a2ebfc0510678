"""Stage `track`: one MLflow run for the pipeline run, a child run per op and tuning trial, and the registered model."""

from __future__ import annotations

import json
import logging
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import mlflow
import pandas as pd
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from opcost.errors import InputError
from opcost.models.export import read_manifest
from opcost.pipeline.config import Config, flatten
from opcost.pipeline.ops.split_metrics import split_metrics
from opcost.pipeline.tracking import plots
from opcost.pipeline.tracking.champion import challenge, headline_errors
from opcost.pipeline.tracking.registry import register
from opcost.pipeline.tracking.store import default_uri, project_folder, tracking_uri
from opcost.pipeline.workspace import Workspace, read_json, write_json

_MAX_PARAMETER_CHARS = 6000
_DESCRIPTION_TAG = "mlflow.note.content"
_logger = logging.getLogger(__name__)


@contextmanager
def _run(
    name: str, parameters: Mapping[str, object], metrics: Mapping[str, Any], tags: Mapping[str, str]
) -> Iterator[None]:
    """A child run if one is open already. Nested metrics get names such as `split_error_pct/shapes`."""
    numbers = {key: value for key, value in flatten(metrics, "/") if isinstance(value, int | float) and pd.notna(value)}
    with mlflow.start_run(run_name=name, nested=mlflow.active_run() is not None, tags=dict(tags)) as run:
        now = int(time.time() * 1000)
        mlflow.MlflowClient().log_batch(
            run.info.run_id,
            metrics=[Metric(metric_name(key), float(value), now, 0) for key, value in numbers.items()],
            params=[Param(key, str(value)[:_MAX_PARAMETER_CHARS]) for key, value in parameters.items()],
        )
        yield


def metric_name(key: str) -> str:
    """Stages name metrics after models and sources, and MLflow takes only some characters."""
    return "".join(char if char.isalnum() or char in "_-./ " else "_" for char in key)


def _log_plots(named_figures: plots.Plots, folder: str = "") -> None:
    for name, figure in named_figures:
        mlflow.log_figure(figure, f"{folder}{name}.png")


def _open_experiment(config: Config) -> None:
    uri = tracking_uri(config.tracking.uri)
    mlflow.set_tracking_uri(uri)
    mlflow.set_registry_uri(uri)
    if mlflow.get_experiment_by_name(config.tracking.experiment) is None:
        location = (project_folder() / "mlartifacts").as_uri() if uri == default_uri() else None
        # The tag opens the UI on its table of training runs, not on traces.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        mlflow.create_experiment(config.tracking.experiment, location, tags)
    mlflow.set_experiment(config.tracking.experiment)


def _log_ops(run_name: str, model: str, workspace: Workspace, held_out: pd.DataFrame, splits: pd.DataFrame) -> None:
    importances = read_json(workspace.folder("model") / "importances.json")
    entries = read_manifest(workspace.folder("export")).entries
    all_tables = pd.DataFrame(
        [{"op": entry.op, "rows": entry.rows, **entry.holdout} for entry in entries],
        columns=["op", "rows", "mean_error_pct", "median_error_pct"],
    )
    for op in sorted(importances):
        tables = all_tables[all_tables.op == op]
        own_splits = splits[splits.op == op]
        parameters = {"op": op, "tables": len(tables), "rows": tables.rows.sum()}
        metrics = {
            "holdout_mean_error_pct": tables.mean_error_pct.mean(),
            "holdout_median_error_pct": tables.median_error_pct.mean(),
            **split_metrics(own_splits, model),
        }
        with _run(f"{op} ({run_name})", parameters, metrics, {}):
            _log_plots(plots.op_plots(op, held_out[held_out.op == op], own_splits, importances[op]))


def _log_results(workspace: Workspace, held_out: pd.DataFrame, splits: pd.DataFrame) -> None:
    transfer = pd.read_csv(workspace.folder("evaluation") / "transfer.csv")
    _log_plots(plots.overview_plots(held_out, splits, transfer), "plots/")
    for file in plots.result_tables(workspace):
        mlflow.log_artifact(str(file), f"tables/{file.parent.name}")
        _log_plots(plots.scored_run_plots(file), "plots/")
    _log_plots(plots.serving_plots(workspace.folder("engines") / "family_left_out.csv"), "plots/")


def _summary(config: Config, metrics: Mapping[str, Any]) -> str:
    """What a reader wants first, in Markdown."""
    data = metrics["data"]
    lines = [
        f"The `{config.model.name}` model with the `{config.features.name}` features, on {data['tables']} tables"
        f" ({data['rows']:,} rows) of `data={config.data.name}`."
    ]
    if holdout := metrics.get("holdout_error_pct"):
        lines.append(f"Mean error over ops, with 20% of every table's shapes hidden: {holdout['all']}%.")
    if by_split := metrics.get("split_error_pct"):
        errors = ", ".join(f"`{split}` {error_pct}%" for split, error_pct in by_split.items())
        lines.append(f"By split, on each op's largest table, thinned: {errors}.")
    return "\n\n".join(lines)


def _log(config: Config, workspace: Workspace) -> None:
    _open_experiment(config)
    by_stage = workspace.all_metrics()
    headlines = headline_errors(by_stage)
    # The page that compares runs opens on the metric that was logged first.
    metrics = headlines | by_stage.pop("ops") | by_stage
    tuning = read_json(workspace.folder("model") / "tuning.json")
    held_out = pd.read_parquet(workspace.folder("model") / "held_out.parquet")
    splits = pd.read_csv(workspace.folder("evaluation") / "splits.csv")

    name = config.run_name
    tags = {"model": config.model.name, "features": config.features.name, "data": config.data.name}
    if experiment := os.environ.get("DVC_EXP_NAME"):
        name = f"{name} [{experiment}]"
        tags["dvc.experiment"] = experiment
    fingerprint = {"data.fingerprint": read_json(workspace.folder("tables") / "fingerprint.json")}
    # A tracking URI can hold a password.
    parameters = {key: value for key, value in config.flat().items() if key != "tracking.uri"}
    parameters |= {f"model.settings.{key}": value for key, value in tuning["settings"].items()}
    summary = _summary(config, metrics)

    with _run(name, parameters | fingerprint, metrics, tags | {_DESCRIPTION_TAG: summary}):
        mlflow.log_dict(json.loads(json.dumps(parameters)), "config.yaml")  # YAML would tag tuples as Python's
        _log_results(workspace, held_out, splits)
        _log_ops(name, config.model.name, workspace, held_out, splits)
        for number, trial in enumerate(tuning["trials"]):
            trial_metrics = {"validation_error_pct": trial["mean_error_pct"]}
            with _run(f"trial {number} ({name})", trial["settings"], trial_metrics, {}):
                pass
        version = register(workspace.folder("export"), config.tracking.registered_model, summary, tags | fingerprint)
        is_champion = challenge(version, headlines, metrics["data"]["tables"])
    _logger.info("Logged the run '%s' to MLflow%s. See it with `opcost ui`.", name, ", as the champion" * is_champion)


def run(config: Config, workspace: Workspace) -> None:
    if config.tracking.enabled:
        for logger in ("mlflow", "alembic"):
            logging.getLogger(logger).setLevel(logging.ERROR)
        try:
            # MLflow asks for type hints on the model, and overrides any filter against that.
            with warnings.catch_warnings(record=True):
                _log(config, workspace)
        except (MlflowException, OSError) as error:
            cause = str(error).splitlines()[0][:300]
            raise InputError(
                f"the export in {workspace.folder('export')} is complete, but MLflow failed: {cause}"
            ) from error
    # The same on every machine, so that it cannot disturb dvc.lock.
    write_json(workspace.root / "tracked.json", {"logged": config.tracking.enabled})
