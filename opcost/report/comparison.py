"""Many rows as tables, and their errors where they hold measurements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from opcost.features.ops.declaration import Floats
from opcost.report.page import Table, figure, number

SHOWN_ROWS = 50
COST_COLUMNS = ["cost_per_hour", "cost_per_million_tokens"]
_WORST_ROWS = 5
_WORST_METRICS = 4
_SHOWN_COLUMNS = 8


@dataclass(frozen=True)
class Comparison:
    """One metric over all rows. NaN stands for no measurement, no answer or no range."""

    measured: Floats
    predicted: Floats
    low: Floats
    high: Floats

    @property
    def error_pct(self) -> Floats:
        return 100 * (self.predicted / self.measured - 1)

    def summary(self) -> dict[str, float | None]:
        known = np.isfinite(self.error_pct)
        error_pct = self.error_pct[known]
        in_range = (self.low <= self.measured) & (self.measured <= self.high)
        return {
            "rows": len(error_pct),
            "mean_error_pct": float(np.abs(error_pct).mean()),
            "median_error_pct": float(np.median(np.abs(error_pct))),
            "bias_pct": float(np.median(error_pct)),
            "in_range_pct": None if np.isnan(self.low).all() else float(100 * in_range[known].mean()),
        }


def _cell(value: object) -> str:
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    if isinstance(value, float) and np.isfinite(value):
        return str(int(value)) if value.is_integer() else number(value)
    return str(value)


def telling_columns(cells: pd.DataFrame) -> list[Any]:
    """The inputs that tell rows apart."""
    inputs = [name for name in cells if not str(name).lower().startswith(("measured", "latency"))]
    return ([name for name in inputs if cells[name].astype("str").nunique() > 1] or inputs)[:_SHOWN_COLUMNS]


def _worst_rows(cells: pd.DataFrame, metric: str, comparison: Comparison) -> Table:
    error_pct = comparison.error_pct
    known = np.flatnonzero(np.isfinite(error_pct))
    with np.errstate(divide="ignore"):  # a count may be predicted as 0
        distance = np.abs(np.log1p(error_pct[known] / 100))
    columns = telling_columns(cells)
    rows = [
        [
            str(cells.index[row]),
            *map(_cell, cells[columns].iloc[row]),
            number(comparison.measured[row]),
            number(comparison.predicted[row]),
            f"{error_pct[row]:+.1f}%",
        ]
        for row in known[np.argsort(-distance)[:_WORST_ROWS]]
    ]
    header = ["row", *map(str, columns), "measured", "predicted", "error"]
    return Table(f"Worst rows: {metric}", header, rows, text_columns=len(columns) + 1)


def compare_rows(cells: pd.DataFrame, comparisons: Mapping[str, Comparison]) -> tuple[dict[str, Any], list[Table]]:
    """The errors by metric, and the tables that show them."""
    scored = {metric: each for metric, each in comparisons.items() if np.isfinite(each.error_pct).any()}
    if not scored:
        return {}, []
    summaries = {metric: each.summary() for metric, each in scored.items()}
    rows = []
    for metric, summary in summaries.items():
        count, *shares = summary.values()
        rows.append([metric, f"{count:,}", *("-" if share is None else f"{share:.1f}%" for share in shares)])
    header = ["metric", "rows", "mean error", "median error", "median bias", "in 90% range"]
    worst = [_worst_rows(cells, metric, each) for metric, each in scored.items()]
    return summaries, [Table("Against the measurements", header, rows), *worst[:_WORST_METRICS]]


def _listed_cell(column: object, value: Any) -> str:
    is_cost = column in COST_COLUMNS and isinstance(value, float) and np.isfinite(value)
    return figure(str(column), value) if is_cost else _cell(value)


def row_listing(rows: pd.DataFrame, columns: list[Any]) -> Table:
    title = f"First {SHOWN_ROWS} of {len(rows):,} rows; --out writes them all" if len(rows) > SHOWN_ROWS else ""
    cells = [list(map(_listed_cell, columns, row)) for row in rows[columns].head(SHOWN_ROWS).to_numpy()]
    return Table(title, list(map(str, columns)), cells, 0)
