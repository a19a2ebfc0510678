"""Stage `train`: one model per table, with its held-out rows and ranges."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from opcost.errors import InputError, unknown_name
from opcost.features.matrix import work_features
from opcost.features.tables import Table, per_row
from opcost.models.estimators import ESTIMATORS
from opcost.models.export import Export, write_export
from opcost.models.training import Recipe, TrainedTable, run_parallel, scored_sample, train_table
from opcost.pipeline.backends import joblib_backend
from opcost.pipeline.config import Config
from opcost.pipeline.ops.tune import tune
from opcost.pipeline.workspace import Workspace, read_index, write_json

_PLOTTED_ROWS_PER_TABLE = 400
_logger = logging.getLogger(__name__)


def recipe_from(config: Config) -> Recipe:
    name, settings = config.model.name, config.model.settings
    if name not in ESTIMATORS:
        raise unknown_name("model.name", name, ESTIMATORS)
    defaults = {key: value for key, value in ESTIMATORS[name]().get_params().items() if key not in ("op", "gpu")}
    del defaults["random_state"]
    for key, value in settings.items():
        if key not in defaults:
            raise unknown_name("config key", f"model.settings.{key}", [f"model.settings.{known}" for known in defaults])
        whole = isinstance(defaults[key], int)
        if not isinstance(value, int if whole else int | float) or not (value >= 2 if whole else 0 < value <= 1):
            allowed = "a whole number from 2" if whole else "a number above 0 and at most 1"
            raise InputError(f"model.settings.{key} must be {allowed}, not '{value}'.")
    return Recipe(name=name, settings=settings, seed=config.seed, always_monotone=config.data.enforce_physics)


def _train_and_summarise(table: Table, recipe: Recipe) -> TrainedTable:
    """Only a sample of the held-out rows travels back from a worker."""
    trained = train_table(table, recipe)
    if trained.held_out is None:
        return trained
    rows = scored_sample(trained.held_out, recipe.seed, _PLOTTED_ROWS_PER_TABLE)
    intensity = per_row(table.op, rows, lambda shape: work_features(table.op, shape, table.gpu)["arithmetic_intensity"])
    summary = rows[["latency_ms", "predicted_ms"]].assign(
        op=table.op.name, table=table.name, size=rows[table.op.sizes[-1]], arithmetic_intensity=intensity
    )
    return replace(trained, held_out=summary)


def _importances_by_op(trained: list[TrainedTable]) -> dict[str, dict[str, float]]:
    by_op = defaultdict(list)
    for result in trained:
        by_op[result.stored.entry.op].append(result.importances)
    return {op: {str(k): float(v) for k, v in pd.DataFrame(rows).mean().round(5).items()} for op, rows in by_op.items()}


def run(config: Config, workspace: Workspace) -> None:
    files, recipe = read_index(workspace.folder("features")), recipe_from(config)
    with joblib_backend(config.parallel):
        recipe, trials = tune(recipe, files, config)
        # Largest first, so that no core idles at the end. Tables load as their turn comes.
        order = np.argsort([-file.rows for file in files], kind="stable")
        tasks = ((files[number].load(), recipe) for number in order)
        results = run_parallel(_train_and_summarise, tasks, len(files), "Fitting tables", config.parallel.jobs)
    trained = [results[position] for position in np.argsort(order)]
    folder = workspace.fresh_folder("model")
    write_export(Export().with_tables(result.stored for result in trained), folder / "ops")
    held_out = [result.held_out for result in trained if result.held_out is not None]
    columns = ["latency_ms", "predicted_ms", "op", "table", "size", "arithmetic_intensity"]
    (pd.concat(held_out) if held_out else pd.DataFrame(columns=columns)).to_parquet(folder / "held_out.parquet")
    write_json(folder / "importances.json", _importances_by_op(trained))
    write_json(folder / "tuning.json", {"settings": dict(recipe.settings), "trials": trials})
    _logger.info("Fitted %d %s models.", len(trained), recipe.name)
