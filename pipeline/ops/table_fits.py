"""The two jobs that the pipeline runs on a table, each returning the files that the cache keeps."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from opcost.features.matrix import work_features
from opcost.features.ops.declaration import Shape
from opcost.files.op_tables.rows import label_groups
from opcost.files.op_tables.tables import OpTable, per_row
from opcost.models.model_files import table_model_to_bytes
from opcost.models.ranges import Latency
from opcost.models.splits import Split, hidden_rows
from opcost.models.training import Recipe, error_summary, fit_with_ranges, scored_sample
from opcost.pipeline.ops.fit_cache import Files

HELD_OUT_COLUMNS = ["latency_ms", "predicted_ms", "size", "arithmetic_intensity"]
_PLOTTED_ROWS_PER_TABLE = 400
_MIN_ROWS = 20


def fit_table(table: OpTable, recipe: Recipe) -> Files:
    """The model, its hold-out error and importances, and a sample of its held-out rows for plots."""
    op = table.op
    fitted = fit_with_ranges(table, recipe)
    holdout = {}
    plotted = pd.DataFrame(columns=HELD_OUT_COLUMNS, dtype=float)
    if fitted.held_out is not None:
        holdout = error_summary(fitted.held_out.predicted_ms, fitted.held_out.latency_ms)
        rows = scored_sample(fitted.held_out, recipe.seed, _PLOTTED_ROWS_PER_TABLE)
        intensity = per_row(op, rows, lambda shape: work_features(op, shape, table.gpu)["arithmetic_intensity"])
        plotted = rows.assign(size=rows[op.sizes[-1]], arithmetic_intensity=intensity)[HELD_OUT_COLUMNS]
    return {
        "model.npz": table_model_to_bytes(fitted.model),
        "holdout.json": json.dumps(holdout).encode(),
        "importances.json": json.dumps(fitted.importances).encode(),
        "held_out.parquet": plotted.to_parquet(index=False),
    }


def score_rows(table: OpTable, rows: pd.DataFrame, predict: Callable[[Shape], Latency]) -> dict[str, float]:
    predicted_ms = np.empty(len(rows))
    log_width = np.empty(len(rows))
    for positions, shape in label_groups(table.op, rows):
        answer = predict(shape)
        predicted_ms[positions] = answer.ms
        log_width[positions] = answer.log_width
    inside = np.abs(np.log(predicted_ms / rows.latency_ms.to_numpy())) <= log_width
    return error_summary(predicted_ms, rows.latency_ms) | {"in_range_pct": round(100 * inside.mean(), 2)}


def score_split(table: OpTable, recipe: Recipe, split: Split, max_rows: int, with_ranges: bool) -> dict[str, float]:
    """Errors on the rows that `split` hides from a fit. Empty if it hides none, or leaves too few."""
    hidden = hidden_rows(table.op, table.rows, split, recipe.seed)
    if not hidden.any() or (~hidden).sum() < _MIN_ROWS:
        return {}
    seen = replace(table, rows=scored_sample(table.rows[~hidden], recipe.seed, max_rows))
    scored = scored_sample(table.rows[hidden], recipe.seed)
    if with_ranges:
        return score_rows(table, scored, fit_with_ranges(seen, recipe).model.predict)
    return score_rows(table, scored, recipe.fit(seen, seen.rows).model_.predict) | {"in_range_pct": np.nan}


def split_files(table: OpTable, recipe: Recipe, split: Split, max_rows: int, with_ranges: bool) -> Files:
    return {"scores.json": json.dumps(score_split(table, recipe, split, max_rows, with_ranges)).encode()}
