"""Stage `track`: one MLflow run for the pipeline run, a child run per op and tuning trial, and the registered model."""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

import opcost
from opcost.errors import InputError
from opcost.features.ops import OPS
from opcost.models.export import read_export
from opcost.pipeline.config import Config, flatten
from opcost.pipeline.tracking import figures
from opcost.pipeline.tracking.store import default_uri, project_folder, tracking_uri
from opcost.pipeline.workspace import Workspace, read_json, write_json

_logger = logging.getLogger(__name__)


@contextmanager
def _run(name: str, parameters: Mapping[str, Any], metrics: Mapping[str, Any], **tags: str) -> Iterator[str]:
    with mlflow.start_run(run_name=name, nested=mlflow.active_run() is not None, tags=tags) as run:
        now = int(time.time() * 1000)
        mlflow.MlflowClient().log_batch(
            run.info.run_id,
            metrics=[Metric(key, float(value), now, 0) for key, value in flatten(metrics, "/") if pd.notna(value)],
            params=[Param(key, str(value)[:6000]) for key, value in parameters.items()],
        )
        yield run.info.run_id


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


def _log_ops(name: str, workspace: Workspace, splits: pd.DataFrame, model_name: str) -> None:
    held_out = pd.read_parquet(workspace.folder("model") / "held_out.parquet")
    importances = read_json(workspace.folder("model") / "importances.json")
    entries = pd.DataFrame(
        [{"op": e.op, "rows": e.rows, **e.holdout} for e in read_export(workspace.folder("export")).entries],
        columns=["op", "rows", "mean_error_pct", "median_error_pct"],
    )
    for key, tables in entries.groupby("op"):
        op, own = str(key), splits[splits.op == key]
        errors = {model: rows.groupby("split").mean_error_pct.mean().to_dict() for model, rows in own.groupby("model")}
        metrics = {
            "holdout_mean_error_pct": tables.mean_error_pct.mean(),
            "holdout_median_error_pct": tables.median_error_pct.mean(),
            "split_error_pct": errors.pop(model_name, {}),
            "vs_baseline_pct": errors,
        }
        with _run(f"{op} ({name})", {"op": op, "tables": len(tables), "rows": tables.rows.sum()}, metrics):
            rows = (
                held_out[held_out.op == op].assign(table=lambda rows: rows.table.str.partition("/")[2])
                if len(held_out)
                else held_out
            )
            if len(rows):
                title = f"{op}: hidden shapes"
                figure = figures.predicted_against_measured(rows, "latency_ms", "predicted_ms", "table", "ms", title)
                mlflow.log_figure(figure, "predicted_against_measured.png")
                mlflow.log_figure(
                    figures.where_the_error_lies(rows, OPS[op].sizes[-1], title), "where_the_error_lies.png"
                )
            if shares := {feature: 100 * share for feature, share in importances[op].items() if share > 0}:
                figure = figures.bars(shares, "share of the trees' gain (%)", f"{op}: feature importance")
                mlflow.log_figure(figure, "feature_importance.png")


def _log_overview(workspace: Workspace, splits: pd.DataFrame, metrics: Mapping[str, Any]) -> None:
    plots = {}
    held_out = pd.read_parquet(workspace.folder("model") / "held_out.parquet")
    if len(held_out):
        rows = held_out.iloc[:: 1 + len(held_out) // 6000]
        plots["ops_hidden_shapes"] = figures.predicted_against_measured(
            rows, "latency_ms", "predicted_ms", "op", "ms", "Hidden shapes"
        )
    if len(splits):
        plots["ops_by_split"] = figures.grouped_bars(
            splits, "split", "model", "Error on hidden rows, averaged over ops"
        )
    if len(transfer := pd.read_csv(workspace.folder("evaluation") / "transfer.csv")):
        plots["ops_by_left_out_gpu"] = figures.grouped_bars(transfer, "gpu", "own_rows", "Error with the GPU left out")
    sweep = pd.read_csv(workspace.root / "plots" / "training_sweep.csv")
    plots["training_sweep"] = figures.predicted_against_measured(
        sweep, "measured_tokens_per_s", "tokens_per_s", "seq_len", "tokens/s", "Training sweep (in sample)"
    )
    if (scored := workspace.folder("engines") / "scored_runs.csv").exists():
        runs = pd.read_csv(scored)
        for metric in ("tpot", "ttft"):
            title = f"{metric.upper()}, each family left out of the fit"
            plots[f"serving_{metric}"] = figures.predicted_against_measured(
                runs, f"measured_{metric}_ms", f"{metric}_ms", "family", "ms", title
            )
        for column in ("model", "gpu", "engine"):
            by_group = metrics["serving"][f"tpot_median_pct_by_{column}"]
            plots[f"serving_by_{column}"] = figures.bars(by_group, "median error (%)", f"TPOT out of fold, by {column}")
    for name, figure in plots.items():
        mlflow.log_figure(figure, f"plots/{name}.png")
    for table in (workspace.folder("tables"), workspace.folder("evaluation"), workspace.folder("engines")):
        for file in sorted(table.glob("*.csv")):
            mlflow.log_artifact(str(file), "tables")


def _log(config: Config, workspace: Workspace) -> None:
    _open_experiment(config)
    name = config.run_name
    metrics = workspace.read_metrics("ops") | {
        key: workspace.read_metrics(key) for key in ("data", "serving", "training")
    }
    fingerprint = read_json(workspace.folder("tables") / "fingerprint.json")
    tuning, splits = (
        read_json(workspace.folder("model") / "tuning.json"),
        pd.read_csv(workspace.folder("evaluation") / "splits.csv"),
    )
    # A tracking URI can hold a password.
    parameters = {key: value for key, value in config.flat().items() if key != "tracking.uri"}
    parameters |= {f"model.settings.{key}": value for key, value in tuning["settings"].items()}
    with _run(name, parameters | {"data.fingerprint": fingerprint}, metrics):
        mlflow.log_dict(parameters, "config.yaml")
        _log_overview(workspace, splits, metrics)
        _log_ops(name, workspace, splits, config.model.name)
        for number, trial in enumerate(tuning["trials"]):
            with _run(f"trial {number} ({name})", trial["settings"], {"validation_error_pct": trial["mean_error_pct"]}):
                pass
        mlflow.pyfunc.log_model(
            name="predictor",
            python_model=str(Path(__file__).parents[1] / "tracking" / "model.py"),
            artifacts={"export": str(workspace.folder("export"))},
            registered_model_name=config.tracking.registered_model,
            pip_requirements=[f"opcost=={opcost.__version__}"],
        )
    _logger.info("Logged the run '%s' to MLflow. See it with `opcost ui`.", name)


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
