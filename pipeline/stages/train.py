"""Stage `train`: one model per table of `featurize`, with its held-out rows and ranges."""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from dataclasses import replace
from io import BytesIO

import pandas as pd

from opcost.models.catalog import StoredTable
from opcost.models.export import Export, write_export
from opcost.models.survey import with_survey
from opcost.models.training import Recipe, describe
from opcost.pipeline.backends import joblib_backend
from opcost.pipeline.config import Config
from opcost.pipeline.ops import table_fits
from opcost.pipeline.ops.fit_cache import Files, Task, cached_fits, code_fingerprint, fit_key
from opcost.pipeline.ops.recipes import fit_cache_folder, recipe_from
from opcost.pipeline.ops.tune import tune
from opcost.pipeline.workspace import TableFile, Workspace, read_index, write_json
from opcost.progress import progress

_logger = logging.getLogger(__name__)


def _task(file: TableFile, recipe: Recipe) -> Task:
    key = fit_key(file.load(), recipe, code_fingerprint(table_fits.__name__))
    return Task(key, lambda: (file.load(), recipe))


def fit_tables(files: list[TableFile], recipe: Recipe, config: Config) -> dict[str, Files]:
    """Results by table name. The largest go first, so that no core idles at the end."""
    ordered = sorted(files, key=lambda file: -file.rows)
    tasks = [_task(file, recipe) for file in progress(ordered, len(ordered), "Looking for cached fits")]
    results = cached_fits(fit_cache_folder(config), table_fits.fit_table, tasks, "Fitting tables", config.parallel.jobs)
    return {file.name: result for file, result in zip(ordered, results, strict=True)}


def stored_table(file: TableFile, fit: Files) -> StoredTable:
    entry = replace(describe(file.load(), None, "table"), holdout=json.loads(fit["holdout.json"]))
    return StoredTable(entry, file.gpu, fit["model.npz"])


def _held_out_rows(files: list[TableFile], fits: dict[str, Files]) -> pd.DataFrame:
    parts = [
        pd.read_parquet(BytesIO(fits[file.name]["held_out.parquet"])).assign(op=file.op, table=file.name)
        for file in files
    ]
    return pd.concat(parts, ignore_index=True)


def _importances_by_op(files: list[TableFile], fits: dict[str, Files]) -> dict[str, dict[str, float]]:
    by_op = defaultdict(list)
    for file in files:
        by_op[file.op].append(json.loads(fits[file.name]["importances.json"]))
    means = {op: pd.DataFrame(tables).mean().round(5) for op, tables in by_op.items()}
    return {op: {str(name): float(share) for name, share in shares.items()} for op, shares in means.items()}


def run(config: Config, workspace: Workspace) -> None:
    files = read_index(workspace.folder("features"))
    with joblib_backend(config.parallel):
        recipe, trials = tune(recipe_from(config), files, config)
        fits = fit_tables(files, recipe, config)
    export = with_survey(Export().with_tables(stored_table(file, fits[file.name]) for file in files))
    folder = workspace.fresh_folder("model")
    write_export(export, folder / "ops")
    _held_out_rows(files, fits).to_parquet(folder / "held_out.parquet")
    write_json(folder / "importances.json", _importances_by_op(files, fits))
    write_json(folder / "tuning.json", {"settings": dict(recipe.settings), "trials": trials})
    _logger.info("The predictor has %d %s models.", len(files), recipe.name)
