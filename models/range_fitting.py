"""Calibrate a table's ranges on rows that the fitted models never saw."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from opcost.files.op_tables.rows import label_groups
from opcost.models.ranges import Ranges, covering_quantile
from opcost.models.table_model import TableModel

_MIN_ROWS = 10
_ROWS_PER_POINT = 150
_MAX_POINTS = 6
_MIN_WIDTH = 0.01
_MIN_OUTSIDE = 0.05


def predict_held_out(model: TableModel, rows: pd.DataFrame) -> pd.DataFrame:
    """`rows` with the prediction, its absolute log error, and where each row lies."""
    parts = []
    for positions, shape in label_groups(model.op, rows):
        predicted_ms, position = model.predict_with_position(shape)
        parts.append(rows.iloc[positions].assign(predicted_ms=predicted_ms, **vars(position)))
    result: pd.DataFrame = pd.concat(parts).sort_index()
    return result.assign(log_error=np.abs(np.log(result.predicted_ms / result.latency_ms)))


def _on_grid(held_out: pd.DataFrame) -> Ranges:
    ordered = held_out.sort_values("predicted_ms")
    points = int(np.clip(len(ordered) // _ROWS_PER_POINT, 1, _MAX_POINTS))
    bins = [ordered.iloc[rows] for rows in np.array_split(np.arange(len(ordered)), points)]
    return Ranges(
        log_ms=tuple(round(float(np.log(rows.predicted_ms.median())), 3) for rows in bins),
        on_grid=tuple(round(max(covering_quantile(rows.log_error.to_numpy()), _MIN_WIDTH), 4) for rows in bins),
    )


def fit_ranges(random: pd.DataFrame | None, stressed: pd.DataFrame | None) -> Ranges:
    """`random` holds out scattered shapes. `stressed` holds out grid lines, geometries and the largest sizes."""
    if random is None or len(random) < _MIN_ROWS:
        return Ranges()
    ranges = replace(_on_grid(random), between_factor=1.5, geometry_factor=1.5)
    if stressed is None:
        return ranges
    width = np.interp(np.log(stressed.predicted_ms), ranges.log_ms, ranges.on_grid)
    score = stressed.log_error / width
    inside = stressed.octaves_outside == 0
    between = stressed.between_knots
    unseen = stressed.geometry_octaves > 0
    # The stressed model saw fewer rows, which is no part of the effects measured here.
    plain = score[inside & ~between & ~unseen]
    handicap = max(1.0, covering_quantile(plain.to_numpy())) if len(plain) >= _MIN_ROWS else 1.0

    def factor(rows: pd.Series, default: float) -> float:
        enough = rows.sum() >= _MIN_ROWS
        return round(max(1.0, covering_quantile(score[rows].to_numpy()) / handicap**0.5), 3) if enough else default

    ranges = replace(
        ranges,
        between_factor=factor(inside & between & ~unseen, ranges.between_factor),
        geometry_factor=factor(inside & unseen & ~between, ranges.geometry_factor),
    )
    far = (~inside & ~unseen).to_numpy()
    if far.sum() < _MIN_ROWS:
        return ranges
    excess = np.sqrt(np.maximum(stressed.log_error**2 - width**2, 0)[far] / stressed.octaves_outside[far])
    return replace(ranges, outside=round(max(covering_quantile(excess.to_numpy()), _MIN_OUTSIDE), 4))
