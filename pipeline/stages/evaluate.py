"""Stage `evaluate`: errors on hidden rows for each split and model, and with each GPU left out."""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from opcost.models.export import Export, read_export
from opcost.models.splits import Split
from opcost.models.training import Recipe, scored_sample
from opcost.pipeline.backends import joblib_backend
from opcost.pipeline.config import Config
from opcost.pipeline.ops import table_fits
from opcost.pipeline.ops.fit_cache import Task, cached_fits, code_fingerprint, fit_key
from opcost.pipeline.ops.left_out_gpus import score_left_out_gpus
from opcost.pipeline.ops.recipes import fit_cache_folder, recipe_from
from opcost.pipeline.ops.split_metrics import nested_means, split_metrics
from opcost.pipeline.workspace import TableFile, Workspace, read_index, read_json

SPLIT_COLUMNS = ["op", "table", "split", "model", "mean_error_pct", "median_error_pct", "in_range_pct"]
_logger = logging.getLogger(__name__)


def _spread(files: list[TableFile], per_op: int) -> list[TableFile]:
    """Each op's tables at even steps through their order by size, starting from the largest."""
    by_op = defaultdict(list)
    for file in sorted(files, key=lambda file: -file.rows):
        by_op[file.op].append(file)
    chosen = []
    for tables in by_op.values():
        count = min(per_op, len(tables))
        chosen += [tables[step * len(tables) // count] for step in range(count)]
    return chosen


def _task(file: TableFile, table_key: str, recipe: Recipe, split: Split, max_rows: int, with_ranges: bool) -> Task:
    return Task(
        f"{table_key}-{split}-{max_rows}-{'ranges' if with_ranges else 'errors'}",
        lambda: (file.load(), recipe, split, max_rows, with_ranges),
    )


def score_splits(files: list[TableFile], ours: Recipe, config: Config) -> pd.DataFrame:
    """A row for each table, split and model. The baselines get the same features."""
    settings = config.evaluation
    others = [name for name in settings.baselines if name != ours.name]
    recipes = [ours, *(Recipe(name=name, features=ours.features, seed=ours.seed) for name in others)]
    tasks = []
    labels = []
    for file in _spread(files, settings.tables_per_op) if settings.splits else []:
        table = file.load()
        for recipe in recipes:
            table_key = fit_key(table, recipe, code_fingerprint(table_fits.__name__))
            for split in settings.splits:
                with_ranges = recipe is ours and split in settings.range_splits
                tasks.append(_task(file, table_key, recipe, split, settings.max_rows, with_ranges))
                labels.append({"op": file.op, "table": file.name, "split": split, "model": recipe.name})
    results = cached_fits(
        fit_cache_folder(config), table_fits.split_files, tasks, "Scoring splits", config.parallel.jobs
    )
    scores = [json.loads(result["scores.json"]) for result in results]
    rows = [label | score for label, score in zip(labels, scores, strict=True) if score]
    return pd.DataFrame(rows, columns=SPLIT_COLUMNS)


def _holdout_errors(export: Export) -> pd.DataFrame:
    rows = [{"op": entry.op, **entry.holdout} for entry in export.entries if entry.holdout]
    return pd.DataFrame(rows, columns=["op", "mean_error_pct"])


def _metrics(holdout: pd.DataFrame, splits: pd.DataFrame, transfer: pd.DataFrame, model: str) -> dict[str, Any]:
    by_op = nested_means(holdout, ["op"], "mean_error_pct")
    metrics: dict[str, Any] = split_metrics(splits, model)
    for name, rows in (("left_out", transfer[transfer.own_rows == 0]), ("adapted", transfer[transfer.own_rows > 0])):
        metrics[f"{name}_gpu_error_pct"] = nested_means(rows, ["gpu", "op"], "mean_error_pct")
        metrics[f"{name}_gpu_in_range_pct"] = nested_means(rows, ["gpu"], "in_range_pct")
    if by_op:
        metrics["holdout_error_pct"] = by_op | {"all": round(float(np.mean(list(by_op.values()))), 2)}
        metrics["median_table_holdout_error_pct"] = round(float(holdout.mean_error_pct.median()), 2)
    return {name: values for name, values in sorted(metrics.items()) if values}


def _write_plot_data(workspace: Workspace, by_op: dict[str, float], seed: int) -> None:
    held_out = scored_sample(pd.read_parquet(workspace.folder("model") / "held_out.parquet"), seed)
    points = {
        "op": held_out.op,
        "log10_measured_ms": np.log10(held_out.latency_ms),
        "log10_predicted_ms": np.log10(held_out.predicted_ms),
        "error_pct": 100 * (held_out.predicted_ms / held_out.latency_ms - 1),
    }
    workspace.write_plot_data("held_out", pd.DataFrame(points))
    workspace.write_plot_data("holdout_by_op", pd.DataFrame(list(by_op.items()), columns=["op", "mean_error_pct"]))


def run(config: Config, workspace: Workspace) -> None:
    files = read_index(workspace.folder("features"))
    export = read_export(workspace.folder("model") / "ops")
    recipe = replace(recipe_from(config), settings=read_json(workspace.folder("model") / "tuning.json")["settings"])
    with joblib_backend(config.parallel):
        splits = score_splits(files, recipe, config)
        left_out = files if config.evaluation.transfer else []
        transfer = score_left_out_gpus(left_out, export, config.seed, config.parallel.jobs)
    folder = workspace.fresh_folder("evaluation")
    splits.to_csv(folder / "splits.csv", index=False)
    transfer.to_csv(folder / "transfer.csv", index=False)
    holdout = _holdout_errors(export)
    workspace.write_metrics("ops", _metrics(holdout, splits, transfer, recipe.name))
    by_op = nested_means(holdout, ["op"], "mean_error_pct")
    _write_plot_data(workspace, by_op, config.seed)
    errors = ", ".join(f"{op} {error:.1f}%" for op, error in by_op.items())
    _logger.info("Mean error on the `random` split, which hides 20%% of the shapes: %s.", errors)
