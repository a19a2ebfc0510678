"""Fit tables in parallel: hold-out errors and ranges first, then the model on all rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from opcost.features.progress import progress
from opcost.features.tables import Table
from opcost.models.catalog import Entry, StoredTable
from opcost.models.estimators import ESTIMATORS, LatencyRegressor
from opcost.models.range_fitting import fit_ranges, predict_held_out
from opcost.models.serialization import table_model_to_bytes
from opcost.models.splits import hidden_rows
from opcost.models.table_model import TableModel

MAX_SCORED_ROWS = 3000
_MIN_TRAINING_ROWS = 8
_MAX_STRESS_ROWS = 20_000
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """An estimator by its name in ESTIMATORS, and its settings."""

    name: str = "boosted"
    settings: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    always_monotone: bool = False

    def fit(self, table: Table, rows: pd.DataFrame) -> LatencyRegressor:
        estimator = ESTIMATORS[self.name](table.op.name, table.gpu, random_state=self.seed, **self.settings)
        # One thread keeps sums in one order, and so results equal across machines.
        with threadpool_limits(1):
            estimator.fit(rows, rows.latency_ms)
        if self.always_monotone:
            estimator.model_ = replace(estimator.model_, monotone=True)
        return estimator


@dataclass(frozen=True)
class TrainedTable:
    stored: StoredTable
    held_out: pd.DataFrame | None
    importances: dict[str, float]


def scored_sample(rows: pd.DataFrame, seed: int, limit: int = MAX_SCORED_ROWS) -> pd.DataFrame:
    return rows.sample(limit, random_state=seed).sort_index() if len(rows) > limit else rows


def error_summary(predicted: Any, measured: Any) -> dict[str, float]:
    error_pct = 100 * np.abs(np.asarray(predicted) / np.asarray(measured) - 1)
    return {
        "mean_error_pct": round(float(error_pct.mean()), 3),
        "median_error_pct": round(float(np.median(error_pct)), 3),
    }


def _hold_out(table: Table, recipe: Recipe, hidden: NDArray[np.bool_], limit: int | None = None) -> pd.DataFrame | None:
    if not hidden.any() or (~hidden).sum() < _MIN_TRAINING_ROWS:
        return None
    seen = table.rows[~hidden]
    model = recipe.fit(table, scored_sample(seen, recipe.seed, limit or len(seen))).model_
    return predict_held_out(model, scored_sample(table.rows[hidden], recipe.seed, 2 * MAX_SCORED_ROWS))


def fit_with_ranges(table: Table, recipe: Recipe) -> tuple[TableModel, pd.DataFrame | None, dict[str, float]]:
    """Return the model, its randomly held-out rows, and its feature importances."""
    op, rows, seed = table.op, table.rows, recipe.seed
    held_out = _hold_out(table, recipe, hidden_rows(op, rows, "random", seed))
    # Every other line that `offgrid` hides: with all of them, too little would be left to learn from.
    lines = np.unique(rows[op.sizes[-1]][hidden_rows(op, rows, "offgrid", seed + 1)])[::2]
    stress = rows[op.sizes[-1]].isin(lines).to_numpy() | hidden_rows(op, rows, "beyond", seed)
    stress |= hidden_rows(op, rows, "shapes", seed, share=0.15) | hidden_rows(op, rows, "random", seed + 1, share=0.1)
    ranges = fit_ranges(held_out, _hold_out(table, recipe, stress, _MAX_STRESS_ROWS))
    estimator = recipe.fit(table, rows)
    return replace(estimator.model_, ranges=ranges), held_out, estimator.feature_importances_


def describe(table: Table, held_out: pd.DataFrame | None, kind: str) -> Entry:
    labels = table.rows[list(table.op.labels)].drop_duplicates().sort_values(list(table.op.labels))
    return Entry(
        op=table.op.name,
        gpu=table.gpu.name,
        engine=table.engine,
        version=table.version,
        kind=kind,
        labels=tuple(",".join(values) for values in labels.itertuples(index=False)),
        rows=len(table.rows),
        holdout={} if held_out is None else error_summary(held_out.predicted_ms, held_out.latency_ms),
    )


def train_table(table: Table, recipe: Recipe) -> TrainedTable:
    model, held_out, importances = fit_with_ranges(table, recipe)
    stored = StoredTable(describe(table, held_out, "table"), table.gpu, table_model_to_bytes(model))
    return TrainedTable(stored, held_out, importances)


def run_parallel(
    function: Callable[..., Result], tasks: Iterable[tuple[Any, ...]], count: int, title: str, jobs: int = -1
) -> list[Result]:
    """Run tasks on the active joblib backend, with progress. Results keep the tasks' order."""
    parallel = Parallel(n_jobs=jobs if count > 1 else 1, return_as="generator", batch_size=1)
    return list(progress(parallel(delayed(function)(*task) for task in tasks), count, title))
