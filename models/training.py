"""Fit tables in parallel: hold-out errors and ranges first, then the model on all rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import ThreadpoolController

from opcost.errors import unknown_name
from opcost.features.matrix import FeatureSet
from opcost.files.op_tables.tables import OpTable
from opcost.models.catalog import Entry, StoredTable
from opcost.models.estimators import ESTIMATORS, LatencyRegressor
from opcost.models.model_files import table_model_to_bytes
from opcost.models.range_fitting import fit_ranges, predict_held_out
from opcost.models.ranges import Ranges, covering_quantile
from opcost.models.splits import group_numbers, hidden_rows
from opcost.models.table_model import TableModel
from opcost.progress import progress

MAX_SCORED_ROWS = 3000
_MIN_TRAINING_ROWS = 8
_MAX_STRESS_ROWS = 12_000
# From this size the hold-out's fit takes half the trees, which overstates the error a little.
_LARGE_TABLE_ROWS = 20_000
_FEW_GEOMETRIES = 12
_GEOMETRY_FOLDS = 3
_MAX_FOLD_ROWS = 1500
Result = TypeVar("Result")


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """An estimator by its name in ESTIMATORS, its settings and its features."""

    name: str = "boosted"
    settings: Mapping[str, float] = field(default_factory=dict)
    features: FeatureSet = field(default_factory=FeatureSet)
    seed: int = 0
    always_monotone: bool = False

    def __post_init__(self) -> None:
        if self.name not in ESTIMATORS:
            raise unknown_name("model type", self.name, ESTIMATORS)

    def all_settings(self) -> dict[str, float]:
        """The estimator's own defaults, with `settings` over them."""
        shared = LatencyRegressor().get_params()
        defaults = {key: value for key, value in ESTIMATORS[self.name]().get_params().items() if key not in shared}
        return defaults | dict(self.settings)

    def with_share_of_trees(self, share: float) -> Recipe:
        trees = self.all_settings().get("n_estimators")
        if trees is None:
            return self
        return replace(self, settings={**self.settings, "n_estimators": max(1, round(share * trees))})

    def fit(self, table: OpTable, rows: pd.DataFrame) -> LatencyRegressor:
        estimator = ESTIMATORS[self.name](table.op.name, table.gpu, features=self.features, random_state=self.seed)
        # One thread keeps sums in one order, and so results equal across machines.
        with _thread_pools().limit(limits=1):
            estimator.set_params(**self.settings).fit(rows, rows.latency_ms)
        if self.always_monotone:
            estimator.model_ = replace(estimator.model_, monotone=True)
        return estimator


class FittedTable(NamedTuple):
    model: TableModel
    held_out: pd.DataFrame | None  # the rows that the `random` split hid, with their predictions
    importances: dict[str, float]


@dataclass(frozen=True)
class TrainedTable:
    stored: StoredTable
    held_out: pd.DataFrame | None
    importances: dict[str, float]


def scored_sample(rows: pd.DataFrame, seed: int, limit: int = MAX_SCORED_ROWS) -> pd.DataFrame:
    return rows.sample(limit, random_state=seed).sort_index() if len(rows) > limit else rows


def error_summary(predicted: ArrayLike, measured: ArrayLike) -> dict[str, float]:
    error_pct = 100 * np.abs(np.asarray(predicted) / np.asarray(measured) - 1)
    return {
        "mean_error_pct": round(float(error_pct.mean()), 3),
        "median_error_pct": round(float(np.median(error_pct)), 3),
    }


def _hold_out(
    table: OpTable, recipe: Recipe, hidden: NDArray[np.bool_], limit: int | None = None
) -> pd.DataFrame | None:
    if not hidden.any() or (~hidden).sum() < _MIN_TRAINING_ROWS:
        return None
    seen = table.rows[~hidden]
    model = recipe.fit(table, scored_sample(seen, recipe.seed, limit or len(seen))).model_
    return predict_held_out(model, scored_sample(table.rows[hidden], recipe.seed, 2 * MAX_SCORED_ROWS))


def _stress_rows(table: OpTable, seed: int) -> NDArray[np.bool_]:
    """Some of what every split hides, so that one fit shows how each kind of distance widens the error."""
    op = table.op
    rows = table.rows
    sizes = rows[op.sizes[-1]]
    # Every other line that `offgrid` hides: with all of them, too little would be left to learn from.
    lines = np.unique(sizes[hidden_rows(op, rows, "offgrid", seed + 1)])[::2]
    return np.asarray(
        sizes.isin(lines).to_numpy()
        | hidden_rows(op, rows, "beyond", seed)
        | hidden_rows(op, rows, "shapes", seed, share=0.15)
        | hidden_rows(op, rows, "random", seed + 1, share=0.1)
    )


def _geometry_width(table: OpTable, recipe: Recipe) -> float:
    """Of three GPU counts or eight head counts, one hidden draw says little about the next, so hide each in turn."""
    geometry = group_numbers(table.rows, table.op.geometry)
    if geometry.max() >= _FEW_GEOMETRIES:
        return 0.0
    quick = recipe.with_share_of_trees(0.2)
    fold = geometry % _GEOMETRY_FOLDS
    held_out = [_hold_out(table, quick, fold == number, _MAX_FOLD_ROWS) for number in range(_GEOMETRY_FOLDS)]
    errors = [rows.log_error.to_numpy() for rows in held_out if rows is not None]
    if not errors:
        return Ranges().on_grid[0]
    return round(covering_quantile(np.concatenate(errors)), 4)


def fit_with_ranges(table: OpTable, recipe: Recipe) -> FittedTable:
    """Fit on all rows, with ranges from smaller fits that each miss some rows and are scored on those."""
    half = recipe.with_share_of_trees(0.5)
    is_large = len(table.rows) >= _LARGE_TABLE_ROWS
    held_out = _hold_out(table, half if is_large else recipe, hidden_rows(table.op, table.rows, "random", recipe.seed))
    stressed = _hold_out(table, half, _stress_rows(table, recipe.seed), _MAX_STRESS_ROWS)
    ranges = replace(fit_ranges(held_out, stressed), geometry_width=_geometry_width(table, recipe))
    estimator = recipe.fit(table, table.rows)
    return FittedTable(replace(estimator.model_, ranges=ranges), held_out, estimator.feature_importances_)


def describe(table: OpTable, held_out: pd.DataFrame | None, kind: str) -> Entry:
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


def train_table(table: OpTable, recipe: Recipe) -> TrainedTable:
    fitted = fit_with_ranges(table, recipe)
    stored = StoredTable(describe(table, fitted.held_out, "table"), table.gpu, table_model_to_bytes(fitted.model))
    return TrainedTable(stored, fitted.held_out, fitted.importances)


def stream_parallel(
    function: Callable[..., Result], tasks: Iterable[tuple[object, ...]], count: int, title: str, jobs: int = -1
) -> Iterator[Result]:
    """Run tasks on the active joblib backend, with progress. Results come as they are ready, in the tasks' order."""
    parallel = Parallel(n_jobs=jobs if count > 1 else 1, return_as="generator", batch_size=1)
    return progress(parallel(delayed(function)(*task) for task in tasks), count, title)


def run_parallel(
    function: Callable[..., Result], tasks: Iterable[tuple[object, ...]], count: int, title: str, jobs: int = -1
) -> list[Result]:
    return list(stream_parallel(function, tasks, count, title, jobs))
